"""The files at a URL."""

import glob
from collections.abc import Callable
from typing import Any, TypeVar

from lightning_sampling.config.load import FileOptions
from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.files.data_file import DataFile, file_system, shown
from lightning_sampling.files.listing import Listing
from lightning_sampling.files.remote import describe, retrying

T = TypeVar("T")

_VERSION_KEYS = ("ETag", "etag", "Last-Modified", "LastModified", "mtime", "md5Hash", "blob_id")
_SETUP_RETRIES = 4
"""A wrong address should fail in seconds; once training runs, patience is worth more."""


def list_remote(source: SourceConfig, url: str) -> Listing:
    is_web = url.startswith(("http://", "https://"))

    def described(fs: Any, name: str, info: dict[str, Any]) -> DataFile:
        version = " ".join(str(info[key]) for key in _VERSION_KEYS if key in info)
        if not version and not source.streaming:
            warn(
                f"{source.where}.path: the server gives no version of {shown(name)}, so the "
                "cache sees a change only in its size. Delete the cache if it changes."
            )
        return DataFile(source.where, source.load, name, url, info.get("size"), version)

    def listed(fs: Any, root: str) -> Listing:
        fs.invalidate_cache()
        is_folder = False
        if "*" not in root if is_web else fs.isfile(root):
            infos = {root: fs.info(root)}
        elif not is_web and (is_folder := fs.isdir(root)):
            infos = fs.find(root, detail=True)
        elif glob.has_magic(url):
            # Brackets are far more often part of a name than a pattern, but both must work.
            infos = fs.glob(root, detail=True) or fs.glob(root.replace("[", "[[]"), detail=True)
        else:
            raise SamplingError(
                f"{source.where}.path: {shown(url)} does not exist. Check the spelling."
            )
        files = [
            described(fs, name, fs.info(name) if is_web and name != root else info)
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
        raise SamplingError(
            f"{what} cannot be reached ({describe(error)}). Check the address and "
            "load.storage_options."
        ) from error
