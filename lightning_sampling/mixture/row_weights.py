"""Read a source's `row_weights`, and give its training samples the order that follows them."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from lightning_sampling.cache.entries import cached_value
from lightning_sampling.cache.fingerprint import fingerprint
from lightning_sampling.cache.progress import progress_bar
from lightning_sampling.config.row_weights import bad_weight_error, to_number, to_row_weights
from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.files.data_file import DataFile
from lightning_sampling.files.formats.chunks import Bookmark
from lightning_sampling.files.formats.text import read_lines
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.row_weights import WeightedOrder, Weights
from lightning_sampling.order.sorting import Floats
from lightning_sampling.sources.fields import pick_column
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.sized import SizedSource

_CHUNK_ROWS = 256


class RowWeights(NamedTuple):
    """A weight for each row of a source as it is loaded."""

    values: Weights
    digest: str

    @classmethod
    def of(cls, values: Weights) -> "RowWeights":
        return cls(values, xxhash.xxh3_64_hexdigest(values.astype("<f4", copy=False).data))

    def order_for(self, source: SizedSource) -> WeightedOrder:
        """Return the order of a source's or a partition's samples under these weights."""
        return WeightedOrder(self.values[source.view.first_rows()], self.digest, source.order)

    def check(self, where: str, use: UsedSplit) -> None:
        """Raise unless the weights fit a training split, and leave it a row to draw."""
        if len(self.values) != use.loaded_rows:
            raise SamplingError(
                f"{where}: has {len(self.values):,} weights, and {use.source.where} has "
                f"{use.loaded_rows:,} rows. Give one for each row as loaded, before any filter or "
                "hold-out, as origin.rows numbers them."
            )
        rows = use.rows["train"]
        if len(rows) and not self.values[rows.numbers()].any():
            raise SamplingError(
                f"{where}: is 0 for all {len(rows):,} training rows. Raise one, or turn the source "
                "off with weight: 0."
            )


def read_configured_weights(use: UsedSplit) -> RowWeights | None:
    """Return the weights that the option of a training split's source gives, if it is set."""
    given, where = use.source.row_weights, f"{use.source.where}.row_weights"
    if given is None:
        return None
    if isinstance(given, Path):
        given = _read_file(where, given)
    elif isinstance(given, str | int):
        values, rows = np.zeros(use.loaded_rows or 0), use.rows["train"]
        column = use.find_column(given)
        values[rows.numbers()] = _read_column(where, rows.with_column(where, column), column, use)
        given = to_row_weights(where, values)
    weights = RowWeights.of(given)
    weights.check(where, use)
    return weights


def _read_file(where: str, path: Path) -> Weights:
    if not path.is_file():
        raise SamplingError(f"{where}: {path} is no local file. Check its name and its folder.")
    if path.suffix == ".npy":
        try:
            array = np.load(path)
        except (ValueError, EOFError) as error:
            raise SamplingError(
                f"{where}: {path} cannot be read ({describe_cause(error)}). Write an array of "
                "numbers with numpy.save."
            ) from None
        return to_row_weights(f"{where}: {path}", array)
    chunks = read_lines(DataFile.local(where, {}, str(path)), Bookmark())
    texts = [line.decode(errors="replace").strip() for lines, *_ in chunks for line in lines]
    while texts and not texts[-1]:
        texts.pop()
    return to_row_weights(f"{where}: {path}", list(map(_parse_number, texts)))


def _parse_number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _read_column(where: str, rows: Selection, column: Any, use: UsedSplit) -> Floats:
    """Return the weight of each of some rows. A row that cannot be read has none."""
    view = rows.rows.arrow
    if view and column in view.table.column_names:
        array, addresses = view.table[column], rows.addresses()
        if pa.types.is_primitive(array.type) and not pa.types.is_temporal(array.type):
            rows.rows.check_files(None)
            floats: Floats = array.cast(pa.float64(), safe=False).to_numpy()
            return floats[addresses if view.indices is None else view.indices[addresses]]

    def read_rows() -> Floats:
        found, failures = [], use.builder.bad_rows.new_failures()
        with progress_bar(where, len(rows)) as bar, fork_generators(0):
            for addresses in rows.chunks(_CHUNK_ROWS):
                numbers = rows.origin_rows(addresses).tolist()
                for row, number in zip(rows.read_tolerantly(addresses), numbers, strict=True):
                    is_bad = failures.add_if_bad(row, number)
                    value = 0 if is_bad else pick_column(f"{where}, row {number}", row, column)
                    if math.isnan(weight := to_number(value)):
                        raise bad_weight_error(where, number, value)
                    found.append(weight)
                bar.update(len(addresses))
        return np.array(found, np.float64)

    key = fingerprint(rows.identity, column, bool(use.builder.bad_rows.limit))
    return cached_value(rows.where, "weights", key, read_rows)
