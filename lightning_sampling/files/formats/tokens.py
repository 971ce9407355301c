"""Read token files through memory maps. A row is a document, or a cut of one fixed length."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.entries import CachedArray, cached
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.mapped import FileWatcher, map_array
from lightning_sampling.cache.rows import Rows
from lightning_sampling.config.load import TokenOptions
from lightning_sampling.config.options import Options
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import (
    FindCompanion,
    HeaderReader,
    TokenLayout,
    ensure_local,
    find_layout,
    read_document_edges,
)
from lightning_sampling.files.identity import files_identity
from lightning_sampling.files.threads import map_in_threads
from lightning_sampling.order.integers import Ints, ints

_MOST_MAPS = 256
"""A corpus may have more files than a process may map."""
_CHUNK_TOKENS = 1 << 24
_PROBED_FILES, _PROBES, _PROBED_TOKENS = 64, 8, 512
_LARGEST_VOCABULARY = 1 << 24
"""Real vocabularies have under a million ids. Two uint16 read as one uint32 mostly exceed this."""

MaskedTokens = tuple[NDArray[Any], NDArray[np.bool_] | None]
"""Tokens, and their loss mask if they have one."""


class TokenFiles(Rows):
    """Rows of the form `{"input_ids": array}`. No row crosses from one file into the next.

    If any file has a mask, every row has a `loss_mask`.
    """

    remainder = 0
    """The number of tokens at the ends of files that fill no row."""

    def __init__(self, files: list[DataFile], layouts: list[TokenLayout], rows: list[int]) -> None:
        self._data_files, self._layouts = files, layouts
        self._paths = list(map(ensure_local, files))
        self._masks = [layout.mask and ensure_local(layout.mask) for layout in layouts]
        self.has_masks = any(self._masks)
        self._maps: dict[int, MaskedTokens] = {}
        self._starts = list(accumulate(rows, initial=0))
        blocks = [
            (count, [str(path) for path in paths if path])
            for count, *paths in zip(rows, self._paths, self._masks, strict=True)
        ]
        self._files = FileWatcher(files[0].where, blocks, is_mapped_for_good=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def stored_identity(self) -> str:
        return self.identity

    @property
    def rows_per_file(self) -> list[int]:
        return list(np.diff(self._starts).tolist())

    def check_files(self, indices: Ints | None) -> None:
        self._files.check(indices)

    def check_ids(self, vocabulary: int | None) -> None:
        """Check a sample of the ids against the vocabulary. A wrong dtype shows in nearly any."""
        for number in choose_probed_files(self._layouts):
            tokens = self._layouts[number].tokens.memory_map(self._paths[number])
            begins = np.linspace(0, max(len(tokens) - _PROBED_TOKENS, 0), _PROBES, dtype=np.int64)
            ids = np.concatenate([tokens[at : at + _PROBED_TOKENS] for at in begins.tolist()])
            check_ids(self._data_files[number], ids, vocabulary)

    def read(self, indices: Ints) -> list[Any]:
        return [token_row(ids, mask, self.has_masks) for ids, mask in self.in_place(indices)]

    @abstractmethod
    def in_place(self, indices: Ints) -> Iterator[MaskedTokens]:
        """Yield each row's tokens and mask as views of their files."""

    def measure(self) -> tuple[Ints, Ints, Ints]:
        """Return the numbers of tokens, trained tokens and labels in each row."""
        parts = []
        for file, (first, end) in enumerate(zip(self._starts, self._starts[1:], strict=False)):
            if first == end:
                continue
            edges, mask = self._edges_of(file), self._map_file(file)[1]
            lengths = np.diff(edges)
            trained = lengths if mask is None else np.diff(_count_trained_before(mask, edges))
            # Nothing predicts a document's first token, so that one is never a label.
            is_first_trained = True if mask is None else mask.take(edges[:-1], mode="clip")
            parts.append((lengths, trained, trained - (is_first_trained & (lengths > 0))))
        lengths, trained, labelled = map(np.concatenate, zip(*parts, strict=True))
        return lengths, trained, labelled

    @abstractmethod
    def _edges_of(self, file: int) -> Ints:
        """Return the token at which each row of a file starts, and then the end."""

    def _map_file(self, file: int) -> MaskedTokens:
        if file not in self._maps:
            if len(self._maps) >= _MOST_MAPS:
                del self._maps[next(iter(self._maps))]
            tokens, mask = (
                self._layouts[file].tokens.memory_map(self._paths[file]),
                self._masks[file],
            )
            self._maps[file] = tokens, map_array(mask, bool) if mask else None
        return self._maps[file]


