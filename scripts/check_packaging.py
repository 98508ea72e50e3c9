"""Installs ropewalk as users do, and uses it there. Needs `uv` and `git`, and the `test` extra for a tiny model.

    python scripts/check_packaging.py 3.14 3.15        # versions, or paths of interpreters
    python scripts/check_packaging.py 3.14 --from lowest

Each environment is new and outside the checkout, takes only wheels, and runs with nothing else on PATH.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ASSETS = ROOT / "src/ropewalk/server/assets"
SOURCES = {
    "wheel": "the wheel",
    "git": "the last commit, by URL",
    "lowest": "the wheel, with minimum dependency versions",
}
sys.path.insert(0, str(ROOT / "tests"))


def run_command(*command, **options):
    return subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, **options)


def build_wheel(directory):
    """The wheel is built from the sdist, and both must contain exactly the files that git tracks."""
    run_command("uv", "build", "--quiet", "--out-dir", directory, ROOT)
    (wheel,) = directory.glob("*-py3-none-any.whl")
    (sdist,) = directory.glob("*.tar.gz")
    tracked = set(run_command("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines())
    with zipfile.ZipFile(wheel) as archive:
        wheel_files = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}
    assert "src/ropewalk/py.typed" in wheel_files
    assert not (mismatched := wheel_files ^ {name for name in tracked if name.startswith("src/")}), mismatched
    with tarfile.open(sdist) as archive:
        sdist_files = {name.partition("/")[2] for name in archive.getnames()}
    assert not (mismatched := sdist_files ^ tracked ^ {"PKG-INFO"}), mismatched
    return wheel


def install_package(python, source, wheel, directory):
    """Install into a new virtual environment, and return its bin directory."""
    run_command("uv", "venv", "--quiet", "--python", python, directory)
    install_arguments = {
        "wheel": ["--no-build", wheel],
        "git": [f"git+{ROOT.as_uri()}"],
        "lowest": ["--no-build", "--resolution", "lowest-direct", wheel, *read_requirements(wheel)],
    }[source]
    run_command("uv", "pip", "install", "--quiet", "--python", directory, *install_arguments)
    assert "torch" not in run_command("uv", "pip", "list", "--quiet", "--python", directory)
    return directory / ("Scripts" if os.name == "nt" else "bin")


def read_requirements(wheel):
    """uv treats a wheel's dependencies as direct only if they are also on the command line."""
    with zipfile.ZipFile(wheel) as archive:
        metadata = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    return re.findall(r"^Requires-Dist: ([^;\n]+)$", metadata, re.MULTILINE)


def check_installation(bin_directory, model, directory):
    inherited_env = {name: os.environ[name] for name in ("SYSTEMROOT",) if name in os.environ}
    process_options = {
        "env": inherited_env | {"PATH": str(bin_directory), "HOME": str(directory), "ROPEWALK_HOME": str(directory)},
        "cwd": directory,
    }

    def run_ropewalk(*arguments):
        return run_command(bin_directory / "ropewalk", *arguments, **process_options)

    assert run_ropewalk("--version").startswith("ropewalk ")
    assert run_ropewalk("run", model, "Hi", "--regex", "yes|no", "--quant", "Q8_0") in ("yes\n", "no\n")
    run_ropewalk("train", model, "--data", ROOT / "examples/facts.jsonl", "--out", "adapter.gguf", "--steps", "3")
    run_arguments = "run", model, "Hi", "--max-tokens", "20", "--temperature", "0"
    assert run_ropewalk(*run_arguments, "--lora", "adapter.gguf", "--lora-scale", "50") != run_ropewalk(*run_arguments)

    command = [bin_directory / "ropewalk", "serve", f"model={model}", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **process_options) as server:
        try:
            while "Listening on" not in (line := server.stderr.readline()):
                assert line, "The server did not start."
                print(line, end="", file=sys.stderr)
            check_server(line.split()[-1])
        finally:
            server.terminate()


def check_server(url):
    open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    page = open_url(urllib.request.Request(url, headers={"Accept": "text/html"})).read()
    assert page == (ASSETS / "index.html").read_bytes()
    for asset in (path for path in ASSETS.rglob("*") if path.suffix in (".js", ".css", ".svg")):
        assert open_url(f"{url}/assets/{asset.relative_to(ASSETS).as_posix()}").read() == asset.read_bytes()
    body = {"model": "model", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "ignore_eos": True}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    assert json.load(open_url(request))["usage"]["completion_tokens"] == 4


def main():
    from support import tiny_models

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pythons", nargs="+")
    parser.add_argument("--from", dest="sources", nargs="+", choices=SOURCES, default=["wheel", "git"])
    parser.add_argument("--model", type=lambda name: Path(name).resolve(), help="Default: a tiny one.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        wheel = build_wheel(Path(temporary_directory))
        model = options.model or tiny_models.write_gguf("qwen3", Path(temporary_directory, "tiny.gguf"))
        for python in options.pythons:
            for source in options.sources:
                directory = Path(tempfile.mkdtemp(dir=temporary_directory))
                check_installation(install_package(python, source, wheel, directory / "venv"), model, directory)
                print(f"Python {python}, from {SOURCES[source]}: works")


if __name__ == "__main__":
    main()
