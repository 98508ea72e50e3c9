"""Times quantizing a GGUF file in ropewalk and in llama.cpp, each in a separate process on all usable cores.

`shapes.py models llama-1b:F16` writes a file to start from.
"""

import argparse
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tables import print_header, print_row

from ropewalk.backends.cpu.host import get_usable_core_count
from ropewalk.formats.quant_recipes import RECIPES

_ROPEWALK_SCRIPT = "import ropewalk, sys; ropewalk.convert(*sys.argv[1:3], quant=sys.argv[3])"
_LLAMA_CPP_SCRIPT = """
import llama_cpp, os, sys
silent = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(silent, None)
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype, settings.nthread = map(int, sys.argv[3:])
sys.exit(llama_cpp.llama_model_quantize(*map(os.fsencode, sys.argv[1:3]), settings))
"""


def measure_script(script: str, *arguments: object) -> tuple[float, int]:
    """Run `script` in a new interpreter. Return its seconds and its peak memory in bytes."""
    start_time = time.perf_counter()
    child_pid = os.posix_spawn(sys.executable, [sys.executable, "-c", script, *map(str, arguments)], os.environ)
    _, status, usage = os.wait4(child_pid, 0)
    if status:
        sys.exit("Quantizing failed.")
    return time.perf_counter() - start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE", type=Path, help="a GGUF model with float weights")
    parser.add_argument("--quant", choices=RECIPES, default="Q4_K_M")
    args = parser.parse_args()
    if not args.file.is_file():
        parser.error(f"no such file: {args.file}")

    programs = {
        "ropewalk": (_ROPEWALK_SCRIPT, args.quant),
        "llama.cpp": (_LLAMA_CPP_SCRIPT, RECIPES[args.quant].file_type, get_usable_core_count()),
    }
    print_header(["Program"], ["Time", "Peak memory", "Bytes written"])
    for name, (script, *script_arguments) in programs.items():
        with TemporaryDirectory(dir=args.file.parent) as temporary_directory:
            output_path = Path(temporary_directory, "out.gguf")
            seconds, peak_bytes = measure_script(script, args.file, output_path, *script_arguments)
            print_row(name, f"{seconds:.1f} s", f"{peak_bytes / 1e6:.0f} MB", f"{output_path.stat().st_size:,}")


if __name__ == "__main__":
    main()
