"""Tell whether a file has changed, without reading it.

>>> FileVersion(120, "ETag a1").describe_change(FileVersion(150, "ETag b2"))
'from 120 bytes to 150'

Setup notes each file's version, and every read compares it, whether the file is local, remote or
memory-mapped. Cache keys use `local_stamp`, which also changes when a file is merely replaced.
"""

import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

_TAG_KEYS = (
    "ETag", "md5Hash", "generation", "etag", "blob_id", "xet_hash", "CRC",
    "Last-Modified", "LastModified", "mtime", "modify", "created",
)  # fmt: skip
"""The keys that follow a remote file's content come before those that follow the clock."""


class FileVersion(NamedTuple):
    size: int | None
    """None if the server does not say."""
    tag: str
    """A local file's modification time, or a remote file's checksum or time. It may be empty."""

    @classmethod
    def from_stat(cls, stat: os.stat_result) -> "FileVersion":
        return cls(stat.st_size, str(stat.st_mtime_ns))

    @classmethod
    def from_info(
        cls, size: int | None, info: Mapping[str, Any], earlier: "FileVersion | None" = None
    ) -> "FileVersion":
        """Return the version in fsspec's details of a file, or in the headers of a reply.

        A listing and a read may offer different tags. So with an `earlier` version, only a tag of
        the same kind is taken, and without one of that kind the earlier tag stands.
        """
        keys = _TAG_KEYS if earlier is None else (earlier.tag.partition(" ")[0],)
        for key in keys:
            if value := info.get(key):
                value = value.timestamp() if isinstance(value, datetime) else value
                return cls(size, f"{key} " + str(value).removeprefix("W/").strip('"'))
        return cls(size, "" if earlier is None else earlier.tag)

    def describe_change(self, now: "FileVersion") -> str | None:
        """Return how the file has changed since this version, or None if it has not."""
        if self.size is not None and now.size is not None and self.size != now.size:
            return f"from {self.size:,} bytes to {now.size:,}"
        return None if self.tag == now.tag else "it has another version or time"


def changed_file_problem(change: object) -> str:
    """Return the error message for a changed file, to follow the file's name."""
    return (
        f"has changed since setup ({change}), so its rows are no longer those that were counted "
        "and held out. Restore it, or start a new run. Write new data under a new name."
    )


def local_stamp(path: str | os.PathLike[str]) -> tuple[int | str | None, ...]:
    """Return a value that changes with every write to a local file, or with its replacement."""
    stat = os.stat(path)
    # No program can set ctime, so it reveals a write that kept the size and mtime.
    return *FileVersion.from_stat(stat), stat.st_ctime_ns, stat.st_ino
