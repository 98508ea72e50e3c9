import codecs
import json
import os
import signal
import subprocess
from importlib.metadata import version

import pytest
from support.cli import TIMEOUT_SECONDS, assert_fails, build_command, build_environment, run_cli

import ropewalk

GREEDY = ["--temperature", 0, "--max-tokens", 12]


def format_expected_stdout(reply):
    return reply.text.removesuffix("\n") + "\n"


def test_run_prints_reply_to_stdout_and_statistics_to_stderr(model_path, model):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    reply = model.chat(messages, temperature=0, max_tokens=12)
    result = run_cli("run", model_path, "Hello", "--system", "Be brief.", *GREEDY)
    assert (result.returncode, result.stdout) == (0, format_expected_stdout(reply))
    (statistics,) = result.stderr.splitlines()
    assert f"prompt: {reply.usage.prompt_tokens} tokens" in statistics
    assert f"reply: {reply.usage.completion_tokens} tokens" in statistics


def test_run_forwards_sampling_and_load_options(model_path):
    options = {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "seed": 7, "max_tokens": 60}
    options |= {"repeat_penalty": 1.5, "repeat_last_n": 5, "presence_penalty": 0.5, "frequency_penalty": -0.7}
    with ropewalk.load(model_path, quant="Q4_0", exact=True) as model:
        reply = model.generate("the end", **options)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run_cli(
        "run", model_path, "the end", "--raw", "--quant=Q4_0", "--exact", *flags
    ).stdout == format_expected_stdout(reply)


def test_run_stops_at_any_stop_string(write_constant_model):
    assert (
        run_cli("run", write_constant_model("abc"), "Hi", "--stop", "x", "--stop", "ca", "--stop", "y").stdout == "ab\n"
    )


@pytest.mark.parametrize(
    ("arguments", "data", "expected"),
    [
        ([], b"one\ntwo\n", "one\ntwo"),
        ([], codecs.BOM_UTF8 + b"one\r\ntwo\r\n", "one\ntwo"),
        ([], "one\r\ntwo\r\n".encode("utf-16"), "one\ntwo"),
        (["Sum up."], b"one\n", "one\n\nSum up."),
    ],
)
def test_run_reads_prompt_from_stdin(model_path, echo_template_arguments, arguments, data, expected):
    assert json.dumps([expected]) in run_cli("run", model_path, *arguments, *echo_template_arguments, input=data).stderr


def test_no_stdin_flag_skips_idle_pipe(write_constant_model):
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb") as idle_pipe, open(write_fd, "wb"):
        result = run_cli("run", write_constant_model("abc"), "Hi", "--no-stdin", "--max-tokens", 2, stdin=idle_pipe)
    assert (result.returncode, result.stdout) == (0, "abcabc\n")


def test_run_waits_for_slow_pipe_and_reports_it(model_path, echo_template_arguments):
    arguments = build_command("run", model_path, "Hi", *echo_template_arguments)
    with subprocess.Popen(arguments, env=build_environment(), stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert b"--no-stdin" in process.stderr.readline()
        _, stderr = process.communicate(b"late\n", timeout=TIMEOUT_SECONDS)
    assert json.dumps(["late\n\nHi"]) in stderr.decode()


def test_run_reports_truncation_by_context_but_not_by_max_tokens(write_constant_model):
    arguments = ["run", write_constant_model("abc"), "--raw", "!!", "--ctx-size", 6]
    context_limited = run_cli(*arguments)
    token_limited = run_cli(*arguments, "--max-tokens", 4)
    assert context_limited.stdout == token_limited.stdout == "abc" * 4 + "\n"
    assert "context of 6 tokens" in context_limited.stderr and "context" not in token_limited.stderr


@pytest.mark.parametrize(
    ("arguments", "substring"),
    [
        (["--raw", "--system", "Be brief."], "--system"),
        (["--raw", "--chat-template", "any.jinja"], "--chat-template"),
        (["--top-p", "1.5"], "1.5"),
        (["--threads", "many"], "--threads"),
        (["--colour"], "--colour"),
    ],
)
def test_run_reports_usage_error_before_resolving_model(arguments, substring):
    assert_fails(run_cli("run", "absent.gguf", "Hi", *arguments), 2, substring, "ropewalk run --help")


@pytest.mark.parametrize(
    ("arguments", "data", "substrings"),
    [
        ([], b"", ["empty"]),
        ([], b"caf\xe9!", ["Standard input", "UTF-8", "0xe9"]),
        (["!" * 9, "--raw", "--ctx-size", 8], b"", ["9 tokens", "holds 8"]),
        (["Hi", "--chat-template", "absent.jinja"], b"", ["absent.jinja"]),
        (["Hi", "--quant", "Q9"], b"", ["Q9"]),
    ],
)
def test_run_reports_invalid_input_as_single_error(model_path, arguments, data, substrings):
    assert_fails(run_cli("run", model_path, *arguments, input=data), 1, *substrings)


def test_error_message_escapes_control_characters_in_filename(model_path, tmp_path):
    truncated_path = tmp_path / "cut\x1b[2J.gguf"
    truncated_path.write_bytes(model_path.read_bytes()[:-1000])
    assert_fails(run_cli("run", truncated_path, "Hi"), 1, r"cut\x1b[2J.gguf")


def test_run_exits_silently_on_broken_pipe(model_path):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    with open(write_fd, "wb") as closed_pipe:
        assert run_cli("run", model_path, "Hi", *GREEDY, stdout=closed_pipe).stderr == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_run_reports_full_disk_as_single_error(model_path):
    with open("/dev/full", "wb") as full_device:
        assert_fails(run_cli("run", model_path, "Hi", *GREEDY, stdout=full_device), 1, "No space")


def test_stdout_replaces_unencodable_characters(write_constant_model):
    result = run_cli("run", write_constant_model("cafÃ©"), "Hi", "--max-tokens", 2, env={"PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stdout) == (0, "caf?caf?\n")


def test_sigint_ends_streaming_with_status_130(write_constant_model):
    arguments = build_command("run", write_constant_model("abc"), "Hi", "--ctx-size", 100_000)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, env=build_environment(), **pipes) as process:
        assert process.stdout.read(3) == b"abc"
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stderr) == (130, b"\n")  # the newline follows the echoed ^C


def get_imported_modules(*arguments):
    report = run_cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.rpartition("|")[2].strip() for line in report.splitlines()}


def test_cli_defers_slow_imports(model_path):
    help_modules = get_imported_modules("--help")
    run_modules = get_imported_modules("run", model_path, "Hi", "--raw", *GREEDY)
    assert "click" in help_modules and not help_modules & {"numpy", "llvmlite", "rich"}
    assert "numpy" in run_modules and not run_modules & {"rich", "prompt_toolkit", "huggingface_hub", "jinja2"}


@pytest.mark.parametrize("name", ["run", "bench"])
def test_help_lists_load_options_and_example(name):
    text = run_cli(name, "--help").stdout
    assert "--ctx-size" in text and f"  ropewalk {name} model.gguf" in text


def test_version_flag_prints_package_version():
    assert run_cli("--version").stdout == f"ropewalk {version('ropewalk')}\n"
