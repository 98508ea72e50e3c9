"""A forked child works, whatever the parent's other threads were executing."""

import os
import subprocess
import sys

import pytest
from support import tiny_models

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

# Each case pauses another thread in an import or a function, forks, and repeats that thread's operation in the child.
FORK_DURING_WORK_SCRIPT = """
import faulthandler, os, pkgutil, sys, threading
import ropewalk

def generate_reply(model, **options):
    return model.chat([{"role": "user", "content": "Hi"}], max_tokens=5, seed=1, **options)

def load_model():
    return ropewalk.load(sys.argv[1], threads=2)

def load_and_generate():
    return generate_reply(load_model()).tokens

def check_matmul():
    from ropewalk import tensor as T
    return (T.ones((300, 300)) @ T.ones((300, 300))).sum().numpy() == 300**3

def fork_during(name, is_target_frame, work, check):
    paused = threading.Event()
    forked = threading.Event()

    def pause_thread(frame, event, _):
        if is_target_frame(frame) and not paused.is_set():
            paused.set()
            forked.wait(0.3)  # the fork may be waiting for a lock that this thread holds

    threading.settrace(pause_thread)
    thread = threading.Thread(target=work)
    thread.start()
    assert paused.wait(60), name
    threading.settrace(None)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(60, exit=True)
        sys.exit(0 if check() else f"wrong result after a fork in {name}")
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0

def fork_during_import(name, work, check):
    fork_during(name, lambda frame: frame.f_globals.get("__name__") == f"ropewalk.{name}", work, check)

def fork_during_call(name, work, check):
    code = pkgutil.resolve_name(f"ropewalk.{name}").__code__  # fails at once if the function was renamed
    fork_during(name, lambda frame: frame.f_code is code, work, check)

fork_during_import("engine.model", load_model, load_and_generate)
fork_during_import("text.chat.sandbox", load_and_generate, load_and_generate)
expected = generate_reply(load_model())
for name, options in [
    ("text.chat.sandbox:compile_template", {}),
    ("text.tokenizer.encoder:Encoder._find_occurring_tokens", {}),
    ("text.structured.matcher:TokenTrie.__init__", {"regex": "a+"}),
    ("backends.cpu.program:CpuProgram._select_stages", {"regex": "a+"}),  # a step with a token mask
]:
    model = load_model()
    check = lambda: generate_reply(model) == expected and generate_reply(model, regex="a{5}").text == "aaaaa"
    fork_during_call(name, lambda: generate_reply(model, **options), check)
fork_during_call("backends.compiler.kernel_cache:read_kernel", check_matmul, check_matmul)
fork_during_call("backends.cpu.thread_pool:ThreadPool.run_job", check_matmul, check_matmul)
"""

MULTIPROCESSING_SCRIPT = """
import multiprocessing, sys
import ropewalk

model = ropewalk.load(sys.argv[1], threads=2)

def generate_reply(seed):
    return model.generate("Hi", max_tokens=5, seed=seed, logprobs=1)

if __name__ == "__main__":
    expected = [generate_reply(seed) for seed in range(2)]
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map_async(generate_reply, range(2)).get(60) == expected
"""

RESERVED_MEMORY_SCRIPT = """
import os, psutil
from ropewalk.backends.cpu.memory import allocate_bytes

pools = [allocate_bytes(psutil.virtual_memory().total // 2**22 * 2**21) for _ in range(8)]
os.waitpid(os.fork() or os._exit(0), 0)
"""


def run_script(script, directory):
    (directory / "script.py").write_text(script)
    model = tiny_models.write_gguf("gemma3", directory / "model.gguf", "Q8_0")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", directory / "script.py", model]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert (result.returncode, result.stderr) == (0, "")


def test_fork_during_import_tokenization_compilation_or_step(tmp_path):
    run_script(FORK_DURING_WORK_SCRIPT, tmp_path)


def test_multiprocessing_replies_match_for_every_start_method(tmp_path):
    run_script(MULTIPROCESSING_SCRIPT, tmp_path)


def test_reserved_address_space_does_not_prevent_fork(tmp_path):
    run_script(RESERVED_MEMORY_SCRIPT, tmp_path)
