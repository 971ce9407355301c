"""What one path holds."""

from collections.abc import Sequence
from typing import NamedTuple

from lightning_sampling.files.data_file import DataFile


class Listing(NamedTuple):
    root: str
    """The file, folder or pattern, spelled as the files' paths are."""
    is_folder: bool
    files: list[DataFile]
    """Sorted by path, with those that are hidden or hold no data."""
    closed: Sequence[str] = ()
    """Folders that were not entered."""


def is_hidden(name: str, root: str) -> bool:
    """As in a shell, a pattern matches a hidden file or folder only by spelling it out."""
    return name.startswith(".") and name not in root
