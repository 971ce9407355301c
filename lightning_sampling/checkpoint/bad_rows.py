"""The ledgers of bad rows: shared between ranks, and kept in a checkpoint.

A rank that meets bad rows posts them to the store of `torch.distributed`, which numbers the posts.
It reads the earlier ones before it counts its own. So each row is counted and logged by one rank,
and no rank waits for another's step.
"""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from lightning_sampling.checkpoint.ranks import ask_store, is_distributed
from lightning_sampling.errors import warn
from lightning_sampling.sources.bad_rows import BadRows, Draw, Ledger, RowKey
from lightning_sampling.storage.failures import Failure

KEY = "bad_rows"
_PATIENCE, _POSTS_AT_ONCE = 10.0, 128

_channels = Counter[str]()
"""By a source's name, how many this process has opened."""


def open_channel(name: str, ledger: Ledger) -> None:
    """Two modules may have a source of one name. Ranks start their loaders in the same order."""
    if is_distributed() and not ledger.channel:
        _channels[name] += 1
        ledger.channel = f"bad_rows/{name}/{_channels[name]}"


def count(bad_rows: BadRows, failures: Sequence[Failure], epoch: int | None) -> None:
    """Those of one batch, as it is handed out. Only a training batch has an epoch."""
    ledger, met = bad_rows.ledger, dict[RowKey, set[Draw]]()
    for failure in failures:
        draws = met.setdefault(bad_rows.key(failure), set())
        if epoch is not None and failure.draw is not None:
            draws.add((epoch, failure.draw))
    if any(row not in ledger.met or draws - ledger.met[row] for row, draws in met.items()):
        hear(ledger, json.dumps(_to_plain(met)))
    for failure in failures:
        ledger.check(row := bad_rows.key(failure), failure.message)
        ledger.add(row, met[row])


def hear(ledger: Ledger, post: str = "") -> bool:
    """Take in what has been posted, up to this rank's post if it has one. False if that fails."""

    def exchange(store: Any) -> Iterator[Any]:
        end = store.add(ledger.channel, 1 if post else 0)
        if post:
            store.set(f"{ledger.channel}/{end - 1}", post)
        keys = [f"{ledger.channel}/{number}" for number in range(ledger.heard, end - bool(post))]
        for at in range(0, len(keys), _POSTS_AT_ONCE):
            yield from store.multi_get(keys[at : at + _POSTS_AT_ONCE])
        yield None

    if not (ledger.channel and is_distributed()):
        return True
    answers = ask_store(exchange, _PATIENCE)
    for answer in filter(None, answers):
        _add_plain(ledger, json.loads(answer))
        ledger.heard += 1
    if not (is_whole := answers[-1:] == [None]):
        warn(
            "max_bad_rows: the store of torch.distributed does not answer, so some bad rows may "
            "be known to one rank only."
        )
    return is_whole


class BadRowLogs:
    """A module's, by source."""

    def __init__(self, ledgers: dict[str, Ledger]) -> None:
        self._ledgers = ledgers

    def save(self) -> dict[str, Any]:
        """What a state has of them, which is nothing if no row has been met."""
        for ledger in self._ledgers.values():
            if not hear(ledger):
                break
        # Lists alone: `torch.distributed.checkpoint` takes those whole, from one rank.
        saved = [
            [name, list(ledger.reached), _to_plain(ledger.met)]
            for name, ledger in self._ledgers.items()
            if ledger.met
        ]
        return {KEY: saved} if saved else {}

    def load(self, state: Mapping[str, Any]) -> None:
        for name, reached, met in state.get(KEY, ()):
            # A source that has left the config may come back.
            ledger = self._ledgers.setdefault(name, Ledger(0))
            ledger.reached = max(ledger.reached, tuple(reached))
            _add_plain(ledger, met)


def _to_plain(met: Mapping[RowKey, set[Draw]]) -> list[list[Any]]:
    return [[*row, *chain.from_iterable(sorted(met[row]))] for row in sorted(met)]


def _add_plain(ledger: Ledger, met: Iterable[Sequence[Any]]) -> None:
    for split, part, row, *draws in met:
        ledger.add((split, part, row), zip(draws[::2], draws[1::2], strict=True))
