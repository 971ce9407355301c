"""Decompress a stream by its first bytes, since a server may unpack a file that is named .gz."""

import io
import re
import sys
import zipfile
from typing import Any

import pyarrow as pa
from fsspec.compression import compr

from lightning_sampling.errors import join_names

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}
MAGIC_BYTES = 6

_CODECS = {
    b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz", b"PK": "zip",
    b"\x28\xb5\x2f\xfd": "zstd", b"\x04\x22\x4d\x18": "lz4",
}  # fmt: skip
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
"""Both zstd and LZ4 may start with this, so only the file's name tells which of them follows."""


class ArchiveError(ValueError):
    """A zip file does not hold exactly one file."""


def find_codec(start: bytes, name: str) -> str | None:
    """Return the compression of a file that starts with these bytes, or None if it has none."""
    if _SKIPPABLE_FRAME.match(start):
        return "lz4" if name.lower().endswith(".lz4") else "zstd"
    return next((codec for magic, codec in _CODECS.items() if start.startswith(magic)), None)


def decompress(stream: Any, codec: str) -> Any:
    """Return a reader of a stream's decompressed bytes."""
    if codec == "zstd":
        # fsspec's reader refuses a window over 128 MiB, as `zstd --long=31` makes.
        window = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdFile(stream, options={window: window.bounds()[1]})
    if codec == "lz4":
        # fsspec's reader needs another package.
        return io.BufferedReader(pa.CompressedInputStream(stream, "lz4"))
    if codec == "zip":
        # fsspec's reader would take the first of several files, and lose the others' rows.
        archive = zipfile.ZipFile(stream)
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX" not in n]
        if len(names) != 1:
            raise ArchiveError(f"holds {len(names)} files ({join_names(names)}). Unpack it first.")
        return archive.open(names[0])
    return compr[codec](stream, mode="rb")
