"""Read a source's `exclude` option, which is a list of rows or a file of them.

Rows are named as `data.origin` names them: by a number, or in a stream by a file and a number.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, join_names, short_repr
from lightning_sampling.files.data_file import DataFile, redact_path
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.formats.text import read_lines
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.replacements import ROW_BITS, exclusion_keys


class _Entry(NamedTuple):
    file: str | None
    row: int
    error: Callable[[str], SamplingError]
    """Returns an error that says where the entry was written."""


def excluded_rows(source: SourceConfig, loaded_rows: int) -> Ints:
    """Return a sized source's excluded row numbers in ascending order."""
    rows = []
    for file, row, error in _read_entries(source):
        if file is not None:
            raise error(
                f"{short_repr(file)} names a file, and only a stream numbers its rows by file. "
                "Give the numbers alone, as origin.rows does."
            )
        if row >= loaded_rows:
            raise error(
                f"{row} is no row of the source, which has {loaded_rows:,}. Count from 0, as "
                "origin.rows does."
            )
        rows.append(row)
    return np.unique(ints(rows))


def excluded_stream_rows(source: SourceConfig, files: Sequence[str]) -> Ints:
    """Return a stream's excluded rows, as `Source.excluded` lists them.

    A file may be named by the end of its path, so that the list holds when the data moves.
    """

    @cache
    def find_shards(name: str) -> list[int]:
        exact = [at for at, file in enumerate(files) if file in (name, os.path.abspath(name))]
        return exact or [shard for shard, file in enumerate(files) if file.endswith(f"/{name}")]

    shards, rows = [], []
    for file, row, error in _read_entries(source):
        if file is None and len(files) > 1:
            raise error(
                f"{row} could be a row of any of {len(files):,} files. Give each as [file, row], "
                "or in a file as file:row, from origin.files and origin.rows."
            )
        found = [0] if file is None else find_shards(file)
        if not found:
            raise error(
                f"{short_repr(file)} is no file of the stream, which has {join_names(files, 3)}. "
                "Name it as origin.files does."
            )
        if len({files[shard] for shard in found}) > 1:
            matches = join_names((files[shard] for shard in found), 3)
            raise error(f"{short_repr(file)} could be {matches}. Give more of its path.")
        if row >> ROW_BITS:
            raise error(f"{row} is no row of one file. Count from 0 in each, as origin.rows does.")
        # A file that the path lists twice is two shards.
        shards += found
        rows += [row] * len(found)
    return np.unique(exclusion_keys(ints(shards), ints(rows)))


def _read_entries(source: SourceConfig) -> Iterator[_Entry]:
    where, given = f"{source.where}.exclude", source.exclude or ()
    if isinstance(given, str):
        yield from _read_file(where, given)
        return
    for entry in given:
        file, row = entry if isinstance(entry, tuple) else (None, entry)
        yield _Entry(file, row, lambda problem: SamplingError(f"{where}: {problem}"))


def _read_file(where: str, given: str) -> Iterator[_Entry]:
    """Yield the row on each line of a file, skipping blank lines."""
    if not os.path.isfile(path := os.path.expanduser(given)):
        raise SamplingError(
            f"{where}: {redact_path(given)} is no local file. Name one with a row number on each "
            "line, or give a list, such as [3,5], or for a stream [[a.jsonl,3]]."
        )
    file = DataFile.local(where, {}, path)

    def error_at(line: int, problem: str) -> SamplingError:
        return file.error(problem, line)

    for lines, lines_before, _ in read_lines(file, Bookmark()):
        for number, line in enumerate(lines, lines_before + 1):
            # Files joined with `cat` keep their byte-order marks.
            if not (text := line.decode(errors="replace").replace("\ufeff", "").strip()):
                continue
            if not (match := re.fullmatch(r"(?:(.+): *)?([0-9]{1,18})", text)):
                raise error_at(
                    number,
                    f"{short_repr(text)} is not a row number. Write one whole number, from 0, on "
                    "each line, or for a stream file:row.",
                )
            yield _Entry(match[1], int(match[2]), partial(error_at, number))
