"""Find the documents that start in one block of a token file, from a few pages of its index."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import (
    StoredArray,
    TokenLayout,
    disordered_index_error,
)
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.order.integers import Ints, ints

_PAGE_ENTRIES = 64


def read_array(stream: SpanFile, array: StoredArray) -> NDArray[Any]:
    """Fetch an array from its place in a file."""
    return np.frombuffer(stream.read_range(array.offset, array.end), array.dtype)


def document_starts(layout: TokenLayout, begin: int, end: int) -> Ints:
    """Return the tokens in [begin, end) at which a document starts."""
    assert layout.index and layout.index_arrays
    arrays, tokens = layout.index_arrays, layout.tokens
    with layout.index.open_ranges() as stream:
        find = partial(_find_range, layout.index, stream)
        if isinstance(arrays, StoredArray):
            return find(arrays, begin, end, tokens.size)[1]
        width = tokens.dtype.itemsize
        first, offsets = find(arrays.offsets, begin * width, end * width, tokens.end)
        sequences = find(arrays.documents, first, first + len(offsets), arrays.offsets.size)[1]
    if (offsets % width).any():
        raise disordered_index_error(layout.index)
    return ints(offsets[sequences - first] // width)


def _is_sorted_within(values: Ints, low: int, high: int) -> bool:
    return bool((np.diff(values, prepend=low, append=high - 1) >= 0).all())


def _find_range(
    index: DataFile, stream: SpanFile, array: StoredArray, low: int, high: int, top: int
) -> tuple[int, Ints]:
    """Return the index of the first value in [low, high), and all such values.

    The array must be sorted, and have no value above `top`.
    """

    def read(begin: int, end: int) -> Ints:
        return ints(read_array(stream, array.part(begin, min(end, array.size))))

    page_at = cache(lambda at: read(at, at + _PAGE_ENTRIES))

    def count_below(value: int) -> int:
        """Search by interpolation, since each guess is a request."""
        begin, end, least, most, guesses = 0, array.size, 0, top, 0
        while begin < end:
            guesses += 1
            # Halving at every fourth guess bounds the worst case.
            share = 0.5 if guesses % 4 == 0 else (value - least) / max(most - least, 1)
            at = min(begin + int(share * (end - begin)), end - 1) // _PAGE_ENTRIES * _PAGE_ENTRIES
            if not _is_sorted_within(page := page_at(at), least, most + 1):
                raise disordered_index_error(index)
            if page[0] >= value:
                end, most = at, int(page[0])
            elif page[-1] < value:
                begin, least = at + len(page), int(page[-1])
            else:
                return at + int((page >= value).argmax())
        return begin

    # Neighbouring blocks make the same search, so no entry of a damaged index falls between them.
    first, last = count_below(low), count_below(high)
    values = read(first, max(first, last))
    # A range that lies inside one long document holds no entry.
    if last < first or (len(values) and not _is_sorted_within(values, low, high)):
        raise disordered_index_error(index)
    return first, values
