"""A record of a folder's files, by which damage to them is noticed without reading them whole."""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_NAME = "manifest.json"
_BLOCK = 1 << 16
_SAMPLES = 16


def content_hash(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def rest_on(folder: Path, files: Iterable[Path]) -> None:
    """Make a folder whole only while these files of the folders beside it stay as they are."""
    records = {f"../{f.parent.name}/{f.name}": _records(f.parent)[f.name] for f in files}
    (folder / _NAME).write_text(json.dumps(records))


def write_manifest(folder: Path) -> None:
    records = _records(folder) if (folder / _NAME).exists() else {}
    (folder / _NAME).unlink(missing_ok=True)
    # In whole seconds, which any copy keeps, and past ones, which no later write can have.
    written = int(time.time()) - 2
    for path in filter(Path.is_file, folder.rglob("*")):
        _set_time(path, written)
        record = _sampled_hash(path), content_hash(path), int(path.stat().st_mtime)
        records[path.relative_to(folder).as_posix()] = record
    (folder / _NAME).write_text(json.dumps(records))


def is_whole(folder: Path) -> bool:
    """An error that says nothing about the files, such as a refused read, is raised."""
    try:
        return all(_is_intact(folder / name, *record) for name, record in _records(folder).items())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        return False


def _records(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / _NAME).read_bytes()))


def _is_intact(path: Path, sampled: str, whole: str, written: int) -> bool:
    if _sampled_hash(path) != sampled:
        return False
    if int(path.stat().st_mtime) != written:
        if content_hash(path) != whole:
            return False
        # It was only copied or touched, and the next start need not read it again.
        _set_time(path, written)
    return True


def _set_time(path: Path, seconds: int) -> None:
    """A cache may be read-only, or on a mount that keeps its own times."""
    with suppress(OSError):
        os.utime(path, (seconds, seconds))


def _sampled_hash(path: Path) -> str:
    """Of its size, and of blocks from its first to its last."""
    size, digest = path.stat().st_size, xxhash.xxh3_128()
    count = min(_SAMPLES, size // _BLOCK + 1)
    with open(path, "rb") as file:
        for number in range(count):
            file.seek(max(size - _BLOCK, 0) * number // max(count - 1, 1))
            digest.update(file.read(_BLOCK))
    return f"{size} {digest.hexdigest()}"
