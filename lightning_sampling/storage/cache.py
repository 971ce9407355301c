"""Results kept on disk: built by one process at a time, and either whole or absent."""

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
from filelock import FileLock
from tqdm.auto import tqdm

from lightning_sampling.errors import SamplingError, cause, printable, warn
from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.fingerprint import ONE_RUN, fingerprint
from lightning_sampling.storage.manifest import is_whole, write_manifest
from lightning_sampling.storage.mapped import mapped

T = TypeVar("T")

_LAYOUT = "v1"
_REVISION = 3
"""Change this when the same key would give other contents."""


class CacheError(SamplingError):
    """The cache's folder is at fault, and not the work."""


def cache_root() -> Path:
    if chosen := os.environ.get("LIGHTNING_SAMPLING_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "lightning_sampling"


def cached(where: str, kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for a key. `build` fills it, unless some process has done so before."""
    return filled(where, entry(where, kind, key), build)


def entry(where: str, kind: str, key: str) -> Path:
    """Where the folder for a key is, or will be."""
    parent = cache_root() / _LAYOUT
    if key.startswith(ONE_RUN):
        with using(where, parent):
            parent.mkdir(parents=True, exist_ok=True)
            parent = _folder_of_process(parent, os.getpid())
    return parent / f"{kind}-{fingerprint(_REVISION, key)}"


def is_filled(where: str, folder: Path) -> bool:
    with using(where, folder.parent):
        return is_whole(folder)


def filled(where: str, folder: Path, build: Callable[[Path], object]) -> Path:
    """`cached` for an `entry`, which another process may have named."""
    with using(where, folder.parent):
        if not is_whole(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{folder}.lock"):
                _fill(where, folder, build)
    return folder


@contextmanager
def using(where: str, cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheError(
            f"{where}: the cache {cache} cannot be written or read ({cause(error)}). Check its "
            "free space and permissions, or set the environment variable LIGHTNING_SAMPLING_CACHE "
            "to another folder."
        ) from error


def _fill(where: str, folder: Path, build: Callable[[Path], object]) -> None:
    # Locks may not reach across the nodes of a shared disk, so drafts are kept apart by node, and
    # another node may put the entry in place or take a damaged one away at any time.
    draft = folder.with_suffix(f".{platform.node()}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    if folder.exists():
        if is_whole(folder):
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


@functools.cache
def _folder_of_process(parent: Path, pid: int) -> Path:
    """For entries that no later run can use. It goes when the process ends, or if that is killed,
    when the next one on its node finds the lock free."""

    def remove(folder: Path, lock: Any) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)

    def locked(folder: Path) -> Any:
        lock = FileLock(f"{folder}.lock", thread_local=False)
        lock.acquire(timeout=0)
        return lock

    for left in parent.glob(f"run-*@{platform.node()}.d"):
        with suppress(OSError):
            remove(left, locked(left))
    folder = parent / f"run-{uuid.uuid4().hex}@{platform.node()}.d"
    # Unlike `atexit`, this runs in a forked rank, and not in the workers that it forks.
    multiprocessing.util.Finalize(None, remove, (folder, locked(folder)), exitpriority=-1)
    return folder


def remembered(where: str, kind: str, key: str, compute: Callable[[], T]) -> T:
    """`cached` for a small Python value."""
    folder = cached(
        where, kind, key, lambda draft: (draft / "value").write_bytes(pickle.dumps(compute()))
    )
    return pickle.loads((folder / "value").read_bytes())  # type: ignore[no-any-return]


def is_first_rank() -> bool:
    """By the environment, since data may be prepared before the ranks have met."""
    ranks = filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID")))
    return next(ranks, "0") == "0"


def progress(label: str, total: int | None = None) -> "tqdm[Any]":
    """A bar on the first rank, which appears only once the work has proved long."""
    quiet = not is_first_rank()
    return tqdm(desc=printable(label), total=total, unit=" rows", delay=1, disable=quiet)


class SavedInts:
    """An array in the cache. It is pickled as its path, so that workers share its pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        saved = np.load(path, mmap_mode="r")
        flat = mapped(path, saved.dtype, saved.size, saved.offset)
        self.values: Ints = flat.reshape(saved.shape)

    @property
    def name_in_cache(self) -> str:
        """Its fingerprint is of this, which holds wherever the cache is mounted."""
        return f"{self.path.parent.name}/{self.path.name}"

    def __call__(self, indices: Ints) -> Ints:
        return self.values[indices]

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedInts, (self.path,)
