"""Where a file's tokens and documents lie, by its header or by the files beside it."""

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.config.load import TokenOptions
from lightning_sampling.errors import warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.identity import files_identity
from lightning_sampling.plan.integers import Ints, ints
from lightning_sampling.storage.cache import cached
from lightning_sampling.storage.mapped import mapped

Beside = Callable[[DataFile, str], DataFile | None]
"""The file with another extension in place of this one's, if there is one."""

COMPANIONS = {".bin": (".idx",), ".ds": (".ds.index", ".ds.loss", ".ds.metadata")}

_MEGATRON = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024


@dataclass(frozen=True)
class TokenLayout:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    size: int
    """In tokens."""
    width: int | None = None
    """Of its rows, if it has any."""
    index: DataFile | None = None
    separator_comes_first: bool = False
    mask: DataFile | None = None

    def tokens(self) -> NDArray[Any]:
        return mapped(self.path, self.dtype, self.size, self.offset)


def local(file: DataFile) -> Path:
    """A file that is remote or compressed is copied to the cache, where it can be mapped."""
    if file.url is None and not file.is_compressed:
        return Path(file.path)

    def blocks() -> Iterator[bytes]:
        """A generator, so that a full disk is not taken for a fault of the file."""
        with file.open() as stream:
            yield from iter(lambda: stream.read(file.block), b"")

    def copy(folder: Path) -> None:
        with open(folder / "tokens", "wb") as target:
            target.writelines(blocks())

    return cached(file.where, "tokens", files_identity([file]), copy) / "tokens"


def layout_of(file: DataFile, beside: Beside) -> TokenLayout:
    path, given = local(file), file.options(TokenOptions).dtype
    if not (size := path.stat().st_size):
        raise file.error("is empty. Write it again, or leave it out.")
    start = mapped(path, np.uint8, min(size, _LLM_C_HEADER)).tobytes()
    if start.startswith(b"\x93NUMPY"):
        layout = _numpy(file, path)
    elif int.from_bytes(start[:4], "little") in _LLM_C_TYPES and not any(start[12:]):
        layout = _llm_c(file, path, start)
    elif file.suffix == ".ds":
        layout = _datatrove(file, path, beside)
    else:
        index = beside(file, ".idx") if file.suffix == ".bin" else None
        layout = (index and _megatron(file, path, index)) or _bare(file, path, given)
    if layout.dtype.kind not in "iu":
        raise file.error(
            f"holds {layout.dtype}, but tokens are integers. Save it as uint16 or uint32."
        )
    if given is not None and given != layout.dtype:
        warn(f"{file.where}.load.dtype: {given} yields to {layout.dtype}, as {file.name} says.")
    return layout


def indexed_edges(layout: TokenLayout) -> Ints:
    """Where each document begins, and where the last one ends. It checks the whole index."""
    assert layout.index is not None
    if layout.index.suffix == ".index":
        edges = np.append(0, mapped(local(layout.index), "<i8"))
    else:
        lengths, offsets, documents = _megatron_arrays(layout.index)
        starts = np.append(0, np.cumsum(lengths, dtype=np.int64))
        is_in_order = np.array_equal(starts[:-1] * layout.dtype.itemsize, offsets)
        is_in_range = len(documents) and 0 <= documents.min() <= documents.max() <= len(lengths)
        edges = starts[documents] if is_in_order and is_in_range else ints([-1])
    if edges[0] or edges[-1] != layout.size or (np.diff(edges) < 0).any():
        raise layout.index.error(
            "has documents that do not follow one another through the data. Write both again."
        )
    return ints(edges)


def _numpy(file: DataFile, path: Path) -> TokenLayout:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise file.error(
            f"is cut short or holds pickled objects ({error}). Save an array of integers."
        ) from error
    if array.ndim not in (1, 2) or not array.flags.c_contiguous:
        raise file.error(f"has the shape {array.shape}. Save 1 or 2 dimensions, in C order.")
    return TokenLayout(path, array.dtype, array.offset, array.size, *array.shape[1:])


