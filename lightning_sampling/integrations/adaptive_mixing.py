"""Reweight a run from each source's training loss.

The ranks add up their losses at every optimizer step. So each holds the whole state between steps,
and saving needs no other rank. The sums stay on the device until an interval ends.
"""

from fractions import Fraction
from itertools import compress
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_sampling.adaptive.curve import FEWEST_SPANS, Span, extended, fit
from lightning_sampling.adaptive.policy import Account, Policy
from lightning_sampling.config.options import Options
from lightning_sampling.data import Data
from lightning_sampling.errors import SamplingError, brief, listing, warn
from lightning_sampling.integrations.datamodule import SamplingDataModule, core_of
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.loading.origin import Origin
from lightning_sampling.mixture.changes import weights_at
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.report.metric import checked_weights

_HOW = "Call its update(losses, origin) in training_step."
_LARGEST_WEIGHT = 10**100
"""A low temperature gives weights whose sum no float holds."""


class AdaptiveMixing(Callback):
    """Moves weight to the sources whose training loss falls fastest. See docs/adaptive.md.

    Args:
        every_n_steps: The optimizer steps of an interval. Each gives a point of every source's loss
            curve, and from the fifth point on ends with a reweight.
        warmup_steps: The first optimizer steps, whose losses are left out.
    """

    def __init__(self, *, every_n_steps: int = 100, warmup_steps: int = 500) -> None:
        given = {"every_n_steps": every_n_steps, "warmup_steps": warmup_steps}
        options = Options(given, "AdaptiveMixing", given)
        self._every, self._warmup = (
            _whole(options, "every_n_steps", 1),
            _whole(options, "warmup_steps", 0),
        )
        self._is_attached = self._is_evaluating = self._is_in_batch = False
        self._in_step: Tensor
        """As `_in_interval`, for this rank's batches since the last optimizer step."""
        self._start(step=0, samples=0)

    def _start(self, step: int, samples: int) -> None:
        self._step, self._samples, self._interval_begin = step, samples, samples
        self._has_losses, self._policy = False, Policy({})
        self._identities = dict[str, str]()
        self._curves = dict[str, list[Span]]()
        self._in_interval = torch.zeros(3, 0)
        """A column for each source, over all ranks: its weighted losses, their weights, and how
        many were not finite."""

    def update(self, losses: Tensor, origin: Origin, weights: Tensor | None = None) -> None:
        """`losses` has one number for each entry of `origin`, and `weights` such as its tokens.

        Fillers, losses that are not finite, and calls outside a training step are left out.
        """
        if not self._is_attached:
            raise SamplingError("AdaptiveMixing: is not among a Trainer's callbacks. Add it there.")
        weights = checked_weights("AdaptiveMixing", losses, origin, weights)
        if not self._is_in_batch:
            return
        if unknown := set(origin.sources) - self._identities.keys():
            raise SamplingError(
                f"AdaptiveMixing: does not train on {listing(sorted(unknown))}. Pass the origin of "
                "the Trainer's datamodule."
            )
        sums, numbers = self._in_step, {name: n for n, name in enumerate(self._identities)}
        entries = zip(origin.sources, origin.is_filler, strict=True)
        owners = torch.tensor([-1 if is_filler else numbers[name] for name, is_filler in entries])
        owners = owners.to(sums.device, non_blocking=True)
        weights = weights.detach().to(sums)
        weighted = losses.detach().to(sums) * weights
        is_finite = weighted.isfinite()
        terms = torch.stack([weighted, weights]).where(is_finite, 0)
        terms = torch.cat([terms, ~is_finite[None]]).masked_fill(weights <= 0, 0)
        # A mask, since `index_add` on a GPU sums in an order that differs from run to run.
        is_owner = owners == torch.arange(len(numbers), device=sums.device)[:, None]
        self._in_step = sums + (terms[:, None] * is_owner).sum(2)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_attached, self._is_evaluating, self._is_in_batch = True, stage != "fit", False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_evaluating = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Before any callback that may save, so that a step's checkpoint has its reweight.
        callbacks = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]
        callbacks.insert(callbacks.index(_parts(trainer)[1]) + 1, self)
        trainer.callbacks = callbacks  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, resume = _parts(trainer)
        sampler, step = resume.sampler(trainer), trainer.global_step
        sampler.steering.check_reweighting("AdaptiveMixing")
        self._global_batch = sampler.layout.global_batch
        if not 0 < self._step <= step:
            self._start(step, step * trainer.accumulate_grad_batches * self._global_batch)
        # A source that was removed or has other rows takes its losses with it.
        now = {name: terms.identity for name, terms in core_of(data).mixture.terms.sources.items()}
        if len(now) < 2:
            raise SamplingError(
                f"AdaptiveMixing: has only sources.{listing(now)} to train on. Add a source, or "
                "remove the callback."
            )
        same = {name for name, _ in now.items() & self._identities.items()}
        sums = dict(zip(self._identities, self._in_interval.T.tolist(), strict=True))
        self._curves = {name: self._curves[name] if name in same else [] for name in now}
        device = trainer.strategy.root_device
        self._in_interval = torch.tensor(
            [sums[name] if name in same else [0, 0, 0] for name in now],
            dtype=torch.float32 if device.type == "mps" else torch.float64,
            device=device,
        ).T.contiguous()
        self._identities, self._in_step = now, torch.zeros_like(self._in_interval)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_in_batch = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._is_in_batch, before, step = False, self._step, trainer.global_step
        if step == before and not trainer.is_last_batch:
            return  # A resume runs these batches again.
        of_ranks = trainer.strategy.reduce(self._in_step, reduce_op="sum")
        self._in_interval = self._in_interval + of_ranks
        self._in_step, self._step = torch.zeros_like(self._in_step), step
        self._samples += (step - before) * trainer.accumulate_grad_batches * self._global_batch
        if (step - self._warmup) // self._every > (before - self._warmup) // self._every:
            if self._end_interval(is_warm=before >= self._warmup):
                self._reweight(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._policy.updates and trainer.is_global_zero:
            has_losses = self._has_losses or self._in_interval.any()
            warn(
                f"AdaptiveMixing: has changed no weight in {self._step:,} steps. It needs the "
                f"losses of two sources in {FEWEST_SPANS} intervals of every_n_steps "
                f"({self._every:,}) after warmup_steps ({self._warmup:,}). "
                f"{'Lower those for so short a run.' if has_losses else _HOW}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "samples": self._samples,
            "interval_begin": self._interval_begin,
            "has_losses": self._has_losses,
            "identities": dict(self._identities),
            "in_interval": self._in_interval.tolist(),
            "curves": {name: list(map(list, curve)) for name, curve in self._curves.items()},
            "accounts": {name: list(account) for name, account in self._policy.accounts.items()},
            "updates": self._policy.updates,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_evaluating:
            return  # As for the data, testing an earlier checkpoint does not take the run back.
        state = state_dict
        self._step, self._samples = state["step"], state["samples"]
        self._interval_begin, self._has_losses = state["interval_begin"], state["has_losses"]
        self._identities = state["identities"]
        self._in_interval = torch.tensor(state["in_interval"], dtype=torch.float64)
        self._curves = {name: list(map(Span._make, rows)) for name, rows in state["curves"].items()}
        accounts = {name: Account(*row) for name, row in state["accounts"].items()}
        self._policy = Policy(accounts, state["updates"])

    def _end_interval(self, is_warm: bool) -> bool:
        """Gives whether a curve has grown."""
        sums, weights, not_finite = self._in_interval.tolist()
        begin, self._interval_begin = self._interval_begin, self._samples
        self._in_interval = torch.zeros_like(self._in_interval)
        if any(not_finite):
            warn(
                "AdaptiveMixing: leaves out losses that are not finite, of "
                f"{listing(compress(self._identities, not_finite))}."
            )
        elif not any(weights):
            problem = f"AdaptiveMixing: got no loss in an interval of {self._every:,} steps"
            if not self._has_losses:
                raise SamplingError(f"{problem}. {_HOW}")
            warn(f"{problem}, so the weights stay as they are.")
        self._has_losses = True
        for name, total, weight in zip(self._identities, sums, weights, strict=True):
            if weight and is_warm:
                span = Span(begin, self._samples, total / weight, weight)
                self._curves[name] = extended(self._curves[name], span)
        return is_warm and any(weights)

    def _reweight(self, trainer: Trainer) -> None:
        data, resume = _parts(trainer)
        weights = _weights_in_force(core_of(data), resume.present(trainer).cursor)
        falls = {
            name: fit(curve).fall(self._samples)
            for name, curve in self._curves.items()
            if weights[name] and len(curve) >= FEWEST_SPANS
        }
        if len(falls) > 1:
            policy = self._policy.after(weights, data.weights, falls, self._every)
            # The first rank's, since the last bit of a power differs between kinds of CPU.
            self._policy = trainer.strategy.broadcast(policy)
            data.reweight(weights | self._policy.weights)


def _weights_in_force(data: Data, cursor: Cursor) -> dict[str, float]:
    """As `reweight` takes them. Unlike the shares, they do not bear the marks of ceilings."""
    in_samples, mixture = weights_at(data.plan.course(cursor).schedule, cursor), data.mixture
    weights = {n: in_samples.get(n, 0) * mixture.worth(n) for n in mixture.terms.sources}
    excess = max(Fraction(1), max(weights.values()) / _LARGEST_WEIGHT)
    return {name: float(weight / excess) for name, weight in weights.items()}


def _parts(trainer: Trainer) -> tuple[SamplingDataModule, ExactResume]:
    data = trainer.datamodule  # type: ignore[attr-defined]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, ExactResume) and callback.module is data:
            return cast(SamplingDataModule, data), callback
    raise SamplingError(
        f"AdaptiveMixing: cannot reweight the datamodule {brief(data)}. Pass a SamplingDataModule "
        "to fit as datamodule=."
    )


def _whole(options: Options, key: str, least: int) -> int:
    if (number := options.whole(key, least)) is None:
        options.fail(key, "is not a number of steps. Give one, or leave it out.")
    return number
