"""The row numbers that a source's `exclude` gives."""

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
    """In ascending order."""
    where, given = f"{source.where}.exclude", source.exclude or ()
    beyond = (
        f"is no row of the source, which has {loaded_rows:,}. Count from 0, as origin.rows does."
    )
    if isinstance(given, str):
        rows = list(_in_file(where, given, loaded_rows, beyond))
    elif max(rows := list(given), default=-1) >= loaded_rows:
        raise SamplingError(f"{where}: {max(rows)} {beyond}")
    return np.unique(ints(rows))


def _in_file(where: str, given: str, loaded_rows: int, beyond: str) -> Iterator[int]:
    if not os.path.isfile(path := os.path.expanduser(given)):
        raise SamplingError(
            f"{where}: {shown(given)} is no local file. Name one with a row number on each line, "
            "or give a list, such as [3,5]."
        )
    file = DataFile.local(where, {}, path)
    for lines, before, _ in read_lines(file, Bookmark()):
        for number, line in enumerate(lines, before + 1):
            # Files joined with `cat` keep their byte-order marks.
            if not (text := line.replace("\ufeff", "").strip()):
                continue
            if not re.fullmatch("[0-9]{1,18}", text):
                problem = "is not a row number. Write one whole number, from 0, on each line."
                raise file.error(f"{brief(text)} {problem}", number)
            if int(text) >= loaded_rows:
                raise file.error(f"{text} {beyond}", number)
            yield int(text)
