"""Share each source's bad-row log between ranks, and keep it in a checkpoint.

A rank that meets bad rows appends them to a shared log in the rank store. It reads the entries
before its own, and only then counts its rows. So each row is counted and reported by one rank, and
no rank waits for another's step.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

from lightning_sampling.cache.failures import Failure
from lightning_sampling.errors import warn
from lightning_sampling.rank_store import RankStore, is_distributed
from lightning_sampling.sources.bad_rows import BadRowLog, BadRows, Draw, RowKey


def open_shared_log(name: str, log: BadRowLog) -> None:
    """Give a source's log its keys in the rank store, unless it has them.

    Two modules may each have a source of this name. They are told apart by the order in which
    their loaders start, which is the same on all ranks.
    """
    if is_distributed() and not log.channel:
        log.channel = RankStore.open(f"bad_rows/{name}").prefix


def count_bad_rows(bad_rows: BadRows, failures: Sequence[Failure], epoch: int | None) -> None:
    """Count a batch's bad rows against `max_bad_rows`. In evaluation, `epoch` is None."""
    log, failed = bad_rows.log, dict[RowKey, set[Draw]]()
    for failure in failures:
        draws = failed.setdefault(bad_rows.key(failure), set())
        if epoch is not None and failure.draw is not None:
            draws.add((epoch, failure.draw))
    if any(
        row not in log.failed_draws or draws - log.failed_draws[row]
        for row, draws in failed.items()
    ):
        sync_log(log, json.dumps(_dump_rows(failed)))
    for failure in failures:
        row = bad_rows.key(failure)
        log.count(row, failure.message)
        log.add(row, failed[row])


def sync_log(log: BadRowLog, own_entry: str = "") -> bool:
    """Add the rows that ranks have shared to a log, and return whether the store answered.

    Given `own_entry`, share that first, and read only the entries before it.
    """
    if not (log.channel and is_distributed()):
        return True
    store = RankStore(log.channel)
    stop = store.append_entry(own_entry) if own_entry else store.count_entries()
    for entry in store.read_entries(log.heard, stop or 0):
        _load_rows(log, json.loads(entry))
        log.heard += 1
    if stop is None or log.heard < stop:
        warn(
            "max_bad_rows: the store of torch.distributed does not answer, so some bad rows may "
            "be known to one rank only."
        )
        return False
    return True


class BadRowLogs:
    """Save and load the bad-row logs of a module, which are given by source name."""

    def __init__(self, logs: dict[str, BadRowLog]) -> None:
        self._logs = logs

    def save(self) -> dict[str, Any]:
        """Return what a state holds of the logs, which is nothing if no bad row has been met."""
        for log in self._logs.values():
            if not sync_log(log):
                break  # Every further source would wait for the same timeout.
        # These are lists, which `torch.distributed.checkpoint` takes whole from one rank.
        saved = [
            [name, list(log.last_draw), _dump_rows(log.failed_draws)]
            for name, log in self._logs.items()
            if log.failed_draws
        ]
        return {"bad_rows": saved} if saved else {}

    def load(self, state: Mapping[str, Any]) -> None:
        """Add a state's bad rows to the logs."""
        for name, reached, rows in state.get("bad_rows", ()):
            # A source that has left the config keeps its log, since it may come back.
            log = self._logs.setdefault(name, BadRowLog(0))
            log.last_draw = max(log.last_draw, tuple(reached))
            _load_rows(log, rows)


def _dump_rows(draws_by_row: Mapping[RowKey, set[Draw]]) -> list[list[Any]]:
    """Return a flat list for each row: `[split, shard, row, epoch, draw, epoch, draw, ...]`."""
    return [[*row, *chain.from_iterable(sorted(draws_by_row[row]))] for row in sorted(draws_by_row)]


def _load_rows(log: BadRowLog, rows: Iterable[Sequence[Any]]) -> None:
    for split, shard, row, *draws in rows:
        log.add((split, shard, row), zip(draws[::2], draws[1::2], strict=True))
