"""Record which entries are in use, so that the others can be removed beside a running job.

An entry's folder has the time at which a job last opened it. A job may go on reading an entry for
weeks, so each process also lists its entries in a file, on which it holds a lock until it ends.
"""

import functools
import multiprocessing.util
import os
import platform
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lightning_sampling.cache.folders import cache_root, make_private_folder

_JOBS_FOLDER = "jobs"
_MOST_CACHES = 4
"""A lock takes a file descriptor, so a process that moves on to other caches frees the oldest."""
_LONGEST_JOB_SECONDS = 60 * 24 * 3600
"""A lock may not show on another node, so a job there counts as running for this long."""


@dataclass(eq=False)
class _Job:
    """The file in which this process lists its entries, and the names in it."""

    file: Path
    lock: BaseFileLock
    """A forked worker keeps this alive too, since collecting it could free the parent's lock."""
    names: set[str] = field(default_factory=set)


def mark_used(entries: Iterable[Path]) -> None:
    """Note that this process uses some entries, which need not exist yet."""
    # A cache may be read-only, and then nothing can be removed from it either.
    with suppress(OSError):
        job = _open_job(cache_root() / _JOBS_FOLDER, os.getpid())
        if new := [entry for entry in entries if entry.name not in job.names]:
            with open(job.file, "a") as file:
                file.writelines(f"{entry.name}\n" for entry in new)
            job.names.update(entry.name for entry in new)
        for entry in new:
            with suppress(OSError):
                os.utime(entry)


def list_entries_in_use() -> set[str]:
    """Return the names of the entries that running jobs use, and forget the jobs that have died."""
    names = set()
    for job in (cache_root() / _JOBS_FOLDER).glob("*.job"):
        with suppress(FileNotFoundError):
            if _is_running(job):
                names.update(job.read_text().split())
            else:
                _remove(job)
    return names


def _is_running(job: Path) -> bool:
    is_elsewhere = not job.name.endswith(f"@{platform.node()}.job")
    if is_elsewhere and time.time() - job.stat().st_mtime < _LONGEST_JOB_SECONDS:
        return True
    try:
        with FileLock(f"{job}.lock").acquire(timeout=0):
            return False
    except Timeout:
        return True


@functools.lru_cache(_MOST_CACHES)
def _open_job(folder: Path, pid: int) -> _Job:
    """Return this process's list in one cache. A forked process gets its own by `pid`."""
    make_private_folder(folder)
    job = folder / f"{uuid.uuid4().hex}@{platform.node()}.job"
    (lock := FileLock(f"{job}.lock", thread_local=False)).acquire(timeout=0)

    def end() -> None:
        lock.release()
        _remove(job)

    multiprocessing.util.Finalize(opened := _Job(job, lock), end, exitpriority=-1)
    return opened


def _remove(job: Path) -> None:
    with suppress(OSError):
        job.unlink(missing_ok=True)
        Path(f"{job}.lock").unlink(missing_ok=True)
