"""Downloads models from the Hugging Face hub into its standard cache."""

import errno
import io
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ropewalk.errors import Error, ModelFileError, ModelNotFoundError
from ropewalk.formats.architecture import FormatSpecs
from ropewalk.formats.hf.config import read_config
from ropewalk.formats.stores.hub_cache import (
    MANIFEST_DIRECTORY,
    Snapshot,
    get_repo_cache_directory,
    iter_tracked_snapshots,
    iter_untracked_snapshots,
)
from ropewalk.formats.stores.hub_files import select_model_files
from ropewalk.formats.stores.stored_model import StoredModel

DownloadCallback = Callable[[str, int, int], None]  # (filename, downloaded_bytes, total_bytes)

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_MODEL_INFO_TIMEOUT_SECONDS = 20
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000  # about 25 days; poll() takes its timeout as a C int of milliseconds
_STALE_DOWNLOAD_SECONDS = 3600
_LOGIN_ADVICE = "run `hf auth login` or set HF_TOKEN"
_STATUS_EXPLANATIONS = {
    401: ("the hub rejected the credentials (401)", f"To replace the token, {_LOGIN_ADVICE}."),
    403: ("access is forbidden (403)", "Check that the token may read it, and that no proxy or mirror blocks it."),
    429: ("the hub's rate limit is exceeded (429)", f"Wait a few minutes or, for a higher limit, {_LOGIN_ADVICE}."),
}


class HubUnreachableError(ModelNotFoundError):
    """The hub did not respond, so the caller may fall back to files that other programs have cached."""


def fetch_model(repo: str, tag: str | None, architectures: FormatSpecs) -> StoredModel:
    """Return the model `repo:tag` from the cache, downloading it only if a file is missing.

    Raise the errors of `download_model`.
    """
    if model := _find_complete_model(tag, iter_tracked_snapshots(repo)):
        return model
    try:
        return download_model(repo, tag, architectures)
    except HubUnreachableError:
        if model := _find_complete_model(tag, iter_untracked_snapshots(repo)):
            return model
        raise


def _find_complete_model(tag: str | None, snapshots: Iterator[Snapshot]) -> StoredModel | None:
    return next(filter(None, (snapshot.find_model(tag) for snapshot in snapshots)), None)


def download_model(
    repo: str, tag: str | None, architectures: FormatSpecs, progress: DownloadCallback | None = None
) -> StoredModel:
    """Download the uncached files of the latest revision of `repo:tag`, and return the model.

    Raise ModelNotFoundError if it is unknown, gated or unreachable, ModelFileError if it is unsupported, and Error if
    the disk is full.
    """
    from huggingface_hub import HfApi

    clamp_timeouts()
    api = HfApi(library_name="ropewalk")
    repo_directory = get_repo_cache_directory(repo)
    with translate_hub_errors(repo):
        info = api.model_info(repo, timeout=_MODEL_INFO_TIMEOUT_SECONDS)
        commit = info.sha or ""
        if not _COMMIT_HASH.fullmatch(commit):
            raise ValueError("the hub's response has no commit hash")
    snapshot = Snapshot(
        repo=repo,
        directory=repo_directory / "snapshots" / commit,
        files=[file.rfilename for file in info.siblings or []],
    )
    filenames = select_model_files(repo, tag, snapshot.files)

    with translate_hub_errors(repo):
        _write_text(repo_directory / MANIFEST_DIRECTORY / f"{commit}.json", json.dumps(snapshot.files))
        _remove_stale_downloads(repo_directory)
        for filename in filenames:
            tqdm_class = _make_tqdm_class(filename, progress) if progress else None
            api.hf_hub_download(repo, filename, revision=commit, cache_dir=repo_directory.parent, tqdm_class=tqdm_class)
            if filename == "config.json":
                # Rejects an unsupported model before its weights are downloaded.
                read_config(snapshot.directory, repo, architectures)
        # The ref lets other programs find the snapshot, and protects it from pruning.
        _write_text(repo_directory / "refs" / "main", commit)
    if (model := snapshot.find_model(tag)) is None:
        raise ModelFileError(f"Files of {repo} were removed from {repo_directory} during the download. Try again.")
    return model


def clamp_timeouts() -> None:
    """Lower huggingface_hub's timeouts to the maximum that its HTTP client accepts.

    Users set huge values to mean "no timeout", but every request then fails with OverflowError. The library prefers
    these settings to any argument, so they are changed in place; no value that works is affected.
    """
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


def _remove_stale_downloads(repo_directory: Path) -> None:
    """Delete the temporary files of killed downloads. Their names are unique, so no later download resumes them."""
    for path in repo_directory.glob("blobs/*.*.incomplete"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_DOWNLOAD_SECONDS:
                path.unlink()


def _make_tqdm_class(filename: str, progress: DownloadCallback) -> Any:
    """Return a silent progress bar class that calls `progress`. huggingface_hub has no other progress hook."""
    from tqdm import tqdm

    class CallbackProgressBar(tqdm):  # type: ignore[misc]
        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"file": io.StringIO(), "disable": False, "delay": float("inf")})

        def update(self, n: int = 1) -> None:
            self.n += n
            progress(filename, self.n, self.total or self.n)

        def update_transfer(self, n: int) -> None:
            """Do nothing. Without this method, Xet opens a second bar for the bytes transferred."""

        def set_transfer_postfix_str(self, *_: Any, **__: Any) -> None:
            pass

    return CallbackProgressBar


def _write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@contextmanager
def translate_hub_errors(repo: str) -> Iterator[None]:
    """Raise the exceptions of huggingface_hub in the block as errors that name `repo` and the next step."""
    from huggingface_hub import errors

    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError as error:
        raise ModelNotFoundError(
            f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {_LOGIN_ADVICE}."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelNotFoundError(
            f"{repo} is neither a local path nor a repository on the hub. "
            f"Check the spelling; if it is private, {_LOGIN_ADVICE}."
        ) from error
    except Exception as error:  # the library propagates any exception of its HTTP client, Xet or the file system
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Error(
                f"The disk is too full for {repo}. Free some space in {constants.HF_HUB_CACHE}, for example with "
                "`ropewalk rm`, or set HF_HOME to a directory on another disk."
            ) from error
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        reason, advice = _STATUS_EXPLANATIONS.get(
            _find_http_status(error), (reason, "Check the connection and try again.")
        )
        raise HubUnreachableError(
            f"{repo} is not a local path, is not fully cached, and could not be downloaded: {reason}. {advice}"
        ) from error


def _find_http_status(error: BaseException | None) -> int:
    """Return the HTTP status behind `error`, or 0. The library wraps a failed HEAD request in another error."""
    while error and not (status := getattr(getattr(error, "response", None), "status_code", 0)):
        error = error.__cause__
    return status if error else 0
