"""The documents that begin in one stretch of a token file, from a few pages of its index."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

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
        if isinstance(arrays, Array):
            starts = _between(stream, arrays, begin, end, tokens.size)[1]
        else:
            width = tokens.dtype.itemsize
            first, offsets = _between(
                stream, arrays.offsets, begin * width, end * width, tokens.end
            )
            last, count = first + len(offsets), arrays.offsets.size
            sequences = _between(stream, arrays.documents, first, last, count)[1] - first
            if not _ascend(offsets, begin * width, end * width) or (offsets % width).any():
                raise disordered(layout.index)
            if not _ascend(sequences, 0, len(offsets)):
                raise disordered(layout.index)
            starts = offsets[sequences] // width
    if not _ascend(starts, begin, end):
        raise disordered(layout.index)
    return starts


def _ascend(values: Ints, low: int, high: int) -> bool:
    return bool((np.diff(values, prepend=low, append=high - 1) >= 0).all())


def _between(stream: SpanFile, array: Array, low: int, high: int, top: int) -> tuple[int, Ints]:
    """Of an array that ascends to about `top`: the values in [low, high), and the first's place."""
    first = _count_below(stream, array, low, (0, 0), top)
    last = _count_below(stream, array, high, (first, low), top)
    return first, ints(read_array(stream, array.part(first, last)))


def _count_below(
    stream: SpanFile, array: Array, value: int, start: tuple[int, int], top: int
) -> int:
    """Each guess is a request, so it interpolates. Halving now and then bounds the worst case."""
    (begin, bottom), end, guesses = start, array.size, 0
    while begin < end:
        guesses += 1
        share = 0.5 if guesses % 4 == 0 else (value - bottom) / max(top - bottom, 1)
        at = max(min(begin + int(share * (end - begin)) - _PAGE // 2, end - _PAGE), begin)
        page = read_array(stream, array.part(at, min(at + _PAGE, end)))
        if page[0] >= value:
            end, top = at, int(page[0])
        elif page[-1] < value:
            begin, bottom = at + len(page), int(page[-1])
        else:
            return at + int((page >= value).argmax())
    return begin
