"""Adds models to the Hugging Face cache, and removes them."""

from ropewalk.errors import Error, InputError, ModelFileError, ModelNotFoundError
from ropewalk.formats.stores.hub import DownloadCallback, download_model
from ropewalk.formats.stores.hub_cache import iter_model_versions, list_cached_repos, remove_cached_model
from ropewalk.formats.stores.ollama import find_ollama_manifests, normalize_ollama_name
from ropewalk.formats.stores.resolver import add_name_suggestion, find_stored_model, list_stored_names, parse_hub_name
from ropewalk.formats.stores.stored_model import StoredModel, format_name_suggestion


def parse_repo_and_tag(name: str) -> tuple[str, str | None]:
    """Split `owner/repo[:TAG]`. Raise InputError for any other name."""
    if not (match := parse_hub_name(name)):
        raise InputError(f"pull takes a hub name, owner/repo or owner/repo:Q4_K_M, not {name!r}.")
    return match["repo"], match["tag"]


def pull_model(name: str, progress: DownloadCallback | None = None) -> StoredModel:
    """Download the files of a hub model that are missing or outdated.

    Raise ModelNotFoundError if there is no such model, and ModelFileError if it cannot be loaded.
    """
    from ropewalk.models import ARCHITECTURES  # imports the tensor library, which `remove_model` does not need
    from ropewalk.tasks.describe import describe_model

    repo, tag = parse_repo_and_tag(name)
    try:
        model = download_model(repo, tag, ARCHITECTURES, progress)
    except ModelNotFoundError as error:
        raise add_name_suggestion(error, name) from error
    try:
        describe_model(model)
    except ModelFileError as error:
        raise ModelFileError(f"{error} It was downloaded; `ropewalk rm {model.name}` removes it.") from error
    return model


def remove_model(name: str, remove_all: bool = False) -> int:
    """Remove the model `name` or, with `remove_all`, every cached file of its repository. Return the bytes freed.

    Raise InputError if `name` is ambiguous or in Ollama's store, and ModelNotFoundError if it is not cached.
    """
    if normalize_ollama_name(name) in map(str.lower, find_ollama_manifests()):
        raise InputError(f"{name} is in Ollama's store, which ropewalk only reads. Remove it with `ollama rm {name}`.")
    match = parse_hub_name(name)
    repos = [repo for repo in list_cached_repos() if match and repo.lower() == match["repo"].lower()]
    model = find_stored_model(name) if match and match["tag"] else None
    if not match or not repos or (match["tag"] and not model):
        hint = format_name_suggestion(name, list_stored_names()) or " `ropewalk list` shows those that are."
        raise ModelNotFoundError(f"No model named {name!r} is stored here.{hint}")
    if model and remove_all:
        raise InputError(f"--all removes a whole repository, so it takes {match['repo']} without a tag.")
    repo = match["repo"] if match["repo"] in repos else repos[0]
    try:
        return remove_cached_model(repo, model.name if model else None if remove_all else _select_untagged_model(repo))
    except OSError as error:
        raise Error(f"{name} could not be removed: {error}.") from error


def _select_untagged_model(repo: str) -> str | None:
    """Return the model that `repo` without a tag means, or None if the cache has only incomplete downloads."""
    names = sorted({model.name for model in iter_model_versions(repo)})
    if len(names) > 1 and repo not in names:
        raise InputError(f"{repo} has several cached models: {', '.join(names)}. Name one, or pass --all.")
    return names[0] if names else None  # `repo` sorts first
