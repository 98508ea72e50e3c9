"""The ABI: what an architecture and an operating system require of machine code."""

from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class System:
    """An LLVM target triple, and the code generation options that follow from it.

    Code for Windows is compiled with a Linux triple, and follows the Windows ABI through the options here. With the
    Windows triple, a large stack frame calls `__chkstk`, and on ARM LLVM aborts.
    """

    triple: str = llvm.get_process_triple()

    @property
    def architecture(self) -> str:
        return self.triple.replace("arm64", "aarch64").partition("-")[0]

    @property
    def is_tested(self) -> bool:
        """Whether the tests have run every instruction set on real hardware with this system."""
        return self.architecture == "x86_64" and "linux" in self.triple

    @property
    def code_triple(self) -> str:
        """The triple that code is compiled for."""
        return f"{self.architecture}-unknown-linux-gnu" if self._is_windows else self.triple

    @property
    def baseline_cpu(self) -> str:
        """The architecture's minimal CPU, so that a target uses only the features that it lists."""
        return "x86-64" if self.architecture == "x86_64" else "generic"

    @property
    def features(self) -> tuple[str, ...]:
        return ("reserve-x18",) if self._is_windows and self.architecture == "aarch64" else ()

    @property
    def calling_convention(self) -> str:
        return "win64cc" if self._is_windows and self.architecture == "x86_64" else ""

    @property
    def function_attributes(self) -> str:
        """On Windows, the stack must grow one page at a time, and there is no red zone below the stack pointer."""
        return 'noredzone "probe-stack"="inline-asm"' if self._is_windows else ""

    @property
    def _is_windows(self) -> bool:
        return "windows" in self.triple
