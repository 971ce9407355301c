"""What one path holds."""

from typing import NamedTuple

from lightning_sampling.files.data_file import DataFile


class Listing(NamedTuple):
    root: str
    """The file, folder or pattern, spelled as the files' paths are."""
    is_folder: bool
    files: list[DataFile]
    """Sorted by path, with those that are hidden or hold no data."""
