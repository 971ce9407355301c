"""Decompress a stream by its content, since a server may have unpacked a file still named .gz."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
from typing import Any

import pyarrow as pa

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = {".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4", ".zip"}

_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
"""zstd and LZ4 both have these, so only the name tells which of them follows."""


def _open_zstd(stream: Any) -> Any:
    # By default, a window over 128 MiB, as `zstd --long=31` makes, is refused.
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdFile(stream, options={window: window.bounds()[1]})


def _open_lz4(stream: Any) -> Any:
    return io.BufferedReader(pa.CompressedInputStream(stream, "lz4"))


_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": _open_zstd,
    b"\x04\x22\x4d\x18": _open_lz4,
    b"PK": zipfile.ZipFile,
}


def opener_for(start: bytes, name: str) -> Any:
    """What opens a stream that begins so, or None if it is not compressed."""
    if _SKIPPABLE_FRAME.match(start):
        return _open_lz4 if name.lower().endswith(".lz4") else _open_zstd
    return next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)
