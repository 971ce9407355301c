"""The documents that begin in one stretch of a token file, from a few pages of its index."""

from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.token_layouts import Array, TokenLayout, disordered
from lightning_sampling.files.spans import SpanFile
from lightning_sampling.plan.integers import Ints, ints

_PAGE = 64


def read_array(stream: SpanFile, array: Array) -> NDArray[Any]:
    return np.frombuffer(stream.between(array.offset, array.end), array.dtype)


def document_starts(layout: TokenLayout, begin: int, end: int) -> Ints:
    assert layout.index and layout.arrays
    arrays, tokens = layout.arrays, layout.tokens
    with layout.index.open_ranges() as stream:
        between = partial(_between, layout.index, stream)
        if isinstance(arrays, Array):
            return between(arrays, begin, end, tokens.size)[1]
        width = tokens.dtype.itemsize
        first, offsets = between(arrays.offsets, begin * width, end * width, tokens.end)
        sequences = between(arrays.documents, first, first + len(offsets), arrays.offsets.size)[1]
    if (offsets % width).any():
        raise disordered(layout.index)
    return ints(offsets[sequences - first] // width)


def _ascend(values: Ints, low: int, high: int) -> bool:
    return bool((np.diff(values, prepend=low, append=high - 1) >= 0).all())


def _between(
    index: DataFile, stream: SpanFile, array: Array, low: int, high: int, top: int
) -> tuple[int, Ints]:
    """Of an array that ascends to `top` at most: the values in [low, high), and where they lie."""

    def read(begin: int, end: int) -> Ints:
        return ints(read_array(stream, array.part(begin, min(end, array.size))))

    page_at = cache(lambda at: read(at, at + _PAGE))

    def count_below(value: int) -> int:
        """Each guess is a request, so it interpolates. Halving at times bounds the worst case."""
        begin, end, least, most, guesses = 0, array.size, 0, top, 0
        while begin < end:
            guesses += 1
            share = 0.5 if guesses % 4 == 0 else (value - least) / max(most - least, 1)
            at = min(begin + int(share * (end - begin)), end - 1) // _PAGE * _PAGE
            if not _ascend(page := page_at(at), least, most + 1):
                raise disordered(index)
            if page[0] >= value:
                end, most = at, int(page[0])
            elif page[-1] < value:
                begin, least = at + len(page), int(page[-1])
            else:
                return at + int((page >= value).argmax())
        return begin

    # Neighbouring blocks make the same search, so no entry of a damaged index falls between them.
    first, last = count_below(low), count_below(high)
    if last < first or not _ascend(values := read(first, last), low, high):
        raise disordered(index)
    return first, values
