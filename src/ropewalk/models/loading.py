"""Opens a model's files and finds its vision projector, passing the registry's specs down to `formats`."""

import os
from contextlib import suppress
from pathlib import Path

from ropewalk.errors import Error, ModelFileError, ModelNotFoundError
from ropewalk.formats import Checkpoint
from ropewalk.formats.gguf_filenames import get_projector_filename, is_same_model, rank_projectors
from ropewalk.formats.gguf_reader import open_gguf
from ropewalk.formats.mmproj import ARCHITECTURE as MMPROJ_ARCHITECTURE
from ropewalk.formats.mmproj import read_mmproj, read_ollama_projector
from ropewalk.formats.stores.resolver import open_model_files
from ropewalk.models.registry import ARCHITECTURES, PROJECTORS, accepts_projector, validate_projector
from ropewalk.validation import validate_path


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Open a GGUF file, a transformers directory, a model in Ollama's store, or `owner/repo[:Q4_K_M]` on the hub.

    The result's `spec` is the registry's. Raise ModelNotFoundError or ModelFileError.
    """
    return open_model_files(source, ARCHITECTURES)


def open_projector(checkpoint: Checkpoint, mmproj: str | os.PathLike[str] | None = None) -> Checkpoint | None:
    """Open the file `mmproj`, or else search the model's own files, its hub repository and its directory.

    Return None if there is no projector. `formats/mmproj.py` describes the keys and tensors of the result. Raise
    ModelFileError if an explicitly associated projector is invalid or belongs to another model.
    """
    if mmproj is not None:
        return _open_projector_file(validate_path("mmproj", mmproj).absolute(), checkpoint)
    if checkpoint.path.is_dir():
        from ropewalk.formats.hf.vision import open_hf_projector

        return open_hf_projector(checkpoint.path, checkpoint.name, PROJECTORS.values())
    if not any(accepts_projector(checkpoint, spec) for spec in PROJECTORS.values()):
        return None
    if checkpoint.projector:
        return _open_projector_file(checkpoint.projector, checkpoint)
    return read_ollama_projector(checkpoint, PROJECTORS.values()) or _find_sibling_projector(checkpoint)


def _open_projector_file(path: Path, model: Checkpoint) -> Checkpoint:
    if not path.is_file():
        raise ModelNotFoundError(f"No such file: {str(path)!r}. A projector is a GGUF file, such as mmproj-F16.gguf.")
    file = open_gguf(path)
    is_mmproj = file.architecture == MMPROJ_ARCHITECTURE
    projector = read_mmproj(file) if is_mmproj else read_ollama_projector(file, PROJECTORS.values())
    if projector is None:
        raise ModelFileError(f"{file.name} holds no vision projector. One has a name such as mmproj-F16.gguf.")
    return validate_projector(projector, model)


def _find_sibling_projector(model: Checkpoint) -> Checkpoint | None:
    """Search the model's directory.

    Another model's projector passes validation if the sizes are equal, and then gives wrong embeddings. So a candidate
    is also skipped if its file name or `general.name` contradicts the model's and neither matches.
    """
    directory = model.path.parent
    filenames = []
    with suppress(OSError):
        filenames = os.listdir(directory)
    exact_filename = get_projector_filename(model.path.name)
    if exact_filename in filenames:  # unambiguous, so an error in it is reported
        return _open_projector_file(directory / exact_filename, model)
    for filename in rank_projectors(model.path.name, filenames):
        with suppress(Error):
            projector = _open_projector_file(directory / filename, model)
            general_names = (checkpoint.get_metadata("general.name", str) for checkpoint in (projector, model))
            name_matches = is_same_model(filename, model.path.name), is_same_model(*general_names)
            if True in name_matches or False not in name_matches:
                return projector
    return None
