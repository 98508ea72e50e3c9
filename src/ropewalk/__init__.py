"""Run and fine-tune GGUF language and vision models on your own CPU.

with ropewalk.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
    print(model.chat([{"role": "user", "content": "Hello"}]).text)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ropewalk.concurrency import fork_lock
from ropewalk.errors import (
    ContextLengthError,
    DeviceError,
    Error,
    InputError,
    ModelFileError,
    ModelNotFoundError,
    NonFiniteError,
    OutOfMemoryError,
)

if TYPE_CHECKING:
    from ropewalk.engine.loader import load
    from ropewalk.engine.model import Model
    from ropewalk.engine.outputs import Reply
    from ropewalk.finetune.train import train
    from ropewalk.jobs.batch import batch
    from ropewalk.jobs.evaluation import evaluate
    from ropewalk.tasks.convert import convert
    from ropewalk.tasks.export import export
    from ropewalk.tasks.fuse import fuse
    from ropewalk.tasks.perplexity import perplexity

# The engine is imported on first use, so that `ropewalk --help` does not wait for LLVM.
_LAZY_EXPORTS = {
    "load": "engine.loader",
    "train": "finetune.train",
    "Model": "engine.model",
    "Reply": "engine.outputs",
    "batch": "jobs.batch",
    "evaluate": "jobs.evaluation",
    "convert": "tasks.convert",
    "export": "tasks.export",
    "fuse": "tasks.fuse",
    "perplexity": "tasks.perplexity",
}

__all__ = [
    "ContextLengthError",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelFileError",
    "ModelNotFoundError",
    "NonFiniteError",
    "OutOfMemoryError",
    "Reply",
    "batch",
    "convert",
    "evaluate",
    "export",
    "fuse",
    "load",
    "perplexity",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'ropewalk' has no attribute {name!r}")
    with fork_lock:
        return getattr(import_module(f"ropewalk.{_LAZY_EXPORTS[name]}"), name)


def __dir__() -> list[str]:
    return __all__