class TokenRows(TokenFiles):
    """Token files cut into rows of one length, regardless of their documents."""

    def __init__(
        self, files: list[DataFile], layouts: list[TokenLayout], default_length: int | None
    ) -> None:
        self._identity = fingerprint(_identify_with_companions(files, layouts), default_length)
        self.length = row_length(files, layouts, default_length)
        sizes = [layout.tokens.size for layout in layouts]
        self.remainder = sum(size % self.length for size in sizes)
        super().__init__(files, layouts, [size // self.length for size in sizes])

    @property
    def identity(self) -> str:
        return self._identity

    def in_place(self, indices: Ints) -> Iterator[MaskedTokens]:
        size, starts = self.length, self._starts
        for index in indices.tolist():
            file = bisect_right(starts, index) - 1
            begin = (index - starts[file]) * size
            tokens, mask = self._map_file(file)
            yield tokens[begin : begin + size], None if mask is None else mask[begin : begin + size]

    def _edges_of(self, file: int) -> Ints:
        return np.arange(self._starts[file + 1] - self._starts[file] + 1) * self.length


class TokenDocuments(TokenFiles):
    """Token files whose rows are documents."""

    def __init__(self, files: list[DataFile], layouts: list[TokenLayout]) -> None:
        eos_id = files[0].options(TokenOptions).eos_id
        self._identity = _identify_with_companions(files, layouts)

        def build(folder: Path) -> None:
            edges = [_find_edges(*pair, eos_id) for pair in zip(files, layouts, strict=True)]
            np.save(folder / "rows.npy", [len(own) - 1 for own in edges])
            np.save(folder / "edges.npy", np.concatenate(edges))

        folder = cached(files[0].where, "documents", self._identity, build)
        self._edges = CachedArray(folder / "edges.npy")
        """The edges of each file in turn. A file has one more edge than it has documents."""
        super().__init__(files, layouts, np.load(folder / "rows.npy").tolist())
        self._ends = ints(self._starts[1:])

    @property
    def identity(self) -> str:
        return self._identity

    def in_place(self, indices: Ints) -> Iterator[MaskedTokens]:
        files = self._ends.searchsorted(indices, "right")
        begins, ends = (self._edges.values[indices + files + side] for side in (0, 1))
        for file, begin, end in zip(files.tolist(), begins.tolist(), ends.tolist(), strict=True):
            tokens, mask = self._map_file(file)
            yield tokens[begin:end], None if mask is None else mask[begin:end]

    def _edges_of(self, file: int) -> Ints:
        return self._edges.values[self._starts[file] + file : self._starts[file + 1] + file + 1]


def token_row(ids: NDArray[Any], mask: NDArray[np.bool_] | None, has_masks: bool) -> dict[str, Any]:
    row = {"input_ids": ids.astype(np.int64)}
    if not has_masks:
        return row
    return row | {"loss_mask": np.ones(len(ids), bool) if mask is None else mask.copy()}


def _identify_with_companions(files: list[DataFile], layouts: list[TokenLayout]) -> str:
    others = [file for layout in layouts for file in (layout.index, layout.mask) if file]
    return fingerprint(
        files_identity(files),
        [(bool(layout.index), bool(layout.mask)) for layout in layouts],
        [files_identity([file]) for file in others],
    )


def open_tokens(
    files: list[DataFile], layouts: list[TokenLayout], default_length: int | None
) -> TokenFiles:
    """Return the rows of token files, which are documents under `load.documents`."""
    if files[0].options(TokenOptions).documents:
        return TokenDocuments(files, layouts)
    return TokenRows(files, layouts, default_length)


def find_layouts(
    files: list[DataFile], find_companion: FindCompanion, content: HeaderReader
) -> list[TokenLayout]:
    """Return the layout of each file, having checked that the `load` options fit them."""
    load, given = files[0].load, files[0].options(TokenOptions)
    options = Options(load, f"{files[0].where}.load", load)
    if given.documents:
        options.refuse(["row_length"], "conflicts with documents, which are the rows. Keep one.")
    else:
        options.refuse(["eos_id"], "is for finding documents. Set load.documents: true too.")
    layouts = map_in_threads(lambda file: find_layout(file, find_companion, content), files)
    for file, layout in zip(files, layouts, strict=True):
        if given.documents and given.eos_id is None and layout.index is None and layout.tokens.size:
            raise file.error(
                "has no index beside it that says where documents end. Set load.eos_id to the "
                "token that separates them."
            )
        if (given.eos_id or 0) > np.iinfo(dtype := layout.tokens.dtype).max:
            raise file.error(f"holds {dtype}, and so no token {given.eos_id}. Check load.eos_id.")
    return layouts


def row_length(files: list[DataFile], layouts: list[TokenLayout], default: int | None) -> int:
    """Return `load.row_length`, or else the arrays' one width, or else the default."""
    given, lengths = files[0].options(TokenOptions).row_length, set()
    for file, layout in zip(files, layouts, strict=True):
        if not (length := given or layout.width or default):
            raise file.error("has no rows of its own. Set load.row_length to the tokens in one.")
        lengths.add(length)
        if len(lengths) > 1:
            raise file.error(f"has rows of {length}, unlike earlier files. Set load.row_length.")
    return lengths.pop()


def choose_probed_files(layouts: list[TokenLayout]) -> list[int]:
    """Return the indices of evenly spread files whose ids are checked."""
    spread = set(np.linspace(0, len(layouts) - 1, _PROBED_FILES, dtype=int).tolist())
    return [number for number in sorted(spread) if layouts[number].tokens.size]


def check_ids(file: DataFile, ids: NDArray[Any], vocabulary: int | None) -> None:
    """Raise if any id lies outside the vocabulary, or without one is implausibly large."""
    most = vocabulary or _LARGEST_VOCABULARY
    if len(odd := ids[(ids < 0) | (ids >= most)]):
        known = f"lm.tokenizer has {most:,}" if vocabulary else "no vocabulary has that"
        raise file.error(
            f"holds the id {int(odd[0]):,} when it is read as {ids.dtype.name}, but {known}. "
            "Check load.dtype, and which tokenizer wrote it."
        )


def _find_edges(file: DataFile, layout: TokenLayout, eos_id: int | None) -> Ints:
    """Return the token at which each document of a file starts, and then the end."""
    if not layout.tokens.size:
        return ints([0])
    if eos_id is None:
        return read_document_edges(layout)
    tokens = layout.tokens.memory_map(ensure_local(file))
    shift = 0 if layout.separator_comes_first else 1
    found = [
        begin + shift + np.flatnonzero(tokens[begin : begin + _CHUNK_TOKENS] == eos_id)
        for begin in range(0, len(tokens), _CHUNK_TOKENS)
    ]
    if not any(map(len, found)):
        raise file.error(f"has no token {eos_id}. Check load.eos_id and load.dtype.")
    return ints(np.unique(np.concatenate([[0], *found, [len(tokens)]])))


def _count_trained_before(mask: NDArray[np.bool_], edges: Ints) -> Ints:
    """Return how many tokens before each edge the mask trains on, in bounded memory."""
    counts, total = np.zeros(len(edges), np.int64), 0
    for begin in range(0, len(mask), _CHUNK_TOKENS):
        sums = np.cumsum(mask[begin : begin + _CHUNK_TOKENS], dtype=np.int32)
        inside = slice(*edges.searchsorted([begin, begin + len(sums)], "right"))
        counts[inside] = total + ints(sums[edges[inside] - begin - 1])
        total += int(sums[-1])
    return counts
