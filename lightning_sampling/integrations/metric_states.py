"""Finds a model's torchmetrics, and copies, restores and combines their states.

torchmetrics has no public way to set a state or to combine several, so this module uses its
private attributes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.memory import recursive_detach
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_cat

from lightning_sampling.sources.generators import is_opaque

States = dict[str, Any]
"""A metric's states by name. Each is a tensor or a list."""

_MAX_SEARCHED_ITEMS = 4096
"""How far a list or dict is searched for metrics. A longer one holds data."""


def find_metrics(holders: Iterable[object]) -> list[Metric | MetricCollection]:
    """List the metrics in some objects' attributes, also in plain containers and objects."""
    found, seen = [], set[int]()
    waiting: list[Any] = [vars(holder) for holder in holders]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind := type(value), Metric | MetricCollection):
            found.append(value)
        if issubclass(kind, dict | list | tuple):
            waiting += islice(
                dict.values(value) if issubclass(kind, dict) else value, _MAX_SEARCHED_ITEMS
            )
        elif issubclass(kind, nn.Module) or not is_opaque(kind):
            waiting.append(getattr(value, "__dict__", None))
    return found


@contextmanager
def discard_updates(find: Callable[[], list[Metric | MetricCollection]]) -> Iterator[None]:
    """Let some code update copies of the metrics' states, and put the states back afterwards.

    `find` is called again at the end, since the code may have made new metrics.
    """
    before = {id(metric): (metric, dict(vars(metric))) for metric in find()}
    for metric, _ in before.values():
        if isinstance(metric, Metric):
            vars(metric).update(copy_states(metric))
        else:
            # A collection's first update sorts its metrics into groups that share their states.
            metric._groups = {number: list(names) for number, names in metric._groups.items()}
    try:
        yield
    finally:
        for metric in find():
            if id(metric) not in before:
                metric.reset()
        for metric, attributes in before.values():
            vars(metric).clear()
            vars(metric).update(attributes)


def copy_states(metric: Metric) -> States:
    """Return a metric's states, copied so that later updates do not reach them."""
    states = {name: getattr(metric, name) for name in metric._defaults}
    return {
        name: state.detach().clone() if isinstance(state, Tensor) else list(state)
        for name, state in states.items()
    }


def set_states(metric: Metric, states: States) -> None:
    """Reset a metric, and then give it these states if they have the names of its own."""
    metric.reset()
    if states.keys() == metric._defaults.keys():
        vars(metric).update(move_states(states, metric.device), _update_count=1)
        vars(metric).update(copy_states(metric))  # Updates must not reach the caller's tensors.


def move_states(states: Any, device: torch.device | str) -> Any:
    """Return some states detached and on a device."""
    return move_data_to_device(recursive_detach(states), torch.device(device))


def is_additive(metric: Metric) -> bool:
    """Return whether updates can go on from the combined states of several ranks."""
    tensors = (name for name, default in metric._defaults.items() if isinstance(default, Tensor))
    return all(metric._reductions[name] not in (None, dim_zero_cat) for name in tensors)


def combine(metric: Metric, by_rank: Sequence[States]) -> States:
    """Reduce each tensor over the ranks as the metric says, and join each list."""
    combined: States = {}
    for name in metric._defaults:
        reduce: Any = metric._reductions[name]
        states = [of_rank[name] for of_rank in by_rank]
        if isinstance(states[0], Tensor):
            combined[name] = reduce(torch.stack(states)) if reduce else torch.stack(states)
        else:
            combined[name] = list(chain.from_iterable(states))
    return combined


def sync_through(metric: Metric, gather: Callable[[Any], list[Any]]) -> None:
    """Have a metric's next `compute` sync through a function that gathers objects from the ranks.

    The native sync needs tensors of the same number, type and dimensions on every rank. So it hangs
    where ranks have had different numbers of rows, or one has had none.
    """
    # A value that was computed within a step may count a filler, and only some ranks still have it.
    metric._computed = None
    if metric._defaults and not (metric.process_group or metric.dist_sync_fn):
        vars(metric)["_sync_dist"] = partial(_sync, metric, gather)


def sync_natively(metric: Metric) -> None:
    """Undo `sync_through`."""
    vars(metric).pop("_sync_dist", None)


def _sync(metric: Metric, gather: Callable[[Any], list[Any]], *_: Any, **__: Any) -> None:
    """Replace a metric's states by those of all ranks, as its own `_sync_dist` would."""
    own = copy_states(metric)
    lists = [name for name, state in own.items() if isinstance(state, list)]
    for name in lists:
        if own[name] and metric._reductions[name] is dim_zero_cat:
            own[name] = [dim_zero_cat(own[name])]
    by_rank = gather((metric.update_called, move_states(own, "cpu")))
    # A state may take its shape from the first update.
    updated = [states for is_updated, states in by_rank if is_updated]
    combined = combine(metric, updated or [states for _, states in by_rank])
    for name, state in combined.items():
        if name not in lists or not metric.compute_on_cpu:
            state = move_states(state, metric.device)
        reduce: Any = metric._reductions[name]
        setattr(metric, name, reduce(state) if name in lists and reduce and state else state)
