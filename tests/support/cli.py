"""Runs the command line in a subprocess, with pipes or on a pseudo-terminal."""

import json
import os
import subprocess
import sys
import warnings

import pexpect

ROPEWALK_COMMAND = [sys.executable, "-m", "ropewalk"]
TIMEOUT_SECONDS = 60  # detects hangs only; it must allow for compiling kernels
# Raises an error that contains the messages, so a test can assert exactly what the model received.
ECHO_TEMPLATE = "{{ raise_exception(messages | map(attribute='content') | list | tojson) }}"

ENABLE_BRACKETED_PASTE = "\x1b[?2004h"  # printed whenever the line editor starts
UP = "\x1b[A"
LEFT = "\x1b[D"
ALT_ENTER = "\x1b\r"
CTRL_C = "\x03"
CTRL_D = "\x04"


def build_command(*arguments):
    return [*ROPEWALK_COMMAND, *map(str, arguments)]


def build_environment(**variables):
    return os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "utf-8"} | variables


def run_cli(*arguments, input=b"", env=None, **streams):
    """Return the completed process, with its output decoded without newline translation."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    streams |= {} if "stdin" in streams else {"input": input}
    result = subprocess.run(
        build_command(*arguments), env=build_environment(**env or {}), timeout=TIMEOUT_SECONDS, **streams
    )
    result.stdout = (result.stdout or b"").decode()
    result.stderr = result.stderr.decode()
    return result


def assert_fails(result, exit_status, *substrings):
    assert (result.returncode, result.stdout) == (exit_status, ""), result.stderr
    assert result.stderr.startswith("error: ") and len(result.stderr.splitlines()) <= 2, result.stderr
    for substring in substrings:
        assert substring in result.stderr


class Terminal(pexpect.spawn):
    """A process on a pseudo-terminal."""

    def __init__(self, program, *arguments):
        variables = build_environment(TERM="xterm", PROMPT_TOOLKIT_NO_CPR="1")
        with warnings.catch_warnings():
            # Earlier tests leave threads in this process. The child calls exec at once and needs none of their locks.
            warnings.filterwarnings("ignore", r".*use of forkpty\(\) may lead to deadlocks", DeprecationWarning)
            super().__init__(program, list(arguments), env=variables, encoding="utf-8", timeout=TIMEOUT_SECONDS)
        self.delaybeforesend = None

    def send_keys(self, keys):
        """Wait for the line editor to start, then send `keys`."""
        self.expect_exact(ENABLE_BRACKETED_PASTE)
        self.send(keys)

    def echo_conversation(self, keys="?"):
        """Send a message that ends in "?" and return the message contents that ECHO_TEMPLATE reports."""
        self.send_keys(keys + "\r")
        self.expect(r'error: [^\n]*(\["[^\n]*"\])')
        return json.loads(self.match[1])

    def wait_for_exit(self):
        """Return the exit status once the process has ended."""
        self.expect(pexpect.EOF)
        self.close()
        return self.exitstatus
