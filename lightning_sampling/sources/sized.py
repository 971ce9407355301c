"""A source with random access, whose samples are its rows."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import numpy as np

from lightning_sampling.plan.integers import Ints, make_key
from lightning_sampling.plan.subset import Subset
from lightning_sampling.sources.selection import Selection
from lightning_sampling.sources.source import Finish, Reading, Request, RowId, Source
from lightning_sampling.storage.rows import ArrowView


class SizedSource(Source):
    size: int

    def __init__(self, name: str, finish: Finish, selection: Selection) -> None:
        super().__init__(name, finish)
        self.selection, self.is_direct = selection, not selection.to_address
        self.size = self.rows = len(selection)

    def locate(self, numbers: Ints) -> Ints:
        return self.selection.locate(numbers)

    def reader(self) -> Callable[[Request], Reading]:
        return self._reading

    def origins(self, request: Request, receipt: Any) -> list[list[RowId]]:
        return [[(None, row)] for row in self.selection.origin_rows(request.addresses).tolist()]

    def first(self, count: int) -> Request:
        numbers = np.arange(min(count, self.size))
        return Request(self.locate(numbers), numbers)

    def example(self) -> list[tuple[Any, int]]:
        request = self.first(1)
        return [(self._read(request)[0], self.origins(request, None)[0][0][1])]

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

    def _reading(self, request: Request) -> Reading:
        return Reading(self._read(request), ((request.epoch, int(n)) for n in request.draws))

    def _read(self, request: Request) -> list[Any]:
        has_function = self.finish.transform or self.finish.collate_fn
        return self.selection.read(request.addresses, is_uniform=not has_function)
