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
import pickle
import platform
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import datasets
import numpy as np
from filelock import BaseFileLock, FileLock
from tqdm.auto import tqdm

from lightning_sampling.cache.fingerprint import ONE_RUN, fingerprint
from lightning_sampling.cache.manifest import is_entry_intact, write_manifest
from lightning_sampling.cache.mapped import map_array
from lightning_sampling.errors import SamplingError, describe_cause, escape_controls, warn
from lightning_sampling.order.integers import Ints

T = TypeVar("T")

_ENTRIES_FOLDER = "v1"
_REVISION = 4
"""Raise this number when the same key would give other contents."""


class CacheError(SamplingError):
    """The cache cannot be read or written. The work that was to be cached is not at fault."""


def cache_root() -> Path:
    """Return the cache's folder, which need not exist yet."""
    if chosen := os.environ.get("LIGHTNING_SAMPLING_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "lightning_sampling"


def cached(where: str, kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """Return the entry for a key, after calling `build` to write it if the cache lacks it."""
    return build_entry(where, entry_path(where, kind, key), build)


def cached_value(where: str, kind: str, key: str, compute: Callable[[], T]) -> T:
    """Return the small Python value that is cached for a key, computing it if there is none."""

    def build(draft: Path) -> None:
        (draft / "value").write_bytes(pickle.dumps(compute()))

    value: T = pickle.loads((cached(where, kind, key, build) / "value").read_bytes())
    return value


def entry_path(where: str, kind: str, key: str) -> Path:
    """Return the path of the entry for a key, whether or not it has been built."""
    parent = scratch_folder(where) if key.startswith(ONE_RUN) else cache_root() / _ENTRIES_FOLDER
    return parent / f"{kind}-{fingerprint(_REVISION, key)}"


def is_built(where: str, folder: Path) -> bool:
    """Return whether an entry exists and is undamaged."""
    with explain_os_errors(where, folder.parent):
        return is_entry_intact(folder)


def build_entry(where: str, folder: Path, build: Callable[[Path], object]) -> Path:
    """Build the entry at `folder` if it is absent or damaged, and return `folder`."""
    with explain_os_errors(where, folder.parent):
        if not is_entry_intact(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                _build_atomically(where, folder, build)
    return folder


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
    parent = cache_root() / _ENTRIES_FOLDER
    with explain_os_errors(where, parent):
        parent.mkdir(parents=True, exist_ok=True)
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


def is_first_rank() -> bool:
    """Return whether the environment makes this rank 0. No process group need exist yet."""
    ranks = filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID")))
    return next(ranks, "0") == "0"


def progress_bar(label: str, total: int | None = None) -> "tqdm[Any]":
    """Return a progress bar of rows, which shows only on the first rank and after a second."""
    quiet = not is_first_rank()
    return tqdm(desc=escape_controls(label), total=total, unit=" rows", delay=1, disable=quiet)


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
