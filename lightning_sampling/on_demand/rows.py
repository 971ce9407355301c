"""Rows in blocks, each fetched to the node's disk when it is wanted, or a little before."""

import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_sampling.cache.blocks import BlockCache
from lightning_sampling.cache.rows import Rows
from lightning_sampling.errors import SamplingError, join_names, short_repr, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.threads import DaemonExecutor, map_in_threads
from lightning_sampling.order.blocks import Runs
from lightning_sampling.order.integers import Ints, Keys, hashed, make_key


class _Process:
    """The open blocks and the downloads of one process. A worker starts without any."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.tables: dict[int, pa.Table] = {}
        """The open blocks by number, with the least recently read first."""
        self.wanted: dict[int, Sequence[int]] = {}
        """The blocks that each view of the rows will need next."""
        self.under_way: set[int] = set()
        self.waiters = DaemonExecutor()


class BlockRows(Rows):
    """The rows of some files, which are fetched a block at a time."""

    kind: str
    """The name by which users know these blocks, such as "row groups"."""
    cache: BlockCache
    """The node's block cache. It is set once all sources are open, since they share its limit."""
    most_open = 2
    """How many blocks a process keeps mapped. A batch may reach from one window into the next."""
    has_promotions = False
    """Whether `read_uniform` may give other values than `read`."""
    remainder = 0
    """The number of tokens at the ends of files that fill no row."""

    def __init__(
        self,
        files: list[DataFile],
        identities: list[str],
        marks: list[str],
        counts: Sequence[int],
        sizes: Ints,
        weights: Ints,
    ) -> None:
        """Describe the files and their blocks.

        Args:
            identities: A key for each file, which changes when the file does.
            marks: A digest of each file's content, which stays the same when the file is moved.
            counts: The number of blocks in each file.
            sizes: The number of rows in each block.
            weights: Roughly the bytes that each block takes on disk.
        """
        self.where, self._files = files[0].where, files
        self._identities, self._marks = identities, marks
        self._first_blocks = np.cumsum([0, *counts])
        self.blocks, self.weights = Runs(np.cumsum(sizes) - sizes, sizes), weights
        self._own: _Process | None = None

    @abstractmethod
    def _fetch(self, file: DataFile, number: int, block: int) -> pa.Table:
        """Download a block of the file with that number. Blocks count from the file's start."""

    @property
    @abstractmethod
    def columns(self) -> list[str]: ...

    @property
    def has_media(self) -> bool:
        """Whether some column holds pictures, sounds or films. No block is fetched to tell."""
        return False

    def fetch_column(self, where: str, column: Any) -> Rows:
        """Return one column of all rows, which is downloaded once into the cache."""
        raise SamplingError(
            f"{where}: {short_repr(column)} is no column that can be read on demand. The files "
            f"have {join_names(self.columns)}."
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_own": None}

    def __len__(self) -> int:
        return self.blocks.total

    @property
    def identity(self) -> str:
        return f"{make_key(*self._identities):x}"

    @property
    def stored_identity(self) -> str:
        return self.identity

    @property
    def rows_per_file(self) -> list[int]:
        return list(np.diff(self.blocks.edges[self._first_blocks]).tolist())

    def digest_places(self, indices: Ints) -> Keys:
        """Return a digest of each row's file and of its number there. No block is fetched."""
        edges = self.blocks.edges[self._first_blocks]
        keys = np.array(list(map(make_key, self._marks, np.diff(edges).tolist())), np.uint64)
        files = edges.searchsorted(indices, "right") - 1
        return hashed(keys[files], indices - edges[files])

    def file_digests(self, indices: Ints) -> list[str]:
        """Return a digest of each row's file."""
        return [self._marks[self._place(block)[0]] for block in self.blocks.run_of(indices)]

    def check_files(self, indices: Ints | None) -> None:
        """Fetch the rows' blocks. A failure here is never taken for the fault of a row."""
        if indices is not None:
            self._tables(self.blocks.run_of(indices))

    def prefetch(self, view: int, blocks: Sequence[int]) -> None:
        """Keep the blocks that a view needs next on disk, and begin to fetch any that are not."""
        own = self._process
        if blocks == own.wanted.get(view):
            return
        own.wanted[view] = blocks
        missing = [block for block in blocks if not self.cache.touch(self._key(block))]
        for block in (block for block in missing if block not in own.under_way):
            own.under_way.add(block)
            own.waiters.submit(partial(self._get_ahead, own), block)

    def _places(self, indices: Ints) -> Iterator[tuple[pa.Table, int]]:
        """Return each row's block, and the row's number within the block."""
        blocks = self.blocks.run_of(indices)
        tables, numbers = self._tables(blocks), indices - self.blocks.begins[blocks]
        return zip(map(tables.__getitem__, blocks.tolist()), numbers.tolist(), strict=True)

    def _tables(self, blocks: Ints) -> dict[int, pa.Table]:
        """Return these blocks by number, and close those that were read longest ago."""
        held = self._process.tables
        needed = {block: held.pop(block, None) for block in set(blocks.tolist())}
        for block in (block for block in needed if needed[block] is None):
            needed[block] = self.cache.load(self._key(block))
        missing = [block for block in needed if needed[block] is None]
        needed.update(zip(missing, map_in_threads(self._get, missing), strict=True))
        while held and len(held) + len(needed) > self.most_open:
            del held[next(iter(held))]
        held.update(needed)
        return needed

    def _get_ahead(self, own: _Process, block: int) -> None:
        """Fetch a block ahead. A failure is dropped, since whoever needs the block tries again."""
        try:
            if any(block in blocks for blocks in list(own.wanted.values())):
                self._get(block, is_needed=False)
        finally:
            own.under_way.discard(block)

    def _get(self, block: int, is_needed: bool = True) -> pa.Table | None:
        fetch = partial(self._download, block, is_needed)
        return self.cache.get(self.where, self._key(block), fetch, waits=is_needed)

    def _download(self, block: int, is_needed: bool) -> pa.Table:
        number, inside = self._place(block)
        # Whoever needs the block would wait for all these retries, and then for its own.
        file = self._files[number] if is_needed else self._files[number].without_retries()
        table = self._fetch(file, number, inside)
        size, window = table.get_total_buffer_size(), self.most_open - 2
        if size > 2 * self.weights[block] and size * window > self.cache.limit:
            warn(
                f"{self.where}: its {self.kind} take far more room than their footers say, so "
                "cache_limit may not hold one window, and they may be fetched many times. Raise it."
            )
        return table

    def _place(self, block: int) -> tuple[int, int]:
        """Return the number of a block's file, and the block's number within that file."""
        number = int(self._first_blocks.searchsorted(block, "right")) - 1
        return number, int(block - self._first_blocks[number])

    def _key(self, block: int) -> str:
        number, inside = self._place(block)
        return f"{self._identities[number]}-{inside}"

    @property
    def _process(self) -> _Process:
        if self._own is None or self._own.pid != os.getpid():
            self._own = _Process()
        return self._own
