"""Run a source's `map` as its rows are drawn, since reading on demand makes no pass over them."""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.errors import SamplingError, describe_cause, safe_cause
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.order.integers import Ints, make_key
from lightning_sampling.sources.pipeline import BATCH_ROWS, RowPipeline
from lightning_sampling.sources.selection import Selection


class BlockMap:
    """Returns the mapped rows at some addresses. A row is the same each time that it is drawn.

    A batched function is given the batches that a cached source would give it, each seeded by its
    first row. Its results lie among the blocks on the node's disk, so that a batch is mapped once
    for all its rows and for all the node's readers.
    """

    def __init__(self, rows: Selection, pipeline: RowPipeline, key: int) -> None:
        """`rows` are those from which batches are cut, and `key` seeds a function of one row."""
        self._rows, self.pipeline, self._key = rows, pipeline, key
        self.identity = pipeline.identity
        if pipeline.batched:
            self.identity = pipeline.key(rows.identity, rows.where, bool(pipeline.max_bad_rows))

    def __call__(self, addresses: Ints) -> list[Any]:
        if self.pipeline.batched:
            return _raise_bad_rows(self._from_batches(addresses))
        numbers = addresses.tolist()
        return self.map_rows(self._rows.read(addresses), numbers, [(each,) for each in numbers])

    def map_rows(
        self, rows: list[Any], names: Sequence[object], places: list[tuple[int, ...]]
    ) -> list[Any]:
        """Map rows one at a time. Each is seeded by its place, which no other row shares."""
        keys = (make_key(self._key, *place) for place in places)
        return _raise_bad_rows(list(self.pipeline.map_rows(rows, names, keys)))

    def _from_batches(self, addresses: Ints) -> list[Any]:
        batches, places = np.divmod(self._rows.count_before(addresses), BATCH_ROWS)
        columns = {batch: self._get_batch(batch)["row"] for batch in set(batches.tolist())}
        pairs = zip(batches.tolist(), places.tolist(), strict=True)
        return [pickle.loads(columns[batch][place].as_py()) for batch, place in pairs]

    def _get_batch(self, batch: int) -> pa.Table:
        blocks = self._rows.rows
        assert isinstance(blocks, BlockRows)
        key = f"{self.identity}-batch-{batch}"
        table = blocks.cache.load(key) or blocks.cache.get(
            self._rows.where, key, lambda: self._map_batch(batch)
        )
        blocks.cache.check_may_unpickle()
        return table

    def _map_batch(self, batch: int) -> pa.Table:
        rows, pipeline, begin = self._rows, self.pipeline, batch * BATCH_ROWS
        addresses = rows.locate(np.arange(begin, min(begin + BATCH_ROWS, len(rows))))
        loaded = (rows.read_tolerantly if pipeline.max_bad_rows else rows.read)(addresses)
        key = make_key("preprocess", rows.where, int(addresses[0]))
        with pipeline.opened_files.recording():
            _, values = pipeline.run_batch(loaded, addresses.tolist(), key)
        try:
            return pa.table({"row": pa.array(map(pickle.dumps, values), pa.large_binary())})
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SamplingError(
                f"{rows.where}.map: gives rows that cannot be stored ({describe_cause(error)}). "
                "Return plain values, arrays or tensors, and make other objects in transform."
            ) from safe_cause(error)


def _raise_bad_rows(values: list[Any]) -> list[Any]:
    """Return the values, or raise the error of the first bad row, as reading any rows does."""
    for value in values:
        if isinstance(value, BadRow):
            raise value.error
    return values
