"""The column `__file__`, which gives the name of each row's file.

>>> files = FileNames(["a.csv", "b.csv"], first_rows=ints([0, 3]))
>>> files.name_of(NO_SHARD, 3), files.name_of(0, 3)
('b.csv', 'a.csv')
"""

from typing import NamedTuple

from lightning_sampling.cache.failures import NO_SHARD
from lightning_sampling.config.conditions import FILE_COLUMN
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import Ints, ints


class FileNames(NamedTuple):
    """The files of a split, each by its name relative to the source's path."""

    names: list[str]
    first_rows: Ints
    """The number of each file's first row. A stream has these only for the rows read at setup."""

    def find(self, numbers: Ints) -> Ints:
        """Return the number of each row's file."""
        return self.first_rows.searchsorted(numbers, "right") - 1

    def name_of(self, shard: int, row: int) -> str:
        """Return the name of a row's file, which in a stream is its shard."""
        return self.names[self.find(ints([row]))[0] if shard == NO_SHARD else shard]


def no_files_error(where: str) -> SamplingError:
    """Return the error for an option that names `__file__` where rows have no file of their own."""
    return SamplingError(
        f"{where}: names {FILE_COLUMN}, but which file each row comes from is not known. Give the "
        "files as the source's path, or name a column."
    )
