"""What a sampler asks a worker for, and what comes back with the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.plan.integers import Ints
from lightning_sampling.sources.lane_reader import Origins
from lightning_sampling.sources.lanes import LaneState


class Ticket(NamedTuple):
    """Lets any worker read a lane: where that stood when this iteration began."""

    lane: int
    lanes: int
    state: LaneState
    history: int
    """Changes when a checkpoint is loaded, after which a lane that a worker holds open is void."""


class Task(NamedTuple):
    """One rank's batch of one step."""

    sources: Ints
    addresses: Ints
    """For a stream, serials in its lane."""
    draws: Ints
    epoch: int = 0
    deals: Mapping[int, int] = {}
    tickets: Mapping[int, Ticket] = {}
    is_filler: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """One string of bytes pickles several times faster than three arrays."""
        return _unpack, (b"".join(own.tobytes() for own in self[:3]), *self[3:])


def _unpack(packed: bytes, *rest: Any) -> Task:
    sources, addresses, draws = np.frombuffer(packed, np.int64).reshape(3, -1)
    return Task(sources, addresses, draws, *rest)


@dataclass
class Receipt:
    """What only the worker knows of a batch: what its streams gave."""

    lanes: dict[int, LaneState] = field(default_factory=dict)
    """By source, after this batch."""
    streamed: dict[int, Origins] = field(default_factory=dict)
    """By source."""


def by_source(sources: Ints) -> dict[int, list[int]]:
    """The places in a batch that each source fills."""
    numbers = sources.tolist()
    places: dict[int, list[int]] = {source: [] for source in dict.fromkeys(numbers)}
    if len(places) == 1:
        return {numbers[0]: list(range(len(numbers)))}
    for place, source in enumerate(numbers):
        places[source].append(place)
    return places
