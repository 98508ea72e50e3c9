"""A picklable description of a model's weights and of the back end that runs them."""

import os
from dataclasses import dataclass

from ropewalk.engine.loader import ModelLoader


@dataclass(frozen=True, kw_only=True)
class LoadConfig:
    """The arguments of `ropewalk.load` that determine a forward pass. Another process can load the same model."""

    source: str | os.PathLike[str]
    quant: str | None = None
    device: str = "cpu"
    threads: int | None = None
    exact: bool = False
    mmproj: str | os.PathLike[str] | None = None

    def create_loader(self) -> ModelLoader:
        """Open the model's files. No weights are loaded yet."""
        return ModelLoader(
            self.source,
            self.quant,
            self.threads,
            self.exact,
            mmproj=self.mmproj,
            allow_embedding_model=True,
            device=self.device,
        )
