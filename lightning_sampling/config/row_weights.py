"""Check row weights, as the option `row_weights` or a call of `reweight_rows` gives them."""

import numbers
import os
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.config.options import Options
from lightning_sampling.errors import SamplingError, short_repr

RowWeightsOption = str | int | Path | NDArray[np.float32]
"""A column, a file, or the weights themselves."""

_FILE_SUFFIXES = ".npy", ".txt"
_OTHER_SUFFIXES = ".csv", ".tsv", ".jsonl", ".npz", ".parquet", ".pt"


def read_row_weights(options: Options, key: str) -> RowWeightsOption:
    """Read the option. A text names a file if it has such a file's suffix, and else a column."""
    value = options.get(key)
    is_file = isinstance(value, str) and value.endswith((*_FILE_SUFFIXES, *_OTHER_SUFFIXES))
    if isinstance(value, os.PathLike) or is_file:
        if not os.fspath(value).endswith(_FILE_SUFFIXES):
            options.fail(
                key, "is no file of weights. Give a .npy, or a .txt with one on each line."
            )
        return Path(value).expanduser()
    if type(value) in (str, int) and value != "":
        return value  # type: ignore[no-any-return]
    return to_row_weights(options.where(key), value)


def to_row_weights(where: str, given: Any) -> NDArray[np.float32]:
    """Return a copy of some weights as float32, or raise an error that names the row at fault.

    They are scaled by a power of two, which keeps their ratios and brings any size into range.
    """
    if hasattr(given, "detach"):
        given = given.detach().cpu().double()
    values: Any = np.ma.asarray(given, object if isinstance(given, list | tuple) else None)
    if values.ndim != 1:
        raise SamplingError(
            f"{where}: {short_repr(given)} is not one number for each row. Give a flat list, an "
            "array or a tensor."
        )
    if values.dtype.kind in "biuf":
        floats = np.ma.filled(values.astype(np.float64, copy=False), np.nan)
    else:
        floats = np.fromiter(map(to_number, values.tolist()), np.float64, len(values))
    if len(bad := np.flatnonzero(~(np.isfinite(floats) & (floats >= 0)))):
        raise bad_weight_error(where, int(bad[0]), values[bad[:1]].tolist()[0])
    scaled = np.ldexp(floats, -np.frexp(floats.max(initial=0))[1]).astype(np.float32)
    # A weight that is merely tiny still makes its row one of the source's.
    return np.where(floats > 0, np.maximum(scaled, np.finfo(np.float32).tiny), np.float32(0))


def to_number(value: Any) -> float:
    """Return a single weight as a float, or NaN if it is no number."""
    value = value.item() if getattr(value, "shape", None) == () else value
    return float(value) if isinstance(value, numbers.Real | Decimal) else np.nan


def bad_weight_error(where: str, row: int, value: Any) -> SamplingError:
    return SamplingError(
        f"{where}, row {row}: {short_repr(value)} is no weight. Give each row a number of 0 or "
        "more, where 0 leaves it out."
    )
