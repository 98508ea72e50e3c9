"""GPU kernels. Each `build_*` function returns the calls that compute one node, for given dimension sizes."""
