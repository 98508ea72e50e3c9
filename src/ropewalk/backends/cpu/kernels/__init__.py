"""CPU kernels. Each fills the buffers that it is passed, and trusts shapes that the graph has validated.

A `build_*_call` function turns a graph node into a KernelCall. The kernel itself is a Python function that emits the IR
for one work item. Only kernels take keyword-only parameters: those are the call's run-time arguments.
"""
