"""Compiler passes shared by devices: views, fusion, loop generation, memory planning, IR building, the kernel cache."""
