"""The blocks on one node's disk, which all its ranks and workers share.

A block is one Arrow file and its checksum, whole or absent. Its modification time says when it was
last wanted, and the oldest are evicted to make room. A process that has mapped a block can still
read it after that.
"""

import os
import platform
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from lightning_sampling.cache.folders import cache_root, check_may_unpickle, make_private_folder
from lightning_sampling.errors import SamplingError, describe_cause

_VARIABLE = "LIGHTNING_SAMPLING_BLOCKS"
_CHECKSUM_BYTES = 8
_POLL_SECONDS = 0.004
_ABANDONED_SECONDS = 24 * 3600
_FULL_AFTER_EVICTING = 0.9
"""Evicting lists the folder, so it makes room for more than one block."""


def list_block_files() -> list[Path]:
    """Return the blocks of all nodes. Any may be removed at any time, and is then fetched again."""
    return list(_blocks_root().glob("blocks-v*@*/*.arrow"))


def _blocks_root() -> Path:
    return Path(os.environ.get(_VARIABLE) or cache_root()).expanduser().absolute()


class BlockCache:
    """A folder of blocks that holds at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        # Across the nodes of a shared disk, neither locks nor the maps of deleted files hold.
        self.limit, self._folder = limit, _blocks_root() / f"blocks-v2@{platform.node()}"
        self._total = self._folder / "total"

    def remove_abandoned(self) -> None:
        """Remove other hosts' idle folders, since a container has a new name at each start."""
        for total in self._folder.parent.glob("blocks-v*@*/total"):
            with suppress(OSError):
                is_idle = time.time() - total.stat().st_mtime > _ABANDONED_SECONDS
                if is_idle and total != self._total:
                    shutil.rmtree(total.parent)

    def touch(self, key: str) -> bool:
        """Mark a block as just wanted, and return whether it is on disk."""
        with suppress(OSError):
            os.utime(self._path(key), ns=(time.time_ns(),) * 2)
            return True
        return False

    def load(self, key: str) -> pa.Table | None:
        """Return a block, or None if it is absent or damaged and so must be fetched."""
        with suppress(OSError, pa.ArrowInvalid), pa.memory_map(str(self._path(key))) as file:
            self.touch(key)
            content = file.read_buffer(max(file.size() - _CHECKSUM_BYTES, 0))
            if xxhash.xxh3_64_digest(content) == file.read():
                return pa.ipc.open_file(content).read_all()
        return None

    def check_may_unpickle(self) -> None:
        """Raise if another user could have written the blocks."""
        check_may_unpickle(self._total)

    def get(
        self, where: str, key: str, fetch: Callable[[], pa.Table], *, waits: bool = True
    ) -> pa.Table | None:
        """Return a block, which one process fetches for all.

        Without `waits`, return None if another process is fetching it.
        """
        with suppress(Timeout), self._explain_errors(where), self._lock(key, waits):
            if (table := self.load(key)) is None:
                self._store(key, fetched := fetch())
                # From the file, so that all processes share its pages.
                table = self.load(key) or fetched
            return table
        return None

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.arrow"

    @contextmanager
    def _explain_errors(self, where: str) -> Iterator[None]:
        try:
            yield
        except Timeout:
            raise
        except OSError as error:
            raise SamplingError(
                f"{where}: the blocks in {self._folder} cannot be written "
                f"({describe_cause(error)}). Check its free space and permissions, lower "
                f"cache_limit, or set the environment variable {_VARIABLE} to another folder."
            ) from error

    @contextmanager
    def _lock(self, key: str, waits: bool) -> Iterator[None]:
        make_private_folder(self._folder)
        lock = FileLock(self._folder / f"{key}.lock")
        with lock.acquire(timeout=-1 if waits else 0, poll_interval=_POLL_SECONDS):
            yield

    def _store(self, key: str, table: pa.Table) -> None:
        """Write a block under a draft's name, and rename it once it is whole."""
        with pa.ipc.new_file(sink := pa.BufferOutputStream(), table.schema) as writer:
            writer.write_table(table)
        content = sink.getvalue()
        # A name of its own, since evicting a block deletes its lock even if that is held.
        draft = self._folder / f"{uuid.uuid4().hex}.draft"
        with open(draft, "wb") as file:
            with self._lock("total", waits=True):
                self._make_room(content.size + _CHECKSUM_BYTES)
                # At its full size from now on, so that a listing counts it.
                file.truncate(content.size + _CHECKSUM_BYTES)
            file.writelines([content, xxhash.xxh3_64_digest(content)])
            file.flush()
            os.fsync(file.fileno())
        # Under the lock, or a listing could miss it under both names. It may be evicted already.
        with self._lock("total", waits=True), suppress(FileNotFoundError):
            draft.rename(self._path(key))

    def _make_room(self, size: int) -> None:
        """Evict blocks until `size` more bytes fit, and count those bytes.

        The recorded total is never too low, and each eviction corrects it.
        """
        total = self.limit
        with suppress(FileNotFoundError, ValueError):
            total = int(self._total.read_text())
        if total + size > self.limit:
            held = []
            for entry in os.scandir(self._folder):
                with suppress(FileNotFoundError):
                    if entry.name.endswith((".arrow", ".draft")):
                        held.append(((stat := entry.stat()).st_mtime_ns, stat.st_size, entry.path))
            total = sum(taken for _, taken, _ in held)
            most = self.limit if total + size <= self.limit else _FULL_AFTER_EVICTING * self.limit
            for _, taken, path in sorted(held):
                if total + size <= most:
                    break
                Path(path).unlink(missing_ok=True)
                Path(path).with_suffix(".lock").unlink(missing_ok=True)
                total -= taken
        self._total.write_text(str(total + size))
