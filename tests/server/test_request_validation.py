"""Invalid, oversized and unauthorized requests get an error in the format of their API."""

import base64
import copy
import json
import socket
from urllib.parse import urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from request_data import MESSAGES, SCHEMA, TOOLS, make_image_messages, make_png
from support.servers import serve_in_thread

from ropewalk.server.config import MAX_BODY_BYTES

OPENAI_CHAT = "/v1/chat/completions"
OPENAI_COMPLETIONS = "/v1/completions"
OLLAMA_CHAT = "/api/chat"
_TOOL_CALL = {"id": "a", "function": {"name": "first", "arguments": {"n": 1}}}
_TOOL_MESSAGES = [
    *MESSAGES,
    {"role": "assistant", "content": "", "tool_calls": [_TOOL_CALL]},
    {"role": "tool", "content": "Done"},
]
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 3, "seed": 1, "stop": ["x"], "presence_penalty": 0}
_OPTIONS = {"options": _SAMPLING | {"num_predict": 1}, "keep_alive": "1h", "think": False, "format": SCHEMA}
VALID_BODIES = {
    OPENAI_CHAT: {
        "messages": _TOOL_MESSAGES,
        "max_tokens": 1,
        "tools": TOOLS,
        "tool_choice": "auto",
        "logit_bias": {"1": 1},
        "n": 1,
    }
    | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, **_SAMPLING},
    OPENAI_COMPLETIONS: {
        "prompt": [[1, 2], "a"],
        "max_tokens": 1,
        "logprobs": 1,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}],
        "max_output_tokens": 1,
        "tools": [{"type": "namespace", "name": "a", "description": "b", "tools": [{"type": "custom", "name": "c"}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "a"}]},
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "first", "input": {"n": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Done"}]},
        ],
        "max_tokens": 1,
        "tools": [{"type": "custom", "name": "first", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "first"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
    },
    "/v1/embeddings": {"model": "embedder", "input": ["a", "b"], "dimensions": 2},
    OLLAMA_CHAT: {"messages": _TOOL_MESSAGES, "tools": TOOLS, "stream": False, **_OPTIONS},
    "/api/generate": {
        "prompt": "a",
        "system": "b",
        "context": [97, 255, 255],
        "images": [],
        "stream": False,
        **_OPTIONS,
    },
    "/api/embed": {"model": "embedder", "input": "a", "truncate": True},
    "/api/show": {"verbose": True},
}
VALID_BODIES = {path: {"model": "model"} | body for path, body in VALID_BODIES.items()}


def get_error_message(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    if response.url.path.startswith("/v1/messages"):
        assert error.keys() == {"type", "message"}
        return error["message"]
    if not response.url.path.startswith(("/api/", "/metrics", "/health")):
        assert error.keys() == {"message", "type", "param", "code"}
        return error["message"]
    assert isinstance(error, str)
    return error


@pytest.mark.parametrize("path", VALID_BODIES)
def test_malformed_body_and_unknown_model_get_api_specific_errors(server, path):
    assert server.http.post(path, json=VALID_BODIES[path]).status_code == 200
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"{}",
        b'{"model": "\\ud800"}',
        b'{"model": "\xff"}',
        b'{"a": NaN}',
        b"[" * 5000,
    ):
        get_error_message(server.http.post(path, content=body), 400)
    assert "not found" in get_error_message(server.http.post(path, json=VALID_BODIES[path] | {"model": "none"}), 404)
    get_error_message(server.http.get(path), 405)
    get_error_message(server.http.post(f"{path}/more/more"), 404)


