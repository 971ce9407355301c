"""Reweights a run from each source's training loss.

The ranks add up their losses at every optimizer step. So each holds the whole state between steps,
and saving needs no other rank. The sums stay on the device until an interval ends.
"""

from collections.abc import Mapping
from fractions import Fraction
from itertools import compress
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_sampling.adaptive.curve import MIN_SPANS, Span, extend_curve, fit
from lightning_sampling.adaptive.policy import Policy, SourceWeights
from lightning_sampling.config.options import Options
from lightning_sampling.errors import SamplingError, join_names, short_repr, warn
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.datamodule import SamplingDataModule, core_of
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.loader.origin import Origin
from lightning_sampling.mixture.changes import weights_at
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.report.metric import check_weights

_HOW_TO_UPDATE = "Call its update(losses, origin) in training_step."
_LARGEST_WEIGHT = 10**100
"""Weights are scaled down to this, since a low temperature can make their sum overflow."""


class AdaptiveMixing(Callback):
    """A callback that moves weight to the sources whose training loss falls fastest.

    Call its `update` in each `training_step`, with a loss for each entry of the batch's origin.
    It follows Adaptive Data Optimization (ADO, arXiv 2410.11820), and needs no validation data:

    1. Each source's losses are fitted to `E + B * n**-a`, where `n` counts all samples so far.
    2. Its score is its starting share, times the square root of its share over about the last ten
       steps, times how steeply that curve now falls.
    3. The scores give target shares. Each is at least the smaller of 1% and a tenth of the source's
       starting share.
    4. Each new share is 0.1 times that target, plus 0.9 times the mean of all targets so far.

    Unlike ADO, it moves the shares only once in an interval, and puts no lower bound on `E`.
    A weight from the config, a stage or your own `reweight` becomes the source's starting weight.
    A source of weight 0 stays off, and `fraction` and `max_samples` remain ceilings. All ranks get
    the same weights, for one small all-reduce a step, and a resume equals the unbroken run.

    Args:
        every_n_steps: The optimizer steps of an interval. Each gives a point of every source's loss
            curve, and from the fifth point on ends with a reweight.
        warmup_steps: The first optimizer steps, whose losses are left out.

    Examples:
        >>> class Model(LightningModule):
        ...     def configure_callbacks(self):
        ...         self.adaptive = AdaptiveMixing(every_n_steps=50, warmup_steps=100)
        ...         return self.adaptive
        ...
        ...     def training_step(self, batch):
        ...         losses = (self(batch["x"]) - batch["y"]).square()
        ...         self.adaptive.update(losses, self.trainer.datamodule.origin)
        ...         return losses.mean()
    """

    def __init__(self, *, every_n_steps: int = 100, warmup_steps: int = 500) -> None:
        given = {"every_n_steps": every_n_steps, "warmup_steps": warmup_steps}
        options = Options(given, "AdaptiveMixing", given)
        self._every = _read_steps(options, "every_n_steps", least=1)
        self._warmup = _read_steps(options, "warmup_steps", least=0)
        self._is_attached = self._is_evaluating = self._is_in_batch = False
        self._step_sums: Tensor
        """The same sums as `_interval_sums`, of this rank's batches in the running step."""
        self._restart(step=0, samples=0)

    def _restart(self, step: int, samples: int) -> None:
        """Forget all losses, and start counting at this optimizer step and number of samples."""
        self._step, self._samples, self._interval_begin = step, samples, samples
        self._has_losses, self._policy = False, Policy({})
        self._identities = dict[str, str]()
        self._curves = dict[str, list[Span]]()
        self._interval_sums = torch.zeros(3, 0)
        """The interval's sums over all ranks. Each source has a column, with its weighted losses,
        their weights, and the number of losses that were not finite."""

    def update(self, losses: Tensor, origin: Origin, weights: Tensor | None = None) -> None:
        """Add a training batch's losses. Call this in every `training_step`.

        It leaves out the entries that `origin.is_filler` marks, losses that are not finite, and
        calls outside a training step.

        Args:
            losses: One loss for each entry of `origin`.
            origin: The batch's `data.origin`.
            weights: How much each loss counts, such as its tokens. By default all count once.

        Examples:
            ```python
            losses, tokens = batch.document_losses(logits)
            self.adaptive.update(losses, self.trainer.datamodule.origin, tokens)
            ```
        """
        if not self._is_attached:
            raise SamplingError("AdaptiveMixing: is not among a Trainer's callbacks. Add it there.")
        weights = check_weights("AdaptiveMixing", losses, origin, weights)
        if not self._is_in_batch:
            return
        if unknown := set(origin.sources) - self._identities.keys():
            raise SamplingError(
                f"AdaptiveMixing: does not train on {join_names(sorted(unknown))}. Pass the origin "
                "of the Trainer's datamodule."
            )
        sums, numbers = self._step_sums, {name: n for n, name in enumerate(self._identities)}
        entries = zip(origin.sources, origin.is_filler, strict=True)
        owners = torch.tensor([-1 if is_filler else numbers[name] for name, is_filler in entries])
        owners = owners.to(sums.device, non_blocking=True)
        weights = weights.detach().to(sums)
        weighted = losses.detach().to(sums) * weights
        is_finite = weighted.isfinite()
        terms = torch.stack([weighted, weights]).where(is_finite, 0)
        terms = torch.cat([terms, ~is_finite[None]]).masked_fill(weights <= 0, 0)
        # We sum through a mask, since `index_add` on a GPU adds in an order that is not repeatable.
        is_owner = owners == torch.arange(len(numbers), device=sums.device)[:, None]
        self._step_sums = sums + (terms[:, None] * is_owner).sum(2)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_attached, self._is_evaluating, self._is_in_batch = True, stage != "fit", False

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._is_evaluating = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This goes before any callback that may save, so that a step's checkpoint has its reweight.
        _, resume = _find_module(trainer)
        callbacks = [other for other in internals.callbacks_of(trainer) if other is not self]
        callbacks.insert(callbacks.index(resume) + 1, self)
        internals.set_callbacks(trainer, callbacks)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data, resume = _find_module(trainer)
        steering, step = resume.steering(), trainer.global_step
        steering.check_reweighting("AdaptiveMixing")
        if not 0 < self._step <= step:
            self._restart(step, step * _count_step_samples(trainer))
        # A source that was removed or has other rows takes its losses with it.
        now = {name: spec.identity for name, spec in core_of(data).mixture.spec.sources.items()}
        if len(now) < 2:
            raise SamplingError(
                f"AdaptiveMixing: has only sources.{join_names(now)} to train on. Add a source, or "
                "remove the callback."
            )
        same = {name for name, _ in now.items() & self._identities.items()}
        sums = dict(zip(self._identities, self._interval_sums.T.tolist(), strict=True))
        self._curves = {name: self._curves[name] if name in same else [] for name in now}
        device = trainer.strategy.root_device
        self._interval_sums = torch.tensor(
            [sums[name] if name in same else [0, 0, 0] for name in now],
            dtype=torch.float32 if device.type == "mps" else torch.float64,
            device=device,
        ).T.contiguous()
        self._identities, self._step_sums = now, torch.zeros_like(self._interval_sums)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._is_in_batch = True

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._is_in_batch, before, step = False, self._step, trainer.global_step
        if step == before and not trainer.is_last_batch:
            return  # A resume runs these batches again.
        of_ranks = trainer.strategy.reduce(self._step_sums, reduce_op="sum")
        self._interval_sums = self._interval_sums + of_ranks
        self._step_sums, self._step = torch.zeros_like(self._step_sums), step
        self._samples += (step - before) * _count_step_samples(trainer)
        if (step - self._warmup) // self._every > (before - self._warmup) // self._every:
            if self._end_interval(is_warm=before >= self._warmup):
                self._reweight(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._policy.updates and trainer.is_global_zero:
            has_losses = self._has_losses or self._interval_sums.any()
            warn(
                f"AdaptiveMixing: has changed no weight in {self._step:,} steps. It needs the "
                f"losses of two sources in {MIN_SPANS} intervals of every_n_steps "
                f"({self._every:,}) after warmup_steps ({self._warmup:,}). "
                f"{'Lower those for so short a run.' if has_losses else _HOW_TO_UPDATE}"
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self._step,
            "samples": self._samples,
            "interval_begin": self._interval_begin,
            "has_losses": self._has_losses,
            "identities": dict(self._identities),
            "in_interval": self._interval_sums.tolist(),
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
        self._interval_sums = torch.tensor(state["in_interval"], dtype=torch.float64)
        self._curves = {name: list(map(Span._make, rows)) for name, rows in state["curves"].items()}
        accounts = {name: SourceWeights(*row) for name, row in state["accounts"].items()}
        self._policy = Policy(accounts, state["updates"])

    def _end_interval(self, is_warm: bool) -> bool:
        """Add the interval's mean losses to the curves, and return whether any curve has grown."""
        sums, weights, not_finite = self._interval_sums.tolist()
        begin, self._interval_begin = self._interval_begin, self._samples
        self._interval_sums = torch.zeros_like(self._interval_sums)
        if any(not_finite):
            warn(
                "AdaptiveMixing: leaves out losses that are not finite, of "
                f"{join_names(compress(self._identities, not_finite))}."
            )
        elif not any(weights):
            problem = f"AdaptiveMixing: got no loss in an interval of {self._every:,} steps"
            if not self._has_losses:
                raise SamplingError(f"{problem}. {_HOW_TO_UPDATE}")
            warn(f"{problem}, so the weights stay as they are.")
        self._has_losses = True
        for name, total, weight in zip(self._identities, sums, weights, strict=True):
            if weight and is_warm:
                span = Span(begin, self._samples, total / weight, weight)
                self._curves[name] = extend_curve(self._curves[name], span)
        return is_warm and any(weights)

    def _reweight(self, trainer: Trainer) -> None:
        data, resume = _find_module(trainer)
        core = core_of(data)
        cursor = core.present(resume.steering().layout).cursor
        in_force = weights_at(core.plan.order_since_change(cursor).schedule, cursor)
        weights = _weigh_sources(core.mixture, in_force)
        falls = {
            name: fit(curve).fall(self._samples)
            for name, curve in self._curves.items()
            if weights[name] and len(curve) >= MIN_SPANS
        }
        if len(falls) > 1:
            policy = self._policy.update(weights, data.weights, falls, self._every)
            # Rank 0's policy counts, since the last bit of a power differs between kinds of CPU.
            self._policy = trainer.strategy.broadcast(policy)
            amounts = {n: Fraction(w) for n, w in (weights | self._policy.weights).items()}
            nested = core.mixture.spec.groups.nest(amounts, in_force)
            data.reweight({name: float(weight) for name, weight in nested.items()})


def _weigh_sources(mixture: Mixture, in_force: Mapping[str, Fraction]) -> dict[str, float]:
    """Return each source's weight among all, which unlike its share ignores ceilings."""
    in_samples = mixture.spec.groups.spread(in_force)
    weights = {n: in_samples.get(n, 0) * mixture.sample_size(n) for n in mixture.spec.sources}
    excess = max(Fraction(1), max(weights.values()) / _LARGEST_WEIGHT)
    return {name: float(weight / excess) for name, weight in weights.items()}


def _find_module(trainer: Trainer) -> tuple[SamplingDataModule, ExactResume]:
    """Return the Trainer's datamodule, and the callback that drives its run."""
    data, resume = internals.datamodule_of(trainer), ExactResume.find(trainer)
    if resume and resume.module is data and isinstance(data, SamplingDataModule):
        return data, resume
    raise SamplingError(
        f"AdaptiveMixing: cannot reweight the datamodule {short_repr(data)}. Pass a "
        "SamplingDataModule to fit as datamodule=."
    )


def _count_step_samples(trainer: Trainer) -> int:
    """Return the samples of an optimizer step over all ranks, at the present batch size."""
    _, resume = _find_module(trainer)
    steering, run = resume.steering(), resume.run
    size = steering.layout.batch_size
    if run and steering.layout.stage_sizes:
        size = steering.plan.batch_size_at(steering.layout, run.present.cursor)
    return size * steering.layout.world_size * trainer.accumulate_grad_batches


def _read_steps(options: Options, key: str, least: int) -> int:
    if (number := options.whole(key, least)) is None:
        options.fail(key, "is not a number of steps. Give one, or leave it out.")
    return number
