"""Random access to rows, whatever holds them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from lightning_sampling.cache.mapped import FileWatcher
from lightning_sampling.order.integers import Ints

if TYPE_CHECKING:
    import datasets


@dataclass(frozen=True)
class ArrowView:
    """The columns of some `Rows` whose stored values are exactly what `Rows.read` gives."""

    table: pa.Table
    all_columns: list[str]
    """The names of all columns, including those that `read` decodes."""
    indices: Ints | None = None
    """Where each row is in the table, if not at its own number."""
    files: FileWatcher | None = None
    """The user's files, if the table is mapped from those."""
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    """The NumPy dtypes of the columns that `read` gives as arrays or tensors."""


class TensorView(NamedTuple):
    """Some `Rows` as a dataset of tensors, from which `sources.tensors.gather` can read."""

    dataset: Any
    columns: tuple[Any, ...]
    """The dtype and the shape of each column."""
    names: list[str] | None = None
    """The columns' names. Without them, a row is a tuple."""


class StoredShard(NamedTuple):
    """Consecutive rows that are known by a key, whatever rows come before or after them."""

    key: str
    size: int


class Rows(ABC):
    """Rows that can be read by index."""

    custom_dataset: Any = None
    """The user's object, if reading a row runs its code."""
    tensors: TensorView | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, indices: Ints) -> list[Any]: ...

    def read_uniform(self, indices: Ints) -> list[Any]:
        """Return rows with one type for each column, so that all batches have one dtype."""
        return self.read(indices)

    def read_stored(self, indices: Ints) -> list[Any]:
        """Return rows to compare: with media as their files, and with no user's code run."""
        return self.read(indices)

    @property
    def stored_identity(self) -> str | None:
        """A key that changes when `read_stored` does, if there is a cheap one."""
        return None

    @property
    def rows_per_file(self) -> list[int]:
        """The number of rows in each of the files that these rows were read from."""
        return [len(self)]

    def column(self, column: str | int) -> pa.ChunkedArray | None:
        """Return a column of plain values, if that is cheaper than rows and not in `arrow`."""
        return None

    def check_files(self, indices: Ints | None) -> None:  # noqa: B027
        """Raise if the files that hold these rows have changed. None means all rows."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """A key that changes when the rows do."""

    @property
    def stored_shards(self) -> list[StoredShard] | None:
        """The shards in which the rows were stored, if any. Reading them is never random."""
        return None

    @property
    def arrow(self) -> ArrowView | None:
        return None


def plain_columns(features: datasets.Features) -> list[str]:
    """Return the columns that hold no images, audio or other encoded values."""
    from datasets.features.features import require_decoding

    return [name for name, feature in features.items() if not require_decoding(feature)]
