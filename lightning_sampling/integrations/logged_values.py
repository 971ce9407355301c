"""Make what `self.log` reports independent of how the rows are shared among ranks.

Lightning takes each rank to have as many rows as any other, and to log the same names in the same
order. This module leans on the private layout of its collection of results.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
from lightning.pytorch import Trainer
from torch import Tensor

_NEUTRAL = {"max": -torch.inf, "min": torch.inf}
_OPTIONS = "prog_bar", "logger", "on_step", "add_dataloader_idx"
_ALL_RANKS = "all ranks"
"""The hook under whose name the values of all ranks are filed."""


class Total(TypedDict):
    """What the steps of an epoch have logged under one name."""

    name: str
    options: dict[str, Any]
    metric: str | None
    """The model's attribute, if a torchmetrics object was logged. The rest then says nothing."""
    reduction: str
    value: Any
    weight: Any
    """These two stay tensors until `add_up`, since reading one waits for its device."""
    is_double: bool


Totals = dict[str, Total]
"""By Lightning's key."""


@dataclass
class Step:
    """The batch that a loop is running."""

    samples: int
    is_filler: bool = False


class LoggedValues:
    """Stands between `self.log` and the results of one of a Trainer's loops.

    Args:
        peers: Gives the number of ranks that have the same rows, as under tensor parallelism.
    """

    def __init__(self, trainer: Trainer, results: Any, peers: Callable[[], float]) -> None:
        self._trainer, self._results, self._peers = trainer, results, peers
        self.step: Step | None = None
        self._weight: Any = None
        """That of the value which is being logged in a step."""
        results.log = self._log
        for item in results.values():
            item.meta.sync = replace(item.meta.sync, fn=self._reduce)

    def totals(self) -> Totals:
        """Return what this rank's steps have logged for the epoch."""
        return {key: _total_of(item) for key, item in self._items()}

    def replace_with(self, totals: Totals) -> None:
        """Have Lightning report these totals, in place of what this rank's steps have logged."""
        results, model = self._results, self._trainer.lightning_module
        metrics = dict(model.named_modules()) if any(t["metric"] for t in totals.values()) else {}
        # A metric that this rank has logged stays, and syncs itself.
        kept = {key for key, item in self._items() if not item.is_tensor}
        for _, item in self._items():
            if item.is_tensor:
                item.reset()
        for key in [key for key in results if key.startswith(_ALL_RANKS)]:
            del results[key]
        for key, total in totals.items():
            value = metrics.get(total["metric"]) if total["metric"] else self._value_of(total)
            if key not in kept and value is not None:
                # It is synced by a function that does nothing, so that Lightning does not warn.
                options = total["options"] | {"reduce_fx": "sum", "sync_dist": True}
                type(results).log(results, f"{_ALL_RANKS} {key}", total["name"], value, **options)

    def _value_of(self, total: Total) -> Tensor | None:
        if not total["weight"]:
            return None
        value = total["value"] / (total["weight"] if total["reduction"] == "mean" else 1)
        dtype = torch.float64 if total["is_double"] else torch.float32
        return torch.tensor(value, dtype=dtype, device=self._trainer.strategy.root_device)

    def _items(self) -> list[tuple[str, Any]]:
        return [
            (key, item)
            for key, item in self._results.valid_items()
            if item.meta.on_epoch and _is_of_steps(item.meta.fx)
            if not item.meta.sync.rank_zero_only and item.meta.sync.group is None
        ]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _log(self, fx: str, name: str, value: Any, **options: Any) -> None:
        results, step = self._results, self.step
        if step and step.is_filler and isinstance(value, Tensor):
            # It is logged all the same, since the other ranks may be waiting to reduce it.
            reduction = getattr(options["reduce_fx"], "__name__", options["reduce_fx"]).lower()
            value = value if value.is_floating_point() else value.float()
            value = torch.full_like(value, _NEUTRAL.get(reduction, 0))
            options["batch_size"] = 0
        if step:
            weights = options["batch_size"], results.batch_size, step.samples
            self._weight = next(weight for weight in weights if weight is not None)
        try:
            type(results).log(results, fx, name, value, **options | {"sync_dist_fn": self._reduce})
        finally:
            self._weight = None
        if step and step.is_filler:
            for item in results.values():
                if not (item.is_tensor and item.meta.sync.should):
                    item._forward_cache = None  # The logger gets no value for this step.

    def _reduce(self, value: Tensor, reduce_op: str, group: Any = None) -> Tensor:
        reduce = self._trainer.strategy.reduce
        # The mean of a count of rows would be rounded down.
        value = value if value.is_floating_point() else value.float()
        if reduce_op == "mean" and self._weight is not None:
            weight = torch.as_tensor(self._weight).to(value).reshape(())
            sums = reduce(torch.stack([value * weight, weight]), group=group, reduce_op="sum")
            return sums[0] / sums[1]
        result: Tensor = reduce(value, group=group, reduce_op=reduce_op)
        return result / self._peers() if reduce_op == "sum" and group is None else result


def add_up(by_rank: Iterable[Totals]) -> Totals:
    """Join the totals of several ranks, or of several parts of an epoch, name by name."""
    joined: Totals = {}
    for totals in by_rank:
        for key, total in totals.items():
            total = {**total, "value": float(total["value"]), "weight": float(total["weight"])}
            if earlier := joined.get(key):
                values = torch.tensor([earlier["value"], total["value"]], dtype=torch.float64)
                reduce = getattr(torch, total["reduction"].replace("mean", "sum"))
                weight = earlier["weight"] + total["weight"]
                total = {**earlier, "value": reduce(values).item(), "weight": weight}
            joined[key] = total
    return joined


def _is_of_steps(hook: str) -> bool:
    is_at_edge = hook.partition(".")[0].endswith(("_start", "_end")) and "_batch_" not in hook
    return not (is_at_edge or hook.startswith(_ALL_RANKS))


def _total_of(item: Any) -> Total:
    meta, is_mean = item.meta, item.is_tensor and item.meta.is_mean_reduction
    return {
        "name": meta.name,
        "options": {option: getattr(meta, option) for option in _OPTIONS},
        "metric": None if item.is_tensor else meta.metric_attribute,
        "reduction": meta.reduce_fx.__name__,
        "value": item.value.detach() if item.is_tensor else 0.0,
        "weight": item.cumulated_batch_size if is_mean else float(item.is_tensor),
        "is_double": item.is_tensor and item.value.dtype == torch.float64,
    }
