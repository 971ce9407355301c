"""Read a source's `exclude` option, which is a list of row numbers or a file of them."""

import os
import re
from collections.abc import Iterator

import numpy as np

from lightning_sampling.config.source import SourceConfig
from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.files.data_file import DataFile, shown
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.formats.text import read_lines
from lightning_sampling.plan.integers import Ints, ints


def excluded_rows(source: SourceConfig, loaded_rows: int) -> Ints:
    """Return the excluded row numbers in ascending order. Each must be below `loaded_rows`."""
    where, given = f"{source.where}.exclude", source.exclude or ()
    out_of_range = (
        f"is no row of the source, which has {loaded_rows:,}. Count from 0, as origin.rows does."
    )
    if not isinstance(given, str):
        if max(given, default=-1) >= loaded_rows:
            raise SamplingError(f"{where}: {max(given)} {out_of_range}")
        return np.unique(ints(list(given)))
    file, rows = _find_file(where, given), []
    for line, row in _read_row_numbers(file):
        if row >= loaded_rows:
            raise file.error(f"{row} {out_of_range}", line)
        rows.append(row)
    return np.unique(ints(rows))


def _find_file(where: str, given: str) -> DataFile:
    if not os.path.isfile(path := os.path.expanduser(given)):
        raise SamplingError(
            f"{where}: {shown(given)} is no local file. Name one with a row number on each line, "
            "or give a list, such as [3,5]."
        )
    return DataFile.local(where, {}, path)


def _read_row_numbers(file: DataFile) -> Iterator[tuple[int, int]]:
    """Yield each line's number with the row number on it, skipping blank lines."""
    for lines, lines_before, _ in read_lines(file, Bookmark()):
        for number, line in enumerate(lines, lines_before + 1):
            # Files joined with `cat` keep their byte-order marks.
            if not (text := line.decode(errors="replace").replace("\ufeff", "").strip()):
                continue
            if not re.fullmatch("[0-9]{1,18}", text):
                problem = "is not a row number. Write one whole number, from 0, on each line."
                raise file.error(f"{brief(text)} {problem}", number)
            yield number, int(text)
