"""Keep the results of costly work on disk, in one folder for each key.

An entry is built by one process at a time, in a draft folder that is then renamed. So it is either
complete or absent, whenever a process is killed.

    folder = cached(where, "lengths", key, lambda draft: np.save(draft / "n.npy", measure()))
    lengths = np.load(folder / "n.npy")

Throughout, `where` is the config path that an error names, and `kind` starts the folder's name.
"""

import functools
import multiprocessing.util
import os
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import BaseFileLock, FileLock

from lightning_sampling.cache.fingerprint import ONE_RUN, fingerprint
from lightning_sampling.cache.folders import entries_folder, make_private_folder
from lightning_sampling.cache.manifest import is_entry_intact, list_dependencies, write_manifest
from lightning_sampling.cache.mapped import map_array
from lightning_sampling.cache.usage import mark_used
from lightning_sampling.cache.values import from_json, to_json
from lightning_sampling.errors import SamplingError, describe_cause, warn
from lightning_sampling.order.integers import Ints
from lightning_sampling.redaction import redact

T = TypeVar("T")

SOURCE_FILE = "source.txt"
"""The file in an entry that has the config path of the source for which it was first built."""
_REVISION = 5
"""Raise this number when the same key would give other contents."""


class CacheError(SamplingError):
    """The cache cannot be read or written. The work that was to be cached is not at fault."""


def cached(where: str, kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the entry for a key, after calling `build` to write it if the cache lacks it."""
    return build_entry(where, entry_path(where, kind, key), build)


def cached_value(where: str, kind: str, key: str, compute: Callable[[], T]) -> T:
    """Return the small Python value that is cached for a key, computing it if there is none.

    It is stored as JSON, so it must have only the types that `values.py` lists.
    """

    def build(draft: Path) -> None:
        (draft / "value").write_text(to_json(compute()))

    value: T = from_json((cached(where, kind, key, build) / "value").read_text())
    return value


def entry_path(where: str, kind: str, key: str) -> Path:
    """Return the path of the entry for a key, whether or not it has been built."""
    parent = scratch_folder(where) if key.startswith(ONE_RUN) else entries_folder()
    return parent / f"{kind}-{fingerprint(_REVISION, key)}"


def is_built(where: str, folder: Path) -> bool:
    """Return whether an entry exists and is undamaged."""
    with explain_os_errors(where, folder.parent):
        return _is_usable(folder)


def build_entry(where: str, folder: Path, build: Callable[[Path], object]) -> Path:
    """Build the entry at `folder` if it is absent or damaged, and return `folder`."""
    with explain_os_errors(where, folder.parent):
        if not _is_usable(folder):
            make_private_folder(entries_folder())
            folder.parent.mkdir(exist_ok=True)
            with FileLock(f"{folder}.lock"):
                _build_atomically(where, folder, build)
    return folder


def list_entries() -> list[Path]:
    """Return the folders of all entries, without drafts, locks and scratch folders."""
    return [path for path in entries_folder().glob("*-*") if "." not in path.name]


def _is_usable(folder: Path) -> bool:
    """Return whether an entry is intact, having first kept it from being removed as unused."""
    mark_used([folder])
    mark_used(list_dependencies(folder))
    return is_entry_intact(folder)


@contextmanager
def explain_os_errors(where: str, cache: Path) -> Iterator[None]:
    """Turn an `OSError` into a `CacheError` that names the cache's folder and a fix."""
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"{where}: the cache {cache} cannot be written or read ({describe_cause(error)}). "
            "Check its free space and permissions, or set the environment variable "
            "LIGHTNING_SAMPLING_CACHE to another folder."
        ) from error


def _build_atomically(where: str, folder: Path, build: Callable[[Path], object]) -> None:
    """Build an entry in a draft folder and rename it, so that it is whole or absent."""
    # Locks may not reach across the nodes of a shared disk. So each node has its own draft, and
    # another node may put the entry in place, or take a damaged one away, at any time.
    draft = folder.with_suffix(f".{platform.node()}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    if folder.exists():
        if is_entry_intact(folder):
            return
        warn(f"{where}: the cache's entry {folder} is damaged, and is built again.")
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(draft))
    draft.mkdir()
    try:
        build(draft)
        (draft / SOURCE_FILE).write_text(redact(where), "utf-8", "replace")
        write_manifest(draft)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def scratch_folder(where: str) -> Path:
    """Return this process's folder in the cache, for files that no later run can use.

    The folder is removed when the process ends. If the process is killed, the next one on its node
    that needs a scratch folder finds the lock free, and removes it.
    """
    parent = entries_folder()
    with explain_os_errors(where, parent):
        make_private_folder(parent)
        folder = _claim_scratch_folder(parent, os.getpid())
        folder.mkdir(exist_ok=True)
    return folder


@functools.cache
def _claim_scratch_folder(parent: Path, pid: int) -> Path:
    """Lock a new folder's name. `pid` is an argument so that a forked process claims its own."""

    def lock(folder: Path) -> BaseFileLock:
        held = FileLock(f"{folder}.lock", thread_local=False)
        held.acquire(timeout=0)
        return held

    def remove(folder: Path, held: BaseFileLock) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        held.release()
        Path(held.lock_file).unlink(missing_ok=True)

    for abandoned in parent.glob(f"run-*@{platform.node()}.d"):
        with suppress(OSError):
            remove(abandoned, lock(abandoned))
    folder = parent / f"run-{uuid.uuid4().hex}@{platform.node()}.d"
    # Unlike `atexit`, this runs in a forked rank, and not in the workers that the rank forks.
    multiprocessing.util.Finalize(None, remove, (folder, lock(folder)), exitpriority=-1)
    return folder


class CachedArray:
    """A memory-mapped array in the cache. It pickles as its path, so workers share its pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = np.load(path, mmap_mode="r")
        flat = map_array(path, saved.dtype, saved.size, saved.offset)
        self.values: Ints = flat.reshape(saved.shape)

    @property
    def name_in_cache(self) -> str:
        """Return the name that a fingerprint uses, which is the same wherever the cache lies."""
        return f"{self.path.parent.name}/{self.path.name}"

    def __call__(self, indices: Ints) -> Ints:
        return self.values[indices]

    def __reduce__(self) -> tuple[Any, ...]:
        return CachedArray, (self.path,)
