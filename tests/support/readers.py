"""All that reading some files comes to, so that two ways of reading them can be compared."""

import os
import tempfile
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np

from lightning_sampling import SamplingError
from lightning_sampling.files.convert import read_files
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats import read_chunks, table_doubts
from lightning_sampling.files.formats.chunks import Bookmark


def outcome(names, load, streams=False, **fields):
    """As text, which tells 7 from 7.0 and one order of keys from another."""
    files = [replace(DataFile.local("sources.s", load, name), **fields) for name in names]
    table_doubts._warn_once.cache_clear()
    found = []
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, LIGHTNING_SAMPLING_CACHE=cache),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        try:
            found.extend(_streamed(files) if streams else _cached(files))
        except SamplingError as error:
            found.append(error)
    return [*map(repr, found), *dict.fromkeys(str(warning.message) for warning in caught)]


def _cached(files):
    rows, failures = read_files(files)
    good = np.setdiff1d(np.arange(len(rows)), [failure.row for failure in failures])
    return [*rows.read(good), *rows.read_uniform(good), *failures]


def _streamed(files):
    for file in files:
        for rows, *_ in read_chunks(file, Bookmark(), whole=False):
            yield from rows if isinstance(rows, list) else rows.to_pylist()
