"""Find where a token file's tokens and documents lie, from its header or its companion files.

The layouts of NumPy, llm.c, Megatron and datatrove are known. Any other file is a bare array.
"""

import io
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.cache.entries import cached
from lightning_sampling.cache.mapped import map_array
from lightning_sampling.config.load import TokenOptions
from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.identity import files_identity
from lightning_sampling.order.integers import Ints, ints

FindCompanion = Callable[[DataFile, str], DataFile | None]
"""Returns the file with another extension in place of a file's own, if there is one."""

COMPANION_SUFFIXES = {".bin": (".idx",), ".ds": (".ds.index", ".ds.loss", ".ds.metadata")}

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {20240520: "<u2", 20240801: "<u4"}
HEADER_BYTES = 1024
"""The size of llm.c's header. NumPy's header for an array of integers is shorter."""


class StoredArray(NamedTuple):
    """The type, length and first byte of an array inside a file."""

    dtype: np.dtype[Any]
    size: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.size * self.dtype.itemsize

    def part(self, begin: int, end: int) -> "StoredArray":
        return StoredArray(self.dtype, end - begin, self.offset + begin * self.dtype.itemsize)

    def memory_map(self, path: Path) -> NDArray[Any]:
        return map_array(path, self.dtype, self.size, self.offset)


class MegatronIndex(NamedTuple):
    """The three arrays of Megatron's `.idx` file. A document is one or more sequences."""

    lengths: StoredArray
    offsets: StoredArray
    """The byte at which each sequence starts."""
    documents: StoredArray
    """The sequence at which each document starts, and then the number of sequences."""


@dataclass(frozen=True)
class TokenLayout:
    """The place of the tokens in one file, and of any index and loss mask."""

    tokens: StoredArray
    width: int | None = None
    """The length of a row, if the file holds a two-dimensional array."""
    index: DataFile | None = None
    index_arrays: MegatronIndex | StoredArray | None = None
    """The arrays in `index`. datatrove has just one, with the end of each document."""
    separator_comes_first: bool = False
    """Whether `load.eos_id` starts each document, and does not end it."""
    mask: DataFile | None = None


class HeaderReader:
    """Reads headers and indexes from local files, copying any other file to the cache first."""

    def size(self, file: DataFile) -> int:
        return ensure_local(file).stat().st_size

    def read(self, file: DataFile, begin: int, end: int) -> bytes:
        """Return a range of bytes, or fewer if the file ends before it does."""
        return (
            map_array(ensure_local(file), np.uint8)[begin:end].tobytes() if self.size(file) else b""
        )

    def read_last(self, file: DataFile, array: StoredArray) -> int:
        """Return the last value of an array in the file."""
        data = self.read(file, array.end - array.dtype.itemsize, array.end)
        return int(np.frombuffer(data, array.dtype)[0])


def ensure_local(file: DataFile) -> Path:
    """Return a path that can be mapped, copying a remote or compressed file to the cache."""
    if file.url is None and not file.is_compressed:
        return Path(file.path)

    def blocks() -> Iterator[bytes]:
        # Writing happens outside this generator, so a full disk is not blamed on the file.
        with file.open() as stream:
            yield from iter(lambda: stream.read(file.block_bytes), b"")

    def copy(folder: Path) -> None:
        with open(folder / "tokens", "wb") as target:
            target.writelines(blocks())

    return cached(file.where, "tokens", files_identity([file]), copy) / "tokens"


