"""With `pytest -p support.macos_target`, kernels are compiled for macOS. Mach-O objects also run under Linux."""

import llvmlite.binding as llvm

TRIPLE = llvm.get_process_triple().partition("-")[0].replace("aarch64", "arm64") + "-apple-darwin24"
llvm.get_process_triple = lambda: TRIPLE
