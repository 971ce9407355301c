"""Makes what `self.log` reports independent of how the rows are shared among the ranks.

Lightning assumes that every rank has as many rows as any other, and logs the same names in the same
order. If one rank logs a mean of 1.0 over three rows and another 5.0 over one row, it reports 3.0
for the step. We weigh each rank by its rows, and report 2.0.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lightning_sampling.integrations.lightning_internals import LoggedResults, Total, Totals

_NEUTRAL_VALUES = {"max": -torch.inf, "min": torch.inf}


@dataclass
class RunningBatch:
    """The batch whose step a loop is running."""

    samples: int
    is_filler: bool = False


class LoggedValues:
    """Stands between `self.log` and the results of one of a Trainer's loops.

    Args:
        count_peers: Gives the number of ranks that have the same rows, as under tensor parallelism.
    """

    def __init__(self, trainer: Trainer, results: Any, count_peers: Callable[[], float]) -> None:
        self._trainer, self._count_peers = trainer, count_peers
        self._results = LoggedResults(results, self._log, self._reduce)
        self.batch: RunningBatch | None = None
        self._weight: Any = None
        """The weight of the value that a step is logging at this moment."""

    def totals(self) -> Totals:
        """Return what this rank's steps have logged for the epoch."""
        return self._results.totals()

    def replace_with(self, totals: Totals) -> None:
        """Have Lightning report these totals, in place of what this rank's steps have logged."""
        has_metrics = any(total["metric"] for total in totals.values())
        modules = dict(self._trainer.lightning_module.named_modules()) if has_metrics else {}
        values = {}
        for key, total in totals.items():
            value = modules.get(total["metric"]) if total["metric"] else self._value_of(total)
            if value is not None:
                values[key] = value
        self._results.replace_totals(totals, values)

    def _value_of(self, total: Total) -> Tensor | None:
        """Return the number to report for a total, or None if only fillers have logged to it."""
        if not total["weight"]:
            return None
        value = total["value"] / (total["weight"] if total["reduction"] == "mean" else 1)
        dtype = torch.float64 if total["is_double"] else torch.float32
        return torch.tensor(value, dtype=dtype, device=self._trainer.strategy.root_device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        """Log a value with its batch's true size as its weight, which for a filler is 0."""
        batch = self.batch
        if batch and batch.is_filler and isinstance(value, Tensor):
            # A filler logs a neutral value, since the other ranks may be waiting to reduce it.
            reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower()
            value = value if value.is_floating_point() else value.float()
            value = torch.full_like(value, _NEUTRAL_VALUES.get(reduction, 0))
            options["batch_size"] = 0
        if batch:
            sizes = options["batch_size"], self._results.batch_size, batch.samples
            self._weight = next(size for size in sizes if size is not None)
        try:
            self._results.log(fx, name, value, options)
        finally:
            self._weight = None
        if batch and batch.is_filler:
            self._results.hide_step_values()

    def _reduce(self, value: Tensor, reduce_op: str, group: Any = None) -> Tensor:
        reduce = self._trainer.strategy.reduce
        # The mean of an integer, such as a count of rows, would be rounded down.
        value = value if value.is_floating_point() else value.float()
        if reduce_op == "mean" and self._weight is not None:
            weight = torch.as_tensor(self._weight).to(value).reshape(())
            sums = reduce(torch.stack([value * weight, weight]), group=group, reduce_op="sum")
            return sums[0] / sums[1]
        result: Tensor = reduce(value, group=group, reduce_op=reduce_op)
        return result / self._count_peers() if reduce_op == "sum" and group is None else result


def add_up(parts: Iterable[Totals]) -> Totals:
    """Join the totals of several ranks, or of several parts of an epoch, name by name."""
    joined: Totals = {}
    for totals in parts:
        for key, total in totals.items():
            total = {**total, "value": float(total["value"]), "weight": float(total["weight"])}
            if earlier := joined.get(key):
                values = torch.tensor([earlier["value"], total["value"]], dtype=torch.float64)
                # The value of a mean is its weighted sum.
                reduce = getattr(torch, total["reduction"].replace("mean", "sum"))
                weight = earlier["weight"] + total["weight"]
                total = {**earlier, "value": reduce(values).item(), "weight": weight}
            joined[key] = total
    return joined