def find_layout(
    file: DataFile, find_companion: FindCompanion, content: HeaderReader
) -> TokenLayout:
    """Return a token file's layout, having checked it against the file's size."""
    given = file.options(TokenOptions).dtype
    if not content.size(file):
        if file.suffix == ".ds":
            return _empty_datatrove_layout(file, find_companion, content)
        raise file.error("is empty. Write it again, or leave it out.")
    start = content.read(file, 0, HEADER_BYTES)
    if start.startswith(b"\x93NUMPY"):
        layout = _numpy_layout(file, start, content)
    elif int.from_bytes(start[:4], "little") in _LLM_C_TYPES and not any(start[12:]):
        magic, _, count = struct.unpack_from("<3I", start.ljust(12, b"\0"))
        tokens = StoredArray(np.dtype(_LLM_C_TYPES[magic]), count, HEADER_BYTES)
        layout = TokenLayout(tokens, separator_comes_first=True)
        _check_size(file, tokens, "its header", content)
    elif file.suffix == ".ds":
        layout = _datatrove_layout(file, find_companion, content)
    else:
        index = find_companion(file, ".idx") if file.suffix == ".bin" else None
        layout = (index and _megatron_layout(file, index, content)) or _bare_layout(
            file, given, content
        )
    if (dtype := layout.tokens.dtype).kind not in "iu":
        raise file.error(f"holds {dtype}, but tokens are integers. Save it as uint16 or uint32.")
    if given is not None and given != dtype:
        warn(f"{file.where}.load.dtype: {given} yields to {dtype}, as {file.name} says.")
    return layout


def read_document_edges(layout: TokenLayout) -> Ints:
    """Return the token at which each document starts, and then the end. Check the whole index."""
    assert layout.index and layout.index_arrays
    path = ensure_local(layout.index)
    if isinstance(layout.index_arrays, StoredArray):
        edges = np.append(0, layout.index_arrays.memory_map(path))
    else:
        lengths, offsets, documents = (array.memory_map(path) for array in layout.index_arrays)
        starts = np.append(0, np.cumsum(lengths, dtype=np.int64))
        is_in_order = np.array_equal(starts[:-1] * layout.tokens.dtype.itemsize, offsets)
        is_in_range = len(documents) and 0 <= documents.min() <= documents.max() <= len(lengths)
        if not (is_in_order and is_in_range):
            raise disordered_index_error(layout.index)
        edges = starts[documents]
    if edges[0] or edges[-1] != layout.tokens.size or (np.diff(edges) < 0).any():
        raise disordered_index_error(layout.index)
    return ints(edges)


def disordered_index_error(index: DataFile) -> SamplingError:
    return index.error(
        "has documents that do not follow one another through the data. Write both again."
    )


def _numpy_layout(file: DataFile, start: bytes, content: HeaderReader) -> TokenLayout:
    """Return where the tokens of a `.npy` file lie, by its header."""
    header = io.BytesIO(start)
    try:
        if np.lib.format.read_magic(header) == (1, 0):
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(header)
        tokens = StoredArray(dtype, math.prod(shape), header.tell())
        if dtype.hasobject or tokens.end > content.size(file):
            raise ValueError(f"it has {content.size(file):,} bytes for {tokens.size:,} of {dtype}")
    except ValueError as error:
        raise file.error(
            f"is cut short or holds pickled objects ({error}). Save an array of integers."
        ) from error
    if len(shape) not in (1, 2) or is_fortran:
        raise file.error(f"has the shape {shape}. Save 1 or 2 dimensions, in C order.")
    return TokenLayout(tokens, shape[1] if len(shape) == 2 else None)


