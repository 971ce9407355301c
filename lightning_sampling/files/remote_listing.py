"""The files at a URL."""

import glob
import re
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from huggingface_hub import HfApi, HfFileSystem

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, harmless, warn
from lightning_sampling.files.data_file import DataFile, file_system, shown
from lightning_sampling.files.listing import Listing
from lightning_sampling.files.remote import answer_in, describe, retrying, versions_in
from lightning_sampling.files.waiting import at_once
from lightning_sampling.files.web import is_web, web_info

T = TypeVar("T")

Infos = dict[str, dict[str, Any]]

_SETUP_RETRIES = 4
"""A wrong address should fail in seconds; once training runs, patience is worth more."""
_BROKEN_LOGIN = re.compile(r"://[^/:@]*:(?!\d*[/?]|:)[^@]*[/?#][^@]*@")


def list_remote(
    source: SourceConfig, url: str, *, at: str | None = None, depth: int | None = None
) -> Listing:
    """`at` is another path on the same file system, to be listed in its place."""

    def described(name: str, info: dict[str, Any], pinned: str | None) -> DataFile:
        version = next(iter(versions_in(info).values()), "")
        if not version and not source.streaming:
            warn(
                f"{source.where}.path: the server gives no version of {shown(name)}, so the "
                "cache sees a change only in its size. Delete the cache if it changes."
            )
        size = info.get("size")
        return DataFile(source.where, source.load, name, url, size, version, pinned=pinned)

    def listed(fs: Any, root: str) -> Listing:
        repository, commit = _pin(fs, root := root if at is None else at)
        if not commit:
            fs.invalidate_cache()
        at_commit = commit + root.removeprefix(repository)
        found = (False, _on_web(fs, root)) if is_web(url) else _in_store(fs, at_commit, depth)
        if found is None:
            raise SamplingError(
                f"{source.where}.path: {shown(url)} does not exist. Check the spelling."
            )
        is_folder, infos = found
        # A listing describes a link, and not the file that it leads to.
        infos |= {name: fs.info(name) for name in infos if infos[name].get("type") == "link"}
        files = [
            described(repository + name.removeprefix(commit), info, name if commit else None)
            for name, info in sorted(infos.items())
            if info.get("type") != "directory"
        ]
        return Listing(root, is_folder, files)

    return _asking(source, url, listed)


def has_remote_files(source: SourceConfig, url: str, names: list[str]) -> bool:
    """Whether a folder holds all of these."""
    return _asking(source, url, lambda fs, root: all(fs.isfile(f"{root}/{n}") for n in names))


def _asking(source: SourceConfig, url: str, question: Callable[[Any, str], T]) -> T:
    what, access = f"{source.where}.path: {shown(url)}", FileOptions.of(source.load, source.where)
    retries = min(access.retries, _SETUP_RETRIES)
    try:
        return retrying(lambda: question(*file_system(url, access)), what, retries)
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
            f"{what} cannot be reached ({describe(error)}). Check the address and "
            "load.storage_options."
        ) from harmless(error)


def _pin(fs: Any, root: str) -> tuple[str, str]:
    """How a path spells its repository on the Hub, and the same at its present commit."""
    if not isinstance(fs, HfFileSystem) or root.startswith("buckets/"):
        return "", ""
    try:
        found: Any = fs.resolve_path(root)
    except FileNotFoundError:
        # It would remember that, even once the repository is there.
        fs.invalidate_cache()
        raise
    api = HfApi(endpoint=fs.endpoint, token=fs.token)
    commit = api.repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
    repository = root.removesuffix(found.path_in_repo).rstrip("/")
    return repository, f"{repository.partition('@')[0]}@{commit}"


def _on_web(fs: Any, root: str) -> Infos:
    if "*" not in root.partition("?")[0]:
        return {root: web_info(fs, root)}
    names = [name for name, info in _matches(fs, root).items() if info.get("type") != "directory"]
    return dict(zip(names, at_once(partial(web_info, fs), names), strict=True))


def _in_store(fs: Any, root: str, depth: int | None) -> tuple[bool, Infos] | None:
    """Whether it is a folder, and its files. None if nothing is there."""
    if fs.isfile(root):
        return False, {root: fs.info(root)}
    if fs.isdir(root):
        return True, fs.find(root, maxdepth=depth, detail=True)
    if glob.has_magic(root):
        return False, _matches(fs, root)
    # `isfile` and `isdir` say no to any failure, such as a wrong password.
    try:
        fs.info(root)
    except FileNotFoundError as error:
        if (answer := answer_in(error)) is None or answer.status == 404:
            return None
        raise
    raise ConnectionError("it answers only at times")


def _matches(fs: Any, pattern: str) -> Infos:
    # Brackets are far more often part of a name than a pattern, but both must work.
    found: Infos = fs.glob(pattern, detail=True)
    return found or fs.glob(pattern.replace("[", "[[]"), detail=True)
