"""Share the states of stream lanes between ranks, so that any rank can save without the others.

A rank knows every lane's offset from the order, and a resume can read forward to that offset from
any earlier state of the lane. So a checkpoint is exact whatever has been shared. A later state only
spares the resume some reading.
"""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, zip_longest

import torch.distributed as dist

from lightning_sampling.errors import escape_controls, join_names
from lightning_sampling.rank_store import RankStore, is_distributed
from lightning_sampling.state.position import Position
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition

# These are in seconds.
_POST_INTERVAL = 1.0
_POST_TIMEOUT = 0.1
_READ_TIMEOUT = 3.0

_SLOTS = 8
_MAX_BYTES = 4 << 20
"""The limit for one lane's value. A `TCPStore` hangs up on a client that sends twice as much."""
_MAX_READING_RANKS = 32
"""With more ranks than this only rank 0 reads, whose state is the one that is written to disk. All
ranks save at once, and they would all be asking one server."""

log = logging.getLogger(__name__)


@dataclass
class _RecentStates:
    """A few of a lane's states, sparser towards the past, for a saving rank that lags this one.

    The n-th state goes to the slot of n's lowest set bit, so each slot keeps a state twice as long
    as the slot before it.
    """

    slots: dict[int, LaneState] = field(default_factory=dict)
    count: int = 0
    latest: LaneState | None = None

    def add(self, state: LaneState) -> None:
        self.count, self.latest = self.count + 1, state
        self.slots[min((self.count & -self.count).bit_length(), _SLOTS)] = state

    def to_text(self) -> str:
        """Return a line for each state, furthest first, for as many as the store accepts.

        A line begins with its state's offset, so that a reader parses only the one that it needs.
        """
        states = sorted(self.slots.values(), key=lambda state: -state.end)
        lines = [f"{state.offset} {state.as_json}\n" for state in states]
        fitting = sum(size < _MAX_BYTES for size in accumulate(map(len, lines)))
        return "".join(lines[:fitting])


class SharedLanes:
    """The lane states that ranks share for one module, over all of its loaders."""

    def __init__(self, mixture_digest: int) -> None:
        self._mixture_digest = mixture_digest
        self._own = defaultdict[str, _RecentStates](_RecentStates)
        self._unsent: set[str] = set()
        self._posted_at = -_POST_INTERVAL
        self._last_read: dict[str, LaneState] = {}
        """The states that the last save used, for a later save that finds the store gone."""
        self._has_warned = False

    def post(self, streams: Mapping[str, StreamPosition], *, at_once: bool) -> None:
        """Share this rank's lane states that have changed: now, or at most once a second."""
        if not (at_once or time.monotonic() >= self._posted_at + _POST_INTERVAL):
            return
        self._posted_at = time.monotonic()
        if not is_distributed():
            return
        for name, stream in streams.items():
            for lane in stream.own or ():
                key, state = _make_lane_key(name, stream, lane), stream.states[lane]
                if state != self._own[key].latest:
                    self._own[key].add(state)
                    self._unsent.add(key)
        if self._unsent:
            texts = {key: self._own[key].to_text() for key in self._unsent}
            if RankStore(self._prefix, _POST_TIMEOUT).write(texts):
                self._unsent.clear()

    def with_latest_states(self, position: Position) -> Position:
        """Return a position in which other ranks' lanes have their latest usable states.

        A state is usable if its window begins before the lane's offset in this position.
        """
        outdated = {
            _make_lane_key(name, stream, lane): (name, lane, int(stream.offsets[lane]))
            for name, stream in position.streams.items()
            for lane in stream.others
            if stream.states[lane].end < stream.offsets[lane]
        }
        states = {name: dict(stream.states) for name, stream in position.streams.items()}
        posted = self._read(list(outdated))
        for key, (name, lane, offset) in outdated.items():
            newly_read = _find_state_before(offset, posted.get(key) or "")
            candidates = states[name][lane], self._last_read.get(key), newly_read
            usable = (state for state in candidates if state and state.offset < offset)
            states[name][lane] = self._last_read[key] = max(usable, key=lambda state: state.end)
        if missing := {f"sources.{outdated[key][0]}" for key, text in posted.items() if not text}:
            self._warn_once(sorted(missing))
        streams = {
            name: replace(stream, states=states[name]) for name, stream in position.streams.items()
        }
        return replace(position, streams=streams)

    def _read(self, keys: list[str]) -> dict[str, str | None]:
        """Return what is posted under each key, or an empty dict if this rank is not to read."""
        if not (keys and is_distributed()):
            return {}
        if dist.get_rank() > 0 and dist.get_world_size() > _MAX_READING_RANKS:
            return {}
        return dict(zip_longest(keys, RankStore(self._prefix, _READ_TIMEOUT).read(keys)))

    def _warn_once(self, sources: list[str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                escape_controls(
                    f"{join_names(sources)}: another rank's place in the stream could not be had "
                    "from the store of torch.distributed. A resume from here is still exact, but "
                    "reads that rank's rows again from the last place known."
                )
            )

    @cached_property
    def _prefix(self) -> str:
        """The prefix of this module's keys.

        Two modules with one signature may still read other rows. They are told apart by the order
        in which they are first used, which is the same on all ranks.
        """
        return RankStore.open(f"lanes/{self._mixture_digest:x}").prefix


def _make_lane_key(name: str, stream: StreamPosition, lane: int) -> str:
    return f"{name}/{stream.generation:x}/{lane}"


def _find_state_before(offset: int, text: str) -> LaneState | None:
    """Return the furthest state in a lane's posted text whose window begins before an offset."""
    for line in text.splitlines():
        start, state = line.split(maxsplit=1)
        if int(start) < offset:
            return LaneState.from_plain(json.loads(state))
    return None
