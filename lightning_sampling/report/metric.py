"""Average a value for each source, exactly over all ranks, as a torchmetrics metric."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.loader.origin import Origin, names_of

OVERALL = "overall"


class SourceMean(Metric):
    """A torchmetrics metric that gives the mean of your values for each source, and `overall`.

    Examples:
        >>> metric = SourceMean(["code", "prose"])
        >>> origin = Origin(["code", "prose", "prose"], [7, 0, 0], [False, False, True])
        >>> metric.update(torch.tensor([1.0, 4.0, 4.0]), origin, weights=torch.tensor([2, 1, 1]))
        >>> {name: mean.item() for name, mean in metric.compute().items()}
        {'code': 1.0, 'prose': 4.0, 'overall': 2.0}

    It leaves out the samples that `origin.is_filler` marks. A source with no samples since the last
    reset is left out of the result.

    Args:
        sources: The names to report, such as `data.source_names`. The name of a group or of a
            partitioned source stands for all that it holds together.
        prefix: A text to put before every key of the result, such as `val_loss/`.
        **options: The arguments of any torchmetrics `Metric`.
    """

    full_state_update = False
    is_differentiable = False
    sums: Tensor
    weights: Tensor
    doubled: Tensor
    """The sum and the weight of the values that count for a source and also for what holds it. They
    are subtracted from `overall`, which would otherwise have them more than once."""

    def __init__(self, sources: Iterable[str], prefix: str = "", **options: Any) -> None:
        super().__init__(**options)
        self._numbers = {name: number for number, name in enumerate(sorted(set(sources)))}
        self._prefix = prefix
        if OVERALL in self._numbers:
            raise SamplingError(
                f"SourceMean: {OVERALL!r} is its key for all sources. Rename that one."
            )
        # Single precision would stop counting tokens at 2**24, but Apple's GPUs have no other.
        dtype = torch.float32 if torch.backends.mps.is_available() else torch.float64
        for name in ("sums", "weights"):
            self.add_state(name, torch.zeros(len(self._numbers), dtype=dtype), dist_reduce_fx="sum")
        self.add_state("doubled", torch.zeros(2, dtype=dtype), dist_reduce_fx="sum")

    def update(self, values: Tensor, origin: Origin, weights: Tensor | None = None) -> None:
        """Add the values of one batch.

        Args:
            values: One number for each entry of `origin`, such as a loss with `reduction="none"`.
            origin: The batch's `data.origin`.
            weights: How much each value counts, such as its tokens. By default all count once.

        Examples:
            >>> SourceMean(["web"]).update(torch.tensor([0.5]), Origin(["web"], [7], [False]))
        """
        weights = check_weights("SourceMean", values, origin, weights)
        known, device = self._numbers, self.sums.device
        # An entry counts for its own source, its parent and its groups, where they are known.
        slots = {
            name: [known[each] for each in names_of(origin, name) if each in known]
            for name in set(origin.sources)
        }
        if unknown := [name for name in sorted(slots) if not slots[name]]:
            raise SamplingError(
                f"SourceMean: was not told of {join_names(unknown)}. Pass data.source_names."
            )
        pairs = [(at, number) for at, name in enumerate(origin.sources) for number in slots[name]]
        entries, numbers = torch.tensor(pairs, dtype=torch.long, device=device).reshape(-1, 2).T
        is_filler = torch.tensor(origin.is_filler, device=device)
        weights = weights.detach().to(self.sums).masked_fill(is_filler, 0)
        # A value with no weight may be NaN, as the mean loss over no tokens is.
        weighted = torch.where(weights != 0, values.detach().to(self.sums) * weights, 0)
        self.sums = self.sums.index_add(0, numbers, weighted[entries])
        self.weights = self.weights.index_add(0, numbers, weights[entries])
        if again := [at for at, name in enumerate(origin.sources) for _ in slots[name][1:]]:
            self.doubled = self.doubled + torch.stack([weighted[again], weights[again]]).sum(1)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Follow the model's device but not its precision, in which sums would soon stall."""
        device = fn(torch.empty(0, device=self.sums.device)).device
        return super()._apply(lambda tensor: tensor.to(device), *args, **kwargs)

    def compute(self) -> dict[str, Tensor]:
        """Return the means by source name, and the mean over all sources as `overall`.

        Examples:
            >>> metric = SourceMean(["web"], prefix="loss/")
            >>> metric.update(torch.tensor([0.5]), Origin(["web"], [7], [False]))
            >>> metric.compute()
            {'loss/web': tensor(0.5000), 'loss/overall': tensor(0.5000)}
        """
        sums = torch.cat([self.sums, self.sums.sum() - self.doubled[:1]])
        weights = torch.cat([self.weights, self.weights.sum() - self.doubled[1:]])
        columns = zip(
            [*self._numbers, OVERALL], (sums / weights).float(), weights.tolist(), strict=True
        )
        return {self._prefix + name: mean for name, mean, weight in columns if weight}


def check_weights(caller: str, values: Tensor, origin: Origin, weights: Tensor | None) -> Tensor:
    """Return the weights, which default to ones. Raise unless both tensors match the origin."""
    weights = torch.ones_like(values) if weights is None else weights
    if values.shape != (len(origin),) or weights.shape != values.shape:
        raise SamplingError(
            f"{caller}: values of shape {tuple(values.shape)} and weights of shape "
            f"{tuple(weights.shape)} do not match an origin of {len(origin)}. Give one number "
            "for each entry, such as a loss with reduction='none'."
        )
    return weights
