"""A file's bytes as they were at setup, or an error if it has changed since."""

import io
import os
from typing import Any


class FileChangedError(ValueError):
    pass


class NoRangesError(ValueError):
    pass


def check_unchanged(size: int | None, size_now: int | None, is_same_version: bool) -> None:
    if size is not None and size_now is not None and size != size_now:
        raise FileChangedError(f"from {size:,} bytes to {size_now:,}")
    if not is_same_version:
        raise FileChangedError("it has another version or time")


class RawFile(io.RawIOBase):
    """Seeking is free: it only says where the next read begins."""

    may_download = True
    """Whether all that comes before a read may be fetched too, if a server has no other way."""

    def __init__(self, size: int | None) -> None:
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        start = self._end() if whence == io.SEEK_END else (0, self._position)[whence]
        self._position = start + offset
        return self._position

    def _end(self) -> int:
        if self._size is None:
            raise OSError("the server does not give the file's size, which this format needs")
        return self._size


class LocalFile(RawFile):
    """Holds no descriptor between reads, since more streams may be under way than may be open."""

    def __init__(self, path: str, size: int | None, version: str) -> None:
        super().__init__(size)
        self._path, self._modified = path, int(version)

    def readinto(self, buffer: Any) -> int:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._position)
            count = file.readinto(buffer) or 0
            # Afterwards, so that a write during the read shows too.
            now = os.fstat(file.fileno())
        check_unchanged(self._size, now.st_size, now.st_mtime_ns == self._modified)
        self._position += count
        return count
