"""What kind of thing a user's `dataset` is."""

import os
from collections.abc import Iterable, Iterator, Mapping

from lightning_sampling.config.options import is_target
from lightning_sampling.errors import SamplingError, brief


def is_stream(dataset: object) -> bool:
    """Iterable datasets inherit a `__getitem__` that does not work, so the name decides first."""
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return True
    return not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def is_split_mapping(dataset: object) -> bool:
    return isinstance(dataset, Mapping) and not is_target(dataset)


def check_dataset(dataset: object, where: str) -> None:
    if isinstance(dataset, Iterator) and iter(dataset) is dataset:
        raise SamplingError(
            f"{where}: {brief(dataset)} can be read only once, and training reads it many times. "
            "Give an object whose __iter__ starts anew."
        )
    is_text = isinstance(dataset, str | bytes | os.PathLike)
    if (
        is_text
        or is_split_mapping(dataset)
        or (is_stream(dataset) and not isinstance(dataset, Iterable))
    ):
        raise SamplingError(
            f"{where}: {brief(dataset)} is not a dataset. Give an object with __len__ and "
            "__getitem__, an iterable or a _target_ config; for files or a Hub name, use path."
        )