def _bare_layout(file: DataFile, dtype: Any, content: HeaderReader) -> TokenLayout:
    start = content.read(file, 0, HEADER_BYTES)
    if dtype is None:
        wider = _find_wider_type(start, np.dtype("<u2"))
        raise file.error(
            "has no header to give its type. Set load.dtype to the type that it was written with"
            + (f", which looks like {wider}." if wider else ". Its writer's config says which.")
        )
    if dtype.kind in "iu" and (wider := _find_wider_type(start, dtype)):
        raise file.error(
            f"looks like {wider}: read as {dtype}, every second id is 0 or nearly so. Set "
            f"load.dtype: {wider}."
        )
    if (size := content.size(file)) % dtype.itemsize:
        raise file.error(f"has {size:,} bytes, no whole number of {dtype}. Check load.dtype.")
    return TokenLayout(StoredArray(dtype, size // dtype.itemsize))


def _find_wider_type(start: bytes, dtype: np.dtype[Any]) -> str | None:
    """Return a type of two or four times the width, if a file's first ids are plainly of that."""
    if dtype.itemsize > 4 or dtype.byteorder == ">":
        return None
    pairs = len(start) // (2 * dtype.itemsize)
    low, high = np.frombuffer(start, f"<u{dtype.itemsize}", 2 * pairs).reshape(-1, 2).T
    # No vocabulary has a million ids, so the upper half of a 32-bit id is below 16.
    has_small_half = dtype.itemsize == 2 and high.max(initial=0) < 16 < 256 <= low.max(initial=0)
    if pairs < 16 or len(np.unique(low)) < 4 or not (has_small_half or not high.any()):
        return None
    wider = np.dtype(f"<u{2 * dtype.itemsize}")
    return _find_wider_type(start, wider) or ("int64" if wider.itemsize == 8 else wider.name)


def _check_size(file: DataFile, tokens: StoredArray, by: str, content: HeaderReader) -> None:
    if (size := content.size(file)) != tokens.end:
        raise file.error(
            f"{'is cut short' if size < tokens.end else 'is too long'}: it has {size:,} bytes, and "
            f"by {by} {tokens.end:,}. Copy or write it again."
        )


def _megatron_layout(file: DataFile, index: DataFile, content: HeaderReader) -> TokenLayout | None:
    """Return None if the index is not Megatron's, or has an unknown version and is not needed."""
    header = content.read(index, 0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, edges = _MEGATRON_HEADER.unpack(header)
    options = file.options(TokenOptions)
    if magic != b"MMIDIDX\0\0" or (version != 1 and options.dtype and not options.documents):
        return None
    if version != 1:
        raise index.error(
            f"has the index version {version}, and only Megatron's version 1 is known. Write it "
            "with megatron-core, or set load.dtype and leave load.documents off."
        )
    if code not in _MEGATRON_TYPES:
        raise index.error(f"has the type code {code}, which is no integer. Write token ids.")
    lengths = StoredArray(np.dtype("<i4"), sequences, _MEGATRON_HEADER.size)
    offsets = StoredArray(np.dtype("<i8"), sequences, lengths.end)
    documents = StoredArray(np.dtype("<i8"), edges, offsets.end)
    if content.size(index) < documents.end:
        raise index.error("is cut short. Copy or write it again.")
    dtype, count = np.dtype(_MEGATRON_TYPES[code]), 0
    if sequences:
        count = content.read_last(index, offsets) // dtype.itemsize + content.read_last(
            index, lengths
        )
    _check_size(file, tokens := StoredArray(dtype, count), index.name, content)
    return TokenLayout(tokens, index=index, index_arrays=MegatronIndex(lengths, offsets, documents))


def _empty_datatrove_layout(
    file: DataFile, find_companion: FindCompanion, content: HeaderReader
) -> TokenLayout:
    """Return the layout of the file that a task of datatrove leaves if it gets no document."""
    index = find_companion(file, ".ds.index")
    if index and content.size(index):
        raise file.error(f"is empty, but {index.name} is not. Copy or write it again.")
    return TokenLayout(StoredArray(np.dtype("<u4"), 0))


def _datatrove_layout(
    file: DataFile, find_companion: FindCompanion, content: HeaderReader
) -> TokenLayout:
    """Return where the tokens of a `.ds` file lie, by its index, mask and metadata."""
    index, mask, metadata = (find_companion(file, suffix) for suffix in COMPANION_SUFFIXES[".ds"])
    dtype = file.options(TokenOptions).dtype
    if metadata:
        line = content.read(metadata, 0, content.size(metadata)).partition(b"\n")[0]
        width = line.rpartition(b"|")[2].strip()
        dtype = np.dtype(f"<u{width.decode()}") if width in (b"2", b"4") else dtype
    if index:
        if not (size := content.size(index)) or size % 8:
            raise index.error("is cut short. Copy or write it again.")
        count = content.read_last(index, ends := StoredArray(np.dtype("<i8"), size // 8))
        if dtype is None:
            # Older releases noted no type.
            dtype = np.dtype("<u4" if content.size(file) == 4 * count else "<u2")
        _check_size(file, tokens := StoredArray(dtype, count), index.name, content)
        layout = TokenLayout(tokens, index=index, index_arrays=ends)
    else:
        layout = _bare_layout(file, dtype, content)
    if mask and (flags := content.size(mask)) != layout.tokens.size:
        raise mask.error(
            f"has {flags:,} flags for {layout.tokens.size:,} tokens. Write both again."
        )
    return replace(layout, mask=mask)
