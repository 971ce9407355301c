"""Results kept on disk: built by one process at a time, and either whole or absent."""

import os
import pickle
import platform
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import datasets
import numpy as np
from filelock import FileLock
from tqdm.auto import tqdm

from lightning_sampling.errors import SamplingError, printable
from lightning_sampling.plan.integers import Ints

T = TypeVar("T")

_LAYOUT = "v1"
"""Change this when the same key would give other contents."""


def cache_root() -> Path:
    if chosen := os.environ.get("LIGHTNING_SAMPLING_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(datasets.config.HF_DATASETS_CACHE).absolute() / "lightning_sampling"


def cached(where: str, kind: str, key: str, build: Callable[[Path], object]) -> Path:
    """The folder for a key. `build` fills it, unless some process has done so before."""
    folder = cache_root() / _LAYOUT / f"{kind}-{key}"
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SamplingError(
            f"{where}: the cache {folder.parent} cannot be written ({error.strerror}). Set the environment "
            "variable LIGHTNING_SAMPLING_CACHE to a folder that can."
        ) from error
    with FileLock(f"{folder}.lock"):
        if folder.is_dir():
            return folder
        # Locks may not reach across the nodes of a shared disk, so drafts are kept apart by node.
        draft = folder.with_suffix(f".{platform.node()}.draft")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            build(draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():
                    raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def remembered(where: str, kind: str, key: str, compute: Callable[[], T]) -> T:
    """`cached` for a small Python value."""
    folder = cached(
        where, kind, key, lambda draft: (draft / "value").write_bytes(pickle.dumps(compute()))
    )
    return pickle.loads((folder / "value").read_bytes())  # type: ignore[no-any-return]


def progress(label: str, total: int | None = None) -> "tqdm[Any]":
    """A bar on the first rank, which appears only once the work has proved long."""
    ranks = filter(None, map(os.environ.get, ("RANK", "LOCAL_RANK", "SLURM_PROCID")))
    quiet = next(ranks, "0") != "0"
    return tqdm(desc=printable(label), total=total, unit=" rows", delay=1, disable=quiet)


class SavedInts:
    """An array in the cache. It is pickled as its path, so that workers share its pages."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values: Ints = np.asarray(np.load(path, mmap_mode="r"))

    def __call__(self, indices: Ints) -> Ints:
        return self.values[indices]

    def __reduce__(self) -> tuple[Any, ...]:
        return SavedInts, (self.path,)
