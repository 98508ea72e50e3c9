"""A mock Hugging Face hub on the loopback interface, with an isolated cache."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
from huggingface_hub import constants


class MockHub(ThreadingHTTPServer):
    """Serves the directory `repo` as owner/repo, its only model and dataset."""

    def __init__(self, repo):
        super().__init__(("127.0.0.1", 0), MockHubHandler)
        self.repo = repo
        self.commit = "a" * 40
        self.gated = False
        self.error_status = None  # of every response
        self.requests = []  # the URL path of every request
        self.downloads = []  # the name of every file that was served
        self.failing = set()  # file names whose download fails with status 400

    def list_files(self):
        return [path.relative_to(self.repo).as_posix() for path in self.repo.rglob("*") if path.is_file()]

    def stop(self):
        self.shutdown()
        self.server_close()


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = self.path.partition("?")[0]
        hub.requests.append(path)
        name = path.removeprefix("/datasets").removeprefix(f"/owner/repo/resolve/{hub.commit}/")
        if hub.error_status:
            self.send_reply(hub.error_status)
        elif path in ("/api/models/owner/repo", "/api/datasets/owner/repo"):
            siblings = [{"rfilename": file} for file in hub.list_files()]
            self.send_reply(200, json.dumps({"id": "owner/repo", "sha": hub.commit, "siblings": siblings}).encode())
        elif name not in hub.list_files():
            self.send_reply(401, error="RepoNotFound")
        elif hub.gated:
            self.send_reply(401, error="GatedRepo")
        elif self.command == "GET" and name in hub.failing:
            self.send_reply(400)
        else:
            if self.command == "GET":
                hub.downloads.append(name)
            self.send_reply(200, (hub.repo / name).read_bytes())

    do_HEAD = do_GET

    def send_reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A running MockHub, with huggingface_hub configured to use it regardless of the environment."""
    (tmp_path / "served").mkdir()
    hub = MockHub(tmp_path / "served")
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 60,
        "HF_HUB_DOWNLOAD_TIMEOUT": 60,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.chdir(tmp_path)
    huggingface_hub.close_session()  # the next session reads no_proxy
    yield hub
    hub.stop()
    huggingface_hub.close_session()