@pytest.mark.parametrize(
    ("path", "overrides", "expected_text"),
    [
        (OPENAI_CHAT, {"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role"),
        (OPENAI_CHAT, {"messages": [MESSAGES[0] | {"images": ["AAAA"]}]}, "image_url"),
        (
            OPENAI_CHAT,
            {"tools": [{"name": "a", "description": "a" * 2_000_000}]},
            "maximum is 1,048,576",
        ),
        (OPENAI_CHAT, {"messages": []}, "non-empty"),
        (OPENAI_CHAT, {"temperature": "1"}, "temperature"),
        (OPENAI_CHAT, {"top_p": 1.5}, "top_p"),
        (OPENAI_CHAT, {"n": 0}, "n:"),
        (OPENAI_CHAT, {"max_tokens": -3}, "max_tokens"),
        (OPENAI_CHAT, {"top_logprobs": 3}, "needs logprobs"),
        (OPENAI_CHAT, {"logit_bias": {"301": 1}}, "0 to 300"),
        (OPENAI_CHAT, {"logit_bias": {"1": 101}}, "logit_bias"),
        (OPENAI_CHAT, {"stop": ["a"] * 65}, "stop"),
        (OPENAI_CHAT, {"functions": [{"name": "a"}]}, "Use tools"),
        (OPENAI_CHAT, {"response_format": {"type": "json_schema"}}, "needs a schema"),
        (OPENAI_CHAT, {"model": "embedder", "tools": None}, "embedding model"),
        (OPENAI_COMPLETIONS, {"prompt": [1, 301]}, "0 to 300"),
        (OPENAI_COMPLETIONS, {"prompt": [1, True]}, "token id"),
        (OPENAI_COMPLETIONS, {"prompt": []}, "from 1 to 64"),
        (OPENAI_COMPLETIONS, {"prompt": "a" * 2_000_000}, "2,000,000 characters"),
        (OPENAI_COMPLETIONS, {"suffix": "a", "echo": True}, "suffix"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "was not found"),
        ("/v1/embeddings", {"model": "model"}, "needs an embedding model"),
        ("/v1/embeddings", {"input": ["a"] * 129 + [[999]]}, "input[129]"),
        (OLLAMA_CHAT, {"options": {"temperature": -1}}, "temperature"),
        (OLLAMA_CHAT, {"options": {"top_k": 1.5}}, "top_k"),
        (OLLAMA_CHAT, {"keep_alive": "soon"}, "keep_alive"),
        (OLLAMA_CHAT, {"format": "yaml"}, "format"),
        (OLLAMA_CHAT, {"think": True}, "think"),
        ("/api/generate", {"context": [1000]}, "context"),
        ("/api/generate", {"raw": True}, "raw"),
        ("/api/generate", {"images": [base64.b64encode(make_png()).decode()]}, "no vision weights"),
        ("/api/generate", {"model": "vlm", "images": ["AAAA"]}, "not a JPEG"),
    ],
)
def test_invalid_field_error_names_the_field(server, path, overrides, expected_text):
    assert expected_text in get_error_message(server.http.post(path, json=VALID_BODIES[path] | overrides), 400)


def list_key_paths(value, parent_keys=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [
        key_path
        for key, child in children
        for key_path in [(*parent_keys, key), *list_key_paths(child, (*parent_keys, key))]
    ]


_EDGE_CASE_VALUES = [
    None,
    True,
    -1,
    2**64,
    -(10**30),
    1e308,
    0.5,
    "",
    "\x00",
    "a" * 600,
    [],
    [[]],
    [None],
    {},
    {"type": []},
]


# Hypothesis finds no referrer of its own generator, since `frozen_gc` hides it from the garbage collector.
@pytest.mark.filterwarnings("ignore:It looks like `register_random`")
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([(path, key_path) for path in VALID_BODIES for key_path in list_key_paths(VALID_BODIES[path])]),
    st.sampled_from(_EDGE_CASE_VALUES),
)
def test_edge_case_field_values_cause_no_server_error(server, location, value):
    (path, (*parent_keys, last_key)) = location
    body = copy.deepcopy(VALID_BODIES[location[0]])
    if value in (None, -1, {}) and last_key in ("max_tokens", "max_output_tokens", "num_predict", "options"):
        return  # these values only remove the token limit
    parent = body
    for key in parent_keys:
        parent = parent[key]
    parent[last_key] = value
    if (response := server.http.post(path, json=body)).status_code != 200:
        get_error_message(response, 404 if response.status_code == 404 else 400)


def test_client_strings_are_never_opened_as_paths_or_urls(server, model_files, tmp_path):
    (image_path := tmp_path / "image.png").write_bytes(make_png())
    health_url = f"{server.url}/health"
    initial_count = server.get_metric('ropewalk_requests_total{route="/health",status="200"}')
    for part in (
        {"type": "image", "image": str(image_path)},
        {"type": "text", "text": None, "image": str(image_path)},
        {"type": "image_url", "image": str(image_path)},
        {"type": "video", "video": [str(image_path)]},
        *(
            {"type": "image_url", "image_url": {"url": url}}
            for url in (str(image_path), image_path.as_uri(), health_url)
        ),
    ):
        body = {"model": "vlm", "messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        get_error_message(server.http.post(OPENAI_CHAT, json=body), 400)
    get_error_message(server.http.post("/api/generate", json={"model": "vlm", "images": [str(image_path)]}), 400)
    for path, field in ((OPENAI_COMPLETIONS, "prompt"), ("/v1/embeddings", "input")):
        body = {"model": "vlm", field: [make_image_messages(str(image_path))], "max_tokens": 1}
        assert "token ids" in get_error_message(server.http.post(path, json=body), 400)
    get_error_message(server.http.post("/api/show", json={"model": str(model_files.model)}), 404)
    assert server.get_metric('ropewalk_requests_total{route="/health",status="200"}') == initial_count


@pytest.mark.parametrize(
    "header", [{"Host": "other.test"}, {"Host": "localhost.other.test"}, {"Host": "other.test:1@localhost"}]
)
def test_untrusted_host_is_rejected(server, header):
    assert "--allow-host" in get_error_message(server.http.get("/api/tags", headers=header), 403)


@pytest.mark.parametrize("origin", ["https://other.test", "null", "http://localhost.other.test", "file://", ""])
def test_untrusted_origin_is_rejected(server, origin):
    for method in ("POST", "OPTIONS"):
        response = server.http.request(
            method, OPENAI_CHAT, headers={"Origin": origin, "Access-Control-Request-Method": "POST"}
        )
        assert (
            "--allow-origin" in get_error_message(response, 403)
            and "access-control-allow-origin" not in response.headers
        )


def test_api_key_and_allowlists_control_access(model_files):
    with serve_in_thread(
        model_files.model, api_key="sesame", allowed_hosts=("Box.test",), allowed_origins=("https://app.test/",)
    ) as server:
        assert [model.id for model in server.openai.models.list()] == ["model"]
        for path in ("/v1/models", "/api/tags", "/metrics"):
            for header in (
                {},
                {"Authorization": "Bearer sesam"},
                {"Authorization": "sesame"},
                {"Authorization": b"Bearer \xff"},
            ):
                get_error_message(server.http.get(path, headers=header), 401)
        get_error_message(server.http.post("/health", content=b"A body takes memory."), 401)
        assert server.http.get("/health", headers={"Host": "box.test:80", "Origin": "http://box.test:80"}).is_success
        assert server.http.get("/", headers={"Host": "[::1]:80", "Origin": "http://localhost:3000"}).is_success
        preflight_headers = {
            "Origin": "https://app.test",
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        preflight_response = server.http.options(OPENAI_CHAT, headers=preflight_headers)
        assert (
            preflight_response.is_success
            and preflight_response.headers["access-control-allow-origin"] == "https://app.test"
        )


def test_oversized_body_is_rejected_before_it_ends(server):
    address = urlsplit(server.url)
    chunk = b"100000\r\n" + b" " * (1 << 20) + b"\r\n"
    for header, chunk_count in ((f"Content-Length: {MAX_BODY_BYTES + 1}", 0), ("Transfer-Encoding: chunked", 65)):
        with socket.create_connection((address.hostname, address.port), timeout=30) as connection:
            connection.sendall(f"POST {OPENAI_CHAT} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n\r\n".encode())
            for _ in range(chunk_count):
                connection.sendall(chunk)
            assert connection.recv(64).startswith(b"HTTP/1.1 413")
    get_error_message(server.http.post(OPENAI_CHAT, content=json.dumps({"messages": [[]] * 2**20})), 413)
