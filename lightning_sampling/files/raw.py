"""Unbuffered readers that give a file's bytes as they were at setup, or raise if it has changed."""

import io
import os
from typing import Any

from lightning_sampling.cache.versions import FileVersion


class FileChangedError(ValueError):
    """A file is no longer the version that setup found. The message says how it differs."""


class NoRangesError(ValueError):
    """A server sends only whole files, and the reader may not download one."""


class RawFile(io.RawIOBase):
    """A read-only file on which seeking is free: it only sets where the next read begins."""

    may_download = True
    """Whether all bytes before a read may be fetched too, if the server has no other way."""

    def __init__(self, size: int | None) -> None:
        self._size, self._position = size, 0

    @property
    def size(self) -> int:
        if self._size is None:
            raise OSError("the server does not give the file's size, which this format needs")
        return self._size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self.size
        elif whence == io.SEEK_CUR:
            offset += self._position
        self._position = offset
        return offset


class VersionedFile(RawFile):
    """A file that must stay at one version. Subclasses pass what each read finds to the check."""

    def __init__(self, path: str, version: FileVersion) -> None:
        super().__init__(version.size)
        self._path, self._version = path, version

    def _check_version(self, now: FileVersion) -> None:
        if change := self._version.describe_change(now):
            raise FileChangedError(change)


class LocalFile(VersionedFile):
    """A file on disk, opened for each read since there may be more streams than descriptors."""

    def readinto(self, buffer: Any) -> int:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(self._position)
            count = file.readinto(buffer) or 0
            # Checking afterwards also reveals a write during the read.
            self._check_version(FileVersion.from_stat(os.fstat(file.fileno())))
        self._position += count
        return count
