"""List the files at a URL, with their sizes and versions."""

import glob
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.errors import RevisionNotFoundError

from lightning_sampling.cache.versions import FileVersion
from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, safe_cause, warn
from lightning_sampling.files.data_file import DataFile, Listing, open_file_system, redact_path
from lightning_sampling.files.remote import call_with_retries, describe_error, find_error_response
from lightning_sampling.files.threads import map_in_threads
from lightning_sampling.files.web import fetch_web_info, is_web

T = TypeVar("T")

Infos = dict[str, dict[str, Any]]

_SETUP_RETRIES = 4
"""A wrong address should fail in seconds. Once training runs, waiting longer is worthwhile."""
_BROKEN_LOGIN = re.compile(r"://[^/:@]*:(?!\d*[/?]|:)[^@]*[/?#][^@]*@")


def list_remote(
    source: SourceConfig, url: str, *, at: str | None = None, depth: int | None = None
) -> Listing:
    """Return the files at a URL, or at the path `at` on the same file system."""

    def make_file(name: str, info: dict[str, Any], pinned: str | None) -> DataFile:
        version = FileVersion.from_info(info.get("size"), info)
        if not version.tag and not source.streaming:
            warn(
                f"{source.where}.path: the server gives no version of {redact_path(name)}, so the "
                "cache sees a change only in its size. Delete the cache if it changes."
            )
        return DataFile(source.where, source.load, name, url, *version, pinned_path=pinned)

    def list_root(fs: Any, root: str) -> Listing:
        root = root if at is None else at
        repository, commit = _pin_commit(fs, root, source.commits)
        if not commit:
            fs.invalidate_cache()
        at_commit = commit + root.removeprefix(repository)
        found = (False, _list_web(fs, root)) if is_web(url) else _list_store(fs, at_commit, depth)
        if found is None:
            raise SamplingError(
                f"{source.where}.path: {redact_path(url)} does not exist. Check the spelling."
            )
        is_folder, infos = found
        # A listing describes a link, and not the file that it leads to.
        infos |= {name: fs.info(name) for name in infos if infos[name].get("type") == "link"}
        files = [
            make_file(repository + name.removeprefix(commit), info, name if commit else None)
            for name, info in sorted(infos.items())
            if info.get("type") != "directory"
        ]
        return Listing(root, is_folder, files)

    return _query(source, url, list_root)


def has_remote_files(source: SourceConfig, url: str, names: list[str]) -> bool:
    """Return whether a remote folder holds all the named files."""
    return _query(source, url, lambda fs, root: all(fs.isfile(f"{root}/{n}") for n in names))


def _query(source: SourceConfig, url: str, action: Callable[[Any, str], T]) -> T:
    """Call an action on a URL's file system and path, with retries and with errors explained."""
    what, options = (
        f"{source.where}.path: {redact_path(url)}",
        FileOptions.of(source.load, source.where),
    )
    retries = min(options.retries, _SETUP_RETRIES)
    try:
        return call_with_retries(lambda: action(*open_file_system(url, options)), what, retries)
    except SamplingError:
        raise
    except Exception as error:
        if _BROKEN_LOGIN.search(url):
            # The client takes the password's beginning for a port, and quotes it.
            raise SamplingError(
                f"{what} has /, ? or # in its password. Write them as %2F, %3F and %23, or give "
                "the password in load.storage_options."
            ) from None
        raise SamplingError(
            f"{what} cannot be reached ({describe_error(error)}). Check the address and "
            "load.storage_options."
        ) from safe_cause(error)


def list_commits(files: Iterable[DataFile]) -> dict[str, str]:
    """Return the commit at which each Hub repository of some files is read, by its spelling."""
    commits = {}
    for file in files:
        if match := re.fullmatch(r"[^@]*@([^/]*)(.*)", file.pinned_path or "", re.S):
            commits[file.path.removesuffix(match[2])] = match[1]
    return commits


def _pin_commit(fs: Any, root: str, earlier: Mapping[str, str]) -> tuple[str, str]:
    """Return a Hub path's repository as it is spelled, and the same at one commit.

    That is the commit in `earlier` if the repository still has it, and otherwise the present one.
    Both are empty for a path that is not in a Hub repository.
    """
    if not isinstance(fs, HfFileSystem) or root.startswith("buckets/"):
        return "", ""
    try:
        found: Any = fs.resolve_path(root)
    except FileNotFoundError:
        # It would remember that, even once the repository is there.
        fs.invalidate_cache()
        raise
    api = HfApi(endpoint=fs.endpoint, token=fs.token)
    find_commit = partial(api.repo_info, found.repo_id, repo_type=found.repo_type)
    repository = root.removesuffix(found.path_in_repo).rstrip("/")
    try:
        commit = find_commit(revision=earlier.get(repository, found.revision)).sha
    except RevisionNotFoundError:
        # The history was squashed. The files' versions then tell whether the data is the same.
        commit = find_commit(revision=found.revision).sha
    return repository, f"{repository.partition('@')[0]}@{commit}"


def _list_web(fs: Any, root: str) -> Infos:
    if "*" not in root.partition("?")[0]:
        return {root: fetch_web_info(fs, root)}
    names = [name for name, info in _glob(fs, root).items() if info.get("type") != "directory"]
    return dict(zip(names, map_in_threads(partial(fetch_web_info, fs), names), strict=True))


def _list_store(fs: Any, root: str, depth: int | None) -> tuple[bool, Infos] | None:
    """Return whether a path is a folder, and its files. Return None if nothing is there."""
    if fs.isfile(root):
        return False, {root: fs.info(root)}
    if fs.isdir(root):
        return True, fs.find(root, maxdepth=depth, detail=True)
    if glob.has_magic(root):
        return False, _glob(fs, root)
    # `isfile` and `isdir` say no to any failure, such as a wrong password.
    try:
        fs.info(root)
    except FileNotFoundError as error:
        if (answer := find_error_response(error)) is None or answer.status == 404:
            return None
        raise
    raise ConnectionError("it answers only at times")


def _glob(fs: Any, pattern: str) -> Infos:
    # Brackets are far more often part of a name than a pattern, but both must work.
    found: Infos = fs.glob(pattern, detail=True)
    return found or fs.glob(pattern.replace("[", "[[]"), detail=True)
