"""What a sampler asks a worker for, and what comes back with the batch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from lightning_sampling.plan.integers import Ints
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


@dataclass
class Receipt:
    task: Task
    lanes: dict[int, LaneState] = field(default_factory=dict)
    """By source, after this batch."""
    streamed: dict[int, list[tuple[str, int]]] = field(default_factory=dict)
    """By place in the batch, the file and row of what a stream gave."""


def by_source(sources: Ints) -> dict[int, list[int]]:
    """The places in a batch that each source fills."""
    places: dict[int, list[int]] = {}
    for place, source in enumerate(sources.tolist()):
        places.setdefault(source, []).append(place)
    return places
