"""The CPU back end: kernels traced from Python into LLVM, run by a pool of threads."""
