"""Model file formats (GGUF and safetensors), their element types, and model stores."""

from ropewalk.formats.checkpoint import Checkpoint, StoredTensor

__all__ = ["Checkpoint", "StoredTensor"]
