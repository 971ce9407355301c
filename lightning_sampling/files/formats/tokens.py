"""Token files: `.npy` and raw arrays, memory-mapped and cut into rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_sampling.config.load import TokenOptions
from lightning_sampling.errors import warn
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.identity import files_identity
from lightning_sampling.plan.integers import Ints
from lightning_sampling.storage.cache import cached
from lightning_sampling.storage.fingerprint import fingerprint
from lightning_sampling.storage.mapped import MappedFiles
from lightning_sampling.storage.rows import Rows

_MOST_MAPS = 256
"""A corpus may have more files than a process may map."""


class TokenRows(Rows):
    """Rows are `{"input_ids": array}`. None crosses from one file into the next."""

    def __init__(self, files: list[DataFile], default_length: int | None) -> None:
        options = files[0].options(TokenOptions)
        self._identity = fingerprint(files_identity(files), default_length)
        self._layouts: list[tuple[Path, np.dtype[Any], int, int]] = []
        self._maps: dict[int, NDArray[Any]] = {}
        lengths, sizes = set(), []
        for file in files:
            path = _local(file)
            dtype, offset, shape = _header(file, path, options.dtype)
            saved_length = shape[1] if len(shape) == 2 else default_length
            length = options.row_length or saved_length
            if not length:
                raise file.error(
                    "has no rows of its own. Set load.row_length to the tokens in one."
                )
            lengths.add(length)
            if len(lengths) > 1:
                raise file.error(
                    f"has rows of {length}, unlike earlier files. Set load.row_length."
                )
            sizes.append(int(np.prod(shape)))
            self._layouts.append((path, dtype, offset, sizes[-1] // length))
        self.length = lengths.pop()
        self.remainder = sum(size % self.length for size in sizes)
        """Tokens at the ends of files that fill no row."""
        self._starts = np.cumsum([0, *(layout[-1] for layout in self._layouts)])
        blocks = [(rows, [str(path)]) for path, *_, rows in self._layouts]
        self._files = MappedFiles(files[0].where, blocks, is_mapped_for_good=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_maps": {}}

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def identity(self) -> str:
        return self._identity

    def check(self, indices: Ints | None) -> None:
        self._files.check(indices)

    def read(self, indices: Ints) -> list[Any]:
        files = np.searchsorted(self._starts, indices, side="right") - 1
        places = zip(files.tolist(), (indices - self._starts[files]).tolist(), strict=True)
        return [{"input_ids": self._map(file)[row].astype(np.int64)} for file, row in places]

    def _map(self, file: int) -> NDArray[Any]:
        if file not in self._maps:
            if len(self._maps) >= _MOST_MAPS:
                del self._maps[next(iter(self._maps))]
            path, dtype, offset, rows = self._layouts[file]
            # Unlike NumPy's, Arrow's maps need no file descriptor once they are made.
            with pa.memory_map(str(path)) as mapped:
                tokens = np.frombuffer(mapped.read_buffer(), dtype, rows * self.length, offset)
            self._maps[file] = tokens.reshape(rows, self.length)
        return self._maps[file]


def _local(file: DataFile) -> Path:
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


def _header(file: DataFile, path: Path, given: Any) -> tuple[np.dtype[Any], int, list[int]]:
    size = path.stat().st_size
    with open(path, "rb") as stream:
        has_header = stream.read(6) == b"\x93NUMPY"
    if not size:
        raise file.error("is empty. Write it again, or leave it out.")
    if has_header:
        try:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            raise file.error(
                f"is cut short or holds pickled objects ({error}). Save an array of integers."
            ) from error
        if array.ndim not in (1, 2) or not array.flags.c_contiguous:
            raise file.error(f"has the shape {array.shape}. Save 1 or 2 dimensions, in C order.")
        if given is not None and given != array.dtype:
            warn(f"{file.where}.load.dtype: {given} yields to {array.dtype}, as {file.name} says.")
        dtype, offset, shape = array.dtype, array.offset, list(array.shape)
    elif given is None:
        raise file.error("has no header to give its type. Set load.dtype, such as uint16.")
    elif size % given.itemsize:
        raise file.error(f"has {size:,} bytes, no whole number of {given}. Check load.dtype.")
    else:
        dtype, offset, shape = given, 0, [size // given.itemsize]
    if dtype.kind not in "iu":
        raise file.error(f"holds {dtype}, but tokens are integers. Save it as uint16 or uint32.")
    return dtype, offset, shape
