"""Record the files of a cache entry, so that damage is noticed without reading them whole.

The manifest holds each file's time, a hash of a few of its blocks, and a hash of all of it. The
last is checked only when the time has changed.
"""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

_MANIFEST = "manifest.json"
_BLOCK = 1 << 16
_SAMPLES = 16


def content_hash(path: Path) -> str:
    """Return a hash of all of a file's bytes."""
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def add_dependencies(folder: Path, files: Iterable[Path]) -> None:
    """Make an entry count as whole only while these files of other entries stay as they are."""
    records = {f"../{f.parent.name}/{f.name}": _read_records(f.parent)[f.name] for f in files}
    (folder / _MANIFEST).write_text(json.dumps(records))


def list_dependencies(folder: Path) -> list[Path]:
    """Return the other entries whose files an entry refers to."""
    with suppress(OSError, ValueError, TypeError):
        names = (name.split("/") for name in _read_records(folder))
        return [folder.parent / steps[1] for steps in names if steps[0] == ".."]
    return []


def write_manifest(folder: Path) -> None:
    """Record all files in a folder, and keep any dependencies that were added before."""
    records = _read_records(folder) if (folder / _MANIFEST).exists() else {}
    (folder / _MANIFEST).unlink(missing_ok=True)
    # Any copy keeps whole seconds, and no later write can have a time in the past.
    written = int(time.time()) - 2
    for path in filter(Path.is_file, folder.rglob("*")):
        _try_set_time(path, written)
        record = _hash_samples(path), content_hash(path), int(path.stat().st_mtime)
        records[path.relative_to(folder).as_posix()] = record
    (folder / _MANIFEST).write_text(json.dumps(records))


def is_entry_intact(folder: Path) -> bool:
    """Return whether all recorded files are there and undamaged.

    An error that says nothing about the files, such as a refused read, is raised.
    """
    try:
        return all(
            _is_intact(folder / name, *record) for name, record in _read_records(folder).items()
        )
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
        return False


def _read_records(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / _MANIFEST).read_bytes()))


def _is_intact(path: Path, sampled: str, whole: str, written: int) -> bool:
    if _hash_samples(path) != sampled:
        return False
    if int(path.stat().st_mtime) != written:
        if content_hash(path) != whole:
            return False
        # It was only copied or touched, and the next start need not read it again.
        _try_set_time(path, written)
    return True


def _try_set_time(path: Path, seconds: int) -> None:
    """Set a file's time, unless the cache is read-only or its mount keeps its own times."""
    with suppress(OSError):
        os.utime(path, (seconds, seconds))


def _hash_samples(path: Path) -> str:
    """Return a file's size and a hash of blocks spread evenly from its start to its end."""
    size, digest = path.stat().st_size, xxhash.xxh3_128()
    count = min(_SAMPLES, size // _BLOCK + 1)
    with open(path, "rb") as file:
        for number in range(count):
            file.seek(max(size - _BLOCK, 0) * number // max(count - 1, 1))
            digest.update(file.read(_BLOCK))
    return f"{size} {digest.hexdigest()}"