def _bare(file: DataFile, path: Path, dtype: Any) -> TokenLayout:
    if dtype is None:
        raise file.error("has no header to give its type. Set load.dtype, such as uint16.")
    if (size := path.stat().st_size) % dtype.itemsize:
        raise file.error(f"has {size:,} bytes, no whole number of {dtype}. Check load.dtype.")
    return TokenLayout(path, dtype, 0, size // dtype.itemsize)


def _counted(file: DataFile, layout: TokenLayout, by: str) -> TokenLayout:
    size, wanted = layout.path.stat().st_size, layout.offset + layout.size * layout.dtype.itemsize
    if size != wanted:
        raise file.error(
            f"{'is cut short' if size < wanted else 'is too long'}: it has {size:,} bytes, and by "
            f"{by} {wanted:,}. Copy or write it again."
        )
    return layout


def _llm_c(file: DataFile, path: Path, header: bytes) -> TokenLayout:
    magic, _, count = struct.unpack_from("<3I", header.ljust(12, b"\0"))
    layout = TokenLayout(path, np.dtype(_LLM_C_TYPES[magic]), _LLM_C_HEADER, count)
    return _counted(file, replace(layout, separator_comes_first=True), "its header")


def _megatron(file: DataFile, path: Path, index: DataFile) -> TokenLayout | None:
    """None if the index is not one, or is of an unknown kind and nothing is needed of it."""
    with open(local(index), "rb") as stream:
        header = stream.read(_MEGATRON.size)
    magic, version, code, _, _ = _MEGATRON.unpack(header.ljust(_MEGATRON.size, b"\0"))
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
    dtype, (lengths, offsets, _) = np.dtype(_MEGATRON_TYPES[code]), _megatron_arrays(index)
    count = int(offsets[-1]) // dtype.itemsize + int(lengths[-1]) if len(lengths) else 0
    return _counted(file, TokenLayout(path, dtype, 0, count, index=index), index.name)


def _megatron_arrays(index: DataFile) -> tuple[NDArray[Any], ...]:
    """The sequences' lengths and offsets, and the sequence at which each document begins."""
    path, begin = local(index), _MEGATRON.size
    size = path.stat().st_size
    header = mapped(path, np.uint8, min(size, begin)).tobytes().ljust(begin, b"\0")
    *_, sequences, edges = _MEGATRON.unpack(header)
    if size < begin + 12 * sequences + 8 * edges:
        raise index.error("is cut short. Copy or write it again.")
    return (
        mapped(path, "<i4", sequences, begin),
        mapped(path, "<i8", sequences, begin + 4 * sequences),
        mapped(path, "<i8", edges, begin + 12 * sequences),
    )


def _datatrove(file: DataFile, path: Path, beside: Beside) -> TokenLayout:
    index, mask, metadata = (beside(file, suffix) for suffix in COMPANIONS[".ds"])
    dtype, count = file.options(TokenOptions).dtype, None
    if metadata:
        width = local(metadata).read_bytes().partition(b"\n")[0].rpartition(b"|")[2].strip()
        dtype = np.dtype(f"<u{width.decode()}") if width in (b"2", b"4") else dtype
    if index:
        if not (size := local(index).stat().st_size) or size % 8:
            raise index.error("is cut short. Copy or write it again.")
        count = int(mapped(local(index), "<i8", 1, size - 8)[0])
        # Older releases noted no type.
        if dtype is None and path.stat().st_size in (2 * count, 4 * count):
            dtype = np.dtype(f"<u{path.stat().st_size // count}")
    if index and count is not None:
        dtype = np.dtype("<u2") if dtype is None else dtype
        layout = _counted(file, TokenLayout(path, dtype, 0, count, index=index), index.name)
    else:
        layout = _bare(file, path, dtype)
    if mask and (flags := local(mask).stat().st_size) != layout.size:
        raise mask.error(f"has {flags:,} flags for {layout.size:,} tokens. Write both again.")
    return replace(layout, mask=mask)
