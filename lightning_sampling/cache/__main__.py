"""List the cache's entries, or remove unused ones: `python -m lightning_sampling.cache`."""

import argparse
import shutil
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate
from tqdm import tqdm

from lightning_sampling.cache.blocks import list_block_files
from lightning_sampling.cache.entries import SOURCE_FILE, list_entries
from lightning_sampling.cache.folders import cache_root
from lightning_sampling.cache.usage import list_entries_in_use
from lightning_sampling.errors import escape_controls

_DAY_SECONDS = 24 * 3600


class _Entry(NamedTuple):
    path: Path
    source: str
    kind: str
    size: int
    last_use: float


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m lightning_sampling.cache",
        description="List the cache's entries by source, with their size and last use.",
    )
    parser.add_argument(
        "--remove-unused",
        type=_parse_days,
        metavar="DAYS",
        help="first remove what no job has used for this many days, and none is using now",
    )
    days = parser.parse_args(arguments).remove_unused
    try:
        if days is not None:
            removed = _remove_unused(time.time() - days * _DAY_SECONDS)
            print(f"Removed {_describe(removed)}.\n")
        print(_format_listing(_find_entries()))
    except OSError as error:
        parser.exit(
            1, escape_controls(f"error: the cache cannot be read or written ({error})") + "\n"
        )


def _parse_days(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number of days. Give 0 or more.")


def _find_entries() -> list[_Entry]:
    """Return the entries and the blocks. Another process may remove any of them meanwhile."""
    found = []
    for path in list_entries():
        with suppress(FileNotFoundError):
            size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
            named = path / SOURCE_FILE
            source = named.read_text("utf-8", "replace") if named.exists() else "unknown"
            kind = path.name.rpartition("-")[0]
            found.append(_Entry(path, source, kind, size, path.stat().st_mtime))
    for path in list_block_files():
        with suppress(FileNotFoundError):
            stat = path.stat()
            found.append(_Entry(path, "on demand", "blocks", stat.st_size, stat.st_mtime))
    return found


def _remove_unused(before: float) -> list[_Entry]:
    """Remove and return what was last used before a time, and is not used by a running job."""
    old, in_use = (
        [each for each in _find_entries() if each.last_use < before],
        list_entries_in_use(),
    )
    moved = {}
    for entry in (entry for entry in old if entry.path.name not in in_use):
        # Once it is renamed, a job sees the entry as absent and never as half removed.
        with suppress(FileNotFoundError):
            moved[entry] = entry.path.rename(f"{entry.path}.{time.time_ns()}.removed")
    in_use = list_entries_in_use()
    removed = [entry for entry in moved if entry.path.name not in in_use]
    for entry in moved.keys() - removed:
        # A job has started on it since. If that has built it anew, the new one stays.
        with suppress(OSError):
            moved[entry].rename(entry.path)
    for path in moved.values():
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)
    for entry in removed:
        Path(f"{entry.path}.lock").unlink(missing_ok=True)
    return removed


def _format_listing(entries: list[_Entry]) -> str:
    groups, in_use = defaultdict[tuple[str, str], list[_Entry]](list), list_entries_in_use()
    for entry in entries:
        groups[entry.source, entry.kind].append(entry)
    rows = [
        (
            escape_controls(source),
            escape_controls(kind),
            f"{len(own):,}",
            tqdm.format_sizeof(sum(entry.size for entry in own), "B"),
            "in use"
            if any(entry.path.name in in_use for entry in own)
            else f"{datetime.fromtimestamp(max(entry.last_use for entry in own)):%Y-%m-%d %H:%M}",
        )
        for (source, kind), own in sorted(groups.items())
    ]
    summary = escape_controls(f"{cache_root()} has {_describe(entries)}.")
    headers = "source", "kind", "entries", "size", "last use"
    return f"{tabulate(rows, headers, disable_numparse=True)}\n\n{summary}" if rows else summary


def _describe(entries: list[_Entry]) -> str:
    size = tqdm.format_sizeof(sum(entry.size for entry in entries), "B")
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'} of {size} in all"


if __name__ == "__main__":
    main()
