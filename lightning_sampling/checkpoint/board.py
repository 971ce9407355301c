"""Where ranks post their lanes' states, so that one of them can save without asking the others.

A rank knows every lane's serial from the plan, and any earlier state of a lane leads to it. So a
checkpoint is right whatever the board holds: a later state only spares the resume some reading.
The board is the key-value store of `torch.distributed`, which needs no peer to answer.
"""

import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, zip_longest
from typing import Any

import torch.distributed as dist

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.ranks import ask_store, is_distributed, is_store_stuck
from lightning_sampling.errors import listing, printable
from lightning_sampling.streams.lanes import LaneState
from lightning_sampling.streams.position import StreamPosition

_POST_EVERY, _POST_PATIENCE, _READ_PATIENCE = 1.0, 0.1, 3.0
"""In seconds."""
_SLOTS, _KEYS_AT_ONCE = 8, 128
_MOST_BYTES = 4 << 20
"""A `TCPStore` hangs up on a client that sends it twice as much."""
_MOST_READERS = 32
"""All ranks save at once and ask one server. The checkpoint that is written is rank 0's."""

log = logging.getLogger(__name__)

_boards = Counter[int]()
"""By mixture, how many this process has used."""


@dataclass
class _History:
    """A lane's states, ever thinner towards the past, for a saver that is behind this rank.

    The n-th goes to the slot of n's lowest set bit, so each slot lasts twice as long as the last.
    """

    slots: dict[int, LaneState] = field(default_factory=dict)
    count: int = 0
    latest: LaneState | None = None

    def add(self, state: LaneState) -> None:
        self.count, self.latest = self.count + 1, state
        self.slots[min((self.count & -self.count).bit_length(), _SLOTS)] = state

    def text(self) -> str:
        """A line for each, the furthest first. The serial leads, to spare a reader the parsing."""
        states = sorted(self.slots.values(), key=lambda state: -state.end)
        lines = [f"{state.serial} {state.as_json}\n" for state in states]
        return "".join(lines[: sum(size < _MOST_BYTES for size in accumulate(map(len, lines)))])


class Board:
    """One module's, for all its loaders. `mixture` is a digest that all ranks share."""

    def __init__(self, mixture: int) -> None:
        self._mixture = mixture
        self._histories = defaultdict[str, _History](_History)
        self._unsent: set[str] = set()
        self._posted_at = -_POST_EVERY
        self._heard: dict[str, LaneState] = {}
        """What the last save used, for one that finds the store gone."""
        self._has_warned = False

    def post(self, streams: Mapping[str, StreamPosition], *, at_once: bool) -> None:
        """This rank's lanes that have moved to another window, unless it has only just posted."""
        if not (at_once or time.monotonic() >= self._posted_at + _POST_EVERY):
            return
        self._posted_at = time.monotonic()
        for name, stream in streams.items() if is_distributed() else ():
            for lane, (state, _) in stream.known.items() if stream.others else ():
                key = self._key(name, stream, lane)
                if state != self._histories[key].latest:
                    self._histories[key].add(state)
                    self._unsent.add(key)
        if self._unsent and not is_store_stuck():
            keys = list(self._unsent)
            texts = [self._histories[key].text() for key in keys]
            if ask_store(
                lambda store: [store.multi_set(keys, texts)], _POST_PATIENCE, checks=False
            ):
                self._unsent.clear()

    def freshened(self, position: Position) -> Position:
        """With the latest state of other ranks' lanes that is not ahead of their serials."""
        behind = {
            self._key(name, stream, lane): (name, lane, serial)
            for name, stream in position.streams.items()
            for lane, (state, serial) in stream.others.items()
            if state.end < serial
        }
        others = {name: dict(stream.others) for name, stream in position.streams.items()}
        posted = self._read(list(behind))
        for key, (name, lane, serial) in behind.items():
            states = [others[name][lane][0], self._heard.get(key), _before(serial, posted.get(key))]
            usable = (state for state in states if state and state.serial < serial)
            self._heard[key] = max(usable, key=lambda state: state.end)
            others[name][lane] = self._heard[key], serial
        if unheard := {f"sources.{behind[key][0]}" for key, text in posted.items() if not text}:
            self._warn(sorted(unheard))
        streams = {name: replace(at, others=others[name]) for name, at in position.streams.items()}
        return replace(position, streams=streams)

    def _read(self, keys: list[str]) -> dict[str, bytes | None]:
        def read(store: Any) -> Iterator[bytes]:
            for at in range(0, len(keys), _KEYS_AT_ONCE):
                for key in (some := keys[at : at + _KEYS_AT_ONCE]):
                    store.append(key, "")  # To get a key that is missing is to wait for it.
                yield from store.multi_get(some)

        if not (keys and is_distributed()):
            return {}
        if dist.get_rank() and dist.get_world_size() > _MOST_READERS:
            return {}
        return dict(zip_longest(keys, ask_store(read, _READ_PATIENCE)))

    def _warn(self, sources: list[str]) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                printable(
                    f"{listing(sources)}: another rank's place in the stream could not be had from "
                    "the store of torch.distributed. A resume from here is still exact, but reads "
                    "that rank's rows again from the last place known."
                )
            )

    def _key(self, name: str, stream: StreamPosition, lane: int) -> str:
        return f"{self._prefix}/{name}/{stream.lineage:x}/{lane}"

    @cached_property
    def _prefix(self) -> str:
        """Two modules may read other rows under one signature. Ranks use them in the same order."""
        _boards[self._mixture] += 1
        return f"lanes/{self._mixture:x}/{_boards[self._mixture]}"


def _before(serial: int, text: bytes | None) -> LaneState | None:
    """The furthest state in a history whose window begins before a serial."""
    lines = (line.split(maxsplit=1) for line in (text or b"").splitlines())
    states = (plain for first, plain in lines if int(first) < serial)
    return next((LaneState.from_plain(json.loads(plain)) for plain in states), None)
