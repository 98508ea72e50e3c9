"""The NVIDIA back end: kernels traced into PTX, which the driver compiles and launches."""
