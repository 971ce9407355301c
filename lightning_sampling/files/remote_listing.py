"""List the files at a URL, with their sizes and versions."""

import glob
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fsspec.utils import glob_translate

from lightning_sampling.cache.fingerprint import ONE_RUN
from lightning_sampling.cache.versions import FileVersion
from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, safe_cause, warn
from lightning_sampling.files.data_file import DataFile, Listing, open_file_system, redact_path
from lightning_sampling.files.hub import Infos, OfflineError, Repository, is_in_repository
from lightning_sampling.files.remote import (
    call_with_retries,
    describe_error,
    find_error_response,
    is_rate_limit,
    is_web,
)
from lightning_sampling.files.threads import map_in_threads

T = TypeVar("T")

_SETUP_RETRIES = 4
"""A wrong address should fail in seconds. Once training runs, waiting longer is worthwhile."""
_BROKEN_LOGIN = re.compile(r"://[^/:@]*:(?!\d*[/?]|:)[^@]*[/?#][^@]*@")


def list_remote(
    source: SourceConfig, url: str, *, at: str | None = None, depth: int | None = None
) -> Listing:
    """Return the files at a URL, or at the path `at` on the same file system."""

    def make_file(name: str, info: dict[str, Any]) -> DataFile:
        version = FileVersion.from_info(info.get("size"), info)
        file = DataFile(source.where, source.load, name, url, *version, pinned_path=info.get("at"))
        if version.tag:
            return file
        if not source.streaming:
            warn(
                f"{source.where}.path: the server gives no version of {redact_path(name)}, so "
                "every run and rank fetches it anew. Download it, and name the copy."
            )
        return replace(file, one_run_key=ONE_RUN + uuid.uuid4().hex)

    def list_root(options: FileOptions) -> Listing:
        if is_in_repository(url):
            root = at or url.removeprefix("hf://").rstrip("/")
            found = _list_repository(source, options, root, depth)
        else:
            fs, root = open_file_system(url, options)
            root = at or root
            fs.invalidate_cache()
            found = (False, _list_web(fs, root)) if is_web(url) else _list_store(fs, root, depth)
        if found is None:
            raise SamplingError(
                f"{source.where}.path: {redact_path(url)} does not exist. Check the spelling."
            )
        is_folder, infos = found
        # A listing describes a link, and not the file that it leads to.
        infos |= {name: fs.info(name) for name in infos if infos[name].get("type") == "link"}
        files = [
            make_file(name, info)
            for name, info in sorted(infos.items())
            if info.get("type") != "directory"
        ]
        return Listing(root, is_folder, files)

    return _query(source, url, list_root)


def has_remote_files(source: SourceConfig, url: str, names: list[str]) -> bool:
    """Return whether a remote folder holds all the named files."""

    def has_all(options: FileOptions) -> bool:
        if not is_in_repository(url):
            fs, root = open_file_system(url, options)
            return all(fs.isfile(f"{root}/{name}") for name in names)
        root = url.removeprefix("hf://").rstrip("/")
        found = None if glob.has_magic(root) else _list_repository(source, options, root, None)
        return bool(found and all(f"{root}/{name}" in found[1] for name in names))

    return _query(source, url, has_all)


def _query(source: SourceConfig, url: str, action: Callable[[FileOptions], T]) -> T:
    """Call an action that asks a URL's server, with retries and with errors explained."""
    what, options = (
        f"{source.where}.path: {redact_path(url)}",
        FileOptions.of(source.load, source.where),
    )
    retries = min(options.retries, _SETUP_RETRIES)
    try:
        return call_with_retries(partial(action, options), what, retries)
    except SamplingError:
        raise
    except Exception as error:
        if _BROKEN_LOGIN.search(url):
            # The client takes the password's beginning for a port, and quotes it.
            raise SamplingError(
                f"{what} has /, ? or # in its password. Write them as %2F, %3F and %23, or give "
                "the password in load.storage_options."
            ) from None
        fix = "Check the address and load.storage_options."
        if is_rate_limit(error):
            fix = "Try again later, or log in for a larger quota."
        elif isinstance(error, OfflineError):
            fix = "Fill the cache with prepare_data() where the Hub is in reach."
        raise SamplingError(
            f"{what} cannot be reached ({describe_error(error)}). {fix}"
        ) from safe_cause(error)


def list_commits(files: Iterable[DataFile]) -> dict[str, str]:
    """Return the commit at which each Hub repository of some files is read, by its spelling."""
    commits = {}
    for file in files:
        if match := re.fullmatch(r"[^@]*@([^/]*)(.*)", file.pinned_path or "", re.S):
            commits[file.path.removesuffix(match[2])] = match[1]
    return commits


def _list_repository(
    source: SourceConfig, options: FileOptions, root: str, depth: int | None
) -> tuple[bool, Infos] | None:
    """Do as `_list_store` does, on the Hub. A file's detail `at` is its path at a commit."""
    given = Repository.parse(f"hf://{root}", options.storage_options)
    repository = given.at_commit(source.heads, source.commits.get(given.spelling))
    path = root.removeprefix(given.spelling).lstrip("/")
    listed = _list_shared_folder(source, repository, path)
    if is_folder := not path or listed.get(path, {}).get("type") == "directory":
        start = path and f"{path}/"
        if not any(name.startswith(start) for name in listed):
            listed = repository.list_folder(path, is_deep=True)
        inner = {name: name.removeprefix(start) for name in listed if name.startswith(start)}
        names = [name for name in inner if depth is None or inner[name].count("/") < depth]
    elif path in listed:
        names = [path]
    elif glob.has_magic(path):
        # Brackets are far more often part of a name than a pattern, but both must work.
        patterns = (re.compile(glob_translate(each)) for each in (path, path.replace("[", "[[]")))
        names = next(filter(None, (list(filter(each.match, listed)) for each in patterns)), [])
    else:
        return None
    pinned = f"{given.spelling.partition('@')[0]}@{repository.revision}"
    infos = {f"{given.spelling}/{n}": listed[n] | {"at": f"{pinned}/{n}"} for n in names}
    return is_folder, infos


def _list_shared_folder(source: SourceConfig, repository: Repository, path: str) -> Infos:
    """List the one folder that holds a path, and the source's other paths in that repository."""
    prefix = f"hf://{repository.spelling}/"
    by_split = source.path.values() if isinstance(source.path, Mapping) else [source.path or []]
    written = [
        url.removeprefix(prefix) for urls in by_split for url in urls if url.startswith(prefix)
    ]
    paths = [each.rstrip("/") for each in (path, *written)]
    top = posixpath.commonprefix([re.split(r"[*?[{]", each)[0] for each in paths]).rpartition("/")[
        0
    ]
    rests = [each.removeprefix(top).lstrip("/") for each in paths]
    return repository.list_folder(top, is_deep=any(re.search(r"^$|/|\*\*", each) for each in rests))


def _list_web(fs: Any, root: str) -> Infos:
    from lightning_sampling.files.web import fetch_web_info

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
