"""A source with random access, whose samples are its rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_sampling.plan.integers import Ints, below, ints, make_key
from lightning_sampling.plan.permutation import permute
from lightning_sampling.plan.sorting import Floats
from lightning_sampling.plan.subset import Subset
from lightning_sampling.sources.bad_rows import BadRows
from lightning_sampling.sources.randomness import HeldGenerators
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import (
    Entries,
    Finish,
    Reading,
    Request,
    RowId,
    Served,
    Source,
    culprits,
)
from lightning_sampling.storage.failures import BadRow, Failure, Failures, attempt, attempt_each
from lightning_sampling.storage.rows import ArrowView

Flags = NDArray[np.bool_]
Barred = Callable[[Ints, Ints], Flags]
"""Of rows and their draws: which are excluded, or have failed there."""

_MOST_CANDIDATES = 1024
"""For one draw at a time."""


class SizedSource(Source):
    size: int
    spare: "SizedSource | None" = None
    """Another partition of the same rows, whose stand-ins it takes if it has none of its own."""

    def __init__(self, name: str, finish: Finish, bad_rows: BadRows, selection: Selection) -> None:
        super().__init__(name, finish, bad_rows)
        self.whole = selection.where.removeprefix("sources.")
        self.selection, self.is_direct = selection, not selection.to_address
        self.size = self.rows = len(selection)

    def locate(self, numbers: Ints) -> Ints:
        return self.selection.locate(numbers)

    def documents(self) -> Ints:
        """For each sample, which row of the selection it is made of, or begins with."""
        return np.arange(self.size)

    def sample_rows(self) -> Ints:
        """The same, as `origin.rows` numbers them."""
        return self.selection.origin_rows(self.selection.addresses())[self.documents()]

    def settled(self, request: Request, failures: Iterable[Failure] | None) -> Request:
        failed = {(failure.row, failure.draw) for failure in failures or ()}
        asks_ledger = failures is None and bool(self.bad_rows.ledger.met)
        if not (len(self.excluded) or failed or asks_ledger):
            return request

        def has_failed(row: int, draw: int) -> bool:
            if asks_ledger:
                return self.bad_rows.fails(row, (request.epoch, draw))
            return (row, draw) in failed

        def barred(rows: Ints, draws: Ints) -> Flags:
            flags = self.excluded.searchsorted(rows) < self.excluded.searchsorted(rows, "right")
            if failed or asks_ledger:
                flags |= np.fromiter(map(has_failed, rows.tolist(), draws.tolist()), bool)
            return flags

        if (lost := self._are_lost(request, barred)).any():
            addresses, room = request.addresses.copy(), self._room(request.addresses[lost])
            addresses[lost] = self._stand_ins(request.only(lost), barred, failures, room)
            stand_ins = frozenset(request.draws[lost].tolist())
            request = request._replace(addresses=addresses, stand_ins=stand_ins)
        return request._replace(padded=self._padded(request, barred))

    def server(self, seed: int) -> Callable[[Request], Served]:
        serve, dataset = self._server(seed), self.selection.rows.custom_dataset
        if dataset is None:
            return serve
        held = HeldGenerators(dataset)

        def serve_seeded(request: Request) -> Served:
            # No other batch of the epoch, on any rank, begins with this draw.
            key = make_key(seed, "dataset", self.name, request.epoch, int(request.draws[0]))
            return held.call(key, serve, request)

        return serve_seeded

    def _server(self, seed: int) -> Callable[[Request], Served]:
        finish = self.finish
        if self.bad_rows.limit or finish.changes_rows or finish.fields or finish.collate_fn:
            return super().server(seed)
        return lambda request: Served(self._read_for_batch(self.settled(request, ())), None)

    def reader(self) -> Callable[[Request], Reading]:
        return self._reading

    def origins(self, request: Request, receipt: Any) -> list[list[RowId]]:
        return [[(None, row)] for row in self.selection.origin_rows(request.addresses).tolist()]

    def first(self, count: int) -> Request:
        numbers = np.arange(min(count, self.size))
        return Request(self.locate(numbers), numbers)

    def signature(self, loaded_rows: int | None) -> dict[str, Any]:
        selection = self.selection
        probes = selection.origin_rows(selection.locate(np.arange(64) * (len(selection) - 1) // 63))
        selected = f"{make_key(*probes.tolist()):x}"
        return {"rows": loaded_rows, "training rows": len(selection), "selection": selected}

    def subsets(self) -> tuple[tuple[int, int, int, bool], ...] | None:
        steps = self.selection.to_address
        if self.selection.to_origin or not all(isinstance(step, Subset) for step in steps):
            return None
        return tuple(astuple(step) for step in steps if isinstance(step, Subset))

    @property
    def arrow(self) -> ArrowView | None:
        return self.selection.rows.arrow

    def by_option(self) -> dict[str, Any]:
        return super().by_option() | {"dataset": self.selection}

    def _first_values(self, count: int) -> Iterator[tuple[Any, int]]:
        first = self.first(count)
        for index in range(len(first.draws)):
            request = self.settled(first.only([index]), ())
            values = attempt(self._read, request)
            row = self.origins(request, None)[0][0][1]
            yield values if isinstance(values, BadRow) else values[0], row

    def _reading(self, request: Request) -> Reading:
        return Reading(self._read(request), _seeds(request))

    def _read_for_batch(self, request: Request) -> list[Any]:
        """Values that only our own collation will see, and so may be in any form that it takes."""
        return self._read(request)

    def _read(self, request: Request) -> list[Any]:
        has_function = self.finish.transforms or self.finish.collate_fn
        return self.selection.read(request.addresses, is_uniform=not has_function)

    def _are_lost(self, request: Request, barred: Barred) -> Flags:
        """Which samples have nothing left to train on."""
        return barred(self.selection.origin_rows(request.addresses), request.draws)

    def _padded(self, request: Request, barred: Barred) -> Mapping[int, Entries]:
        return {}

    def _stand_ins(
        self, lost: Request, barred: Barred, failures: Iterable[Failure] | None, room: Floats | None
    ) -> Ints:
        """Each draw goes round the epoch's permutation of all samples, from a place of its own, to
        the first that will do. So to bar another row moves no stand-in but that row."""
        key, size = make_key("stand-in", self.name, lost.epoch), self.size
        addresses, waiting, begin = lost.addresses.copy(), np.arange(len(lost.draws)), 0
        most = room
        while len(waiting):
            if begin == size and most is not None and self.lengths:
                # All that are short enough have failed.
                longer = self.lengths.values[self.lengths.values > most[waiting].min()]
                begin, most = 0, np.maximum(1.25 * most, longer.min()) if len(longer) else None
            if begin == size and (spare := self.spare):
                addresses[waiting] = spare._stand_ins(
                    lost.only(waiting),
                    lambda rows, draws: barred(rows, draws) | np.isin(rows, spare.excluded),
                    failures,
                    None if room is None else room[waiting],
                )
                break
            if begin == size:
                raise self._without_stand_in(failures or ())
            steps = np.arange(begin, min(begin + min(begin + 1, _MOST_CANDIDATES), size))
            draws = lost.draws[waiting]
            places = (below(size, key, draws)[:, None] + steps) % size
            candidates = self.locate(numbers := permute(places.ravel(), size, key))
            request = lost._replace(addresses=candidates, draws=draws.repeat(len(steps)))
            will_do = ~self._are_lost(request, barred).reshape(places.shape)
            if most is not None and self.lengths:
                will_do &= self.lengths.values[numbers].reshape(places.shape) <= most[waiting, None]
            found = will_do.any(axis=1)
            addresses[waiting[found]] = candidates.reshape(places.shape)[
                found, will_do[found].argmax(axis=1)
            ]
            waiting, begin = waiting[~found], begin + len(steps)
        return addresses

    def _room(self, addresses: Ints) -> Floats | None:
        """How long their stand-ins may be, since their batches are planned already."""
        if self.lengths is None:
            return None
        numbers = [
            bisect_left(range(self.size), at, key=self._address) for at in addresses.tolist()
        ]
        return np.maximum(self.lengths.values[numbers], self.lengths.short)

    def _address(self, number: int) -> int:
        return int(self.locate(ints([number]))[0])

    def _tolerant_server(self, seed: int) -> Callable[[Request], Served]:
        def serve(request: Request) -> Served:
            values = self._attempted(self.settled(request, ()), seed)
            failures = self.bad_rows.new_failures()
            for index, value in enumerate(values):
                if isinstance(value, BadRow):
                    values[index] = self._mended(request.only([index]), value, failures, seed)
            return Served(values, None, list(failures))

        return serve

    def _attempted(self, request: Request, seed: int) -> list[Any]:
        values = attempt_each(lambda some: self._read(request.only(some)), len(request.draws))
        return self.finished(request, Reading(values, _seeds(request)), seed, goes_on=True)

    def _mended(self, drawn: Request, value: Any, failures: Failures, seed: int) -> Any:
        """For one draw that has failed: bar the rows at fault, until what is left can be read."""
        (draw,) = drawn.draws.tolist()

        def with_padding(request: Request, entries: Entries) -> Any:
            return self._attempted(request._replace(padded={draw: entries}), seed)[0]

        request = self.settled(drawn, ())
        while isinstance(value, BadRow):
            rows = [row for _, row in self.origins(request._replace(padded={}), None)[0]]
            padded = request.padded.get(draw, frozenset())
            for row, bad in culprits(rows, padded, value, partial(with_padding, request)).items():
                failures.notes(bad, row, draw=draw)
            request = self.settled(drawn, failures)
            (value,) = self._attempted(request, seed)
        return value


def _seeds(request: Request) -> Iterator[tuple[int, ...]]:
    """A stand-in has its own, or random numbers that failed one row could fail every other."""
    for draw, address in zip(request.draws.tolist(), request.addresses.tolist(), strict=True):
        yield (request.epoch, draw, address) if draw in request.stand_ins else (request.epoch, draw)
