"""The little that ranks tell each other, on a CPU group of their own."""

import weakref
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from lightning_sampling.errors import SamplingError

T = TypeVar("T")

_groups: "weakref.WeakKeyDictionary[Any, weakref.ref[Any]]" = weakref.WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_all_ranks(value: T, purpose: str, patience: timedelta) -> list[T]:
    """Every rank must call this. If one does not, that is an error and not a hang."""
    if not is_distributed():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    try:
        # Its own group, so that this can never pair up with a collective of the model's.
        group = _groups[dist.group.WORLD]() if dist.group.WORLD in _groups else None
        if group is None:
            group = dist.new_group(backend="gloo", timeout=patience)
            _groups[dist.group.WORLD] = weakref.ref(group)
        dist.monitored_barrier(group, patience)
        dist.all_gather_object(values, value, group)
    except RuntimeError as error:
        raise SamplingError(
            f"{purpose} needs every rank, but not all came within {patience.total_seconds():g} s. "
            "Call it on all ranks, and look for an earlier error on another."
        ) from error
    return values
