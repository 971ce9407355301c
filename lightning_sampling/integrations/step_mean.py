"""Make the gradient that of the mean over all of an optimizer step's trained tokens.

Lightning averages the batches' losses, so a token in a short batch weighs more than one in a long
batch. Here each batch's gradient is weighed by its tokens, and their sum is divided by the step's
tokens once those are known. Nothing is read ahead.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from lightning_sampling.errors import SamplingError
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.lm.pieces import IGNORED


class StepMean(Callback):
    """With it, any split of a step into ranks and accumulated batches gives the same gradient.

    `training_step` returns its batch's mean loss, as `model(**batch).loss` is.

    Args:
        count: How many terms a batch's loss is the mean of. Default: its labels other than -100.
    """

    def __init__(self, count: Callable[[Any], int | Tensor] | None = None) -> None:
        self._count = count or _trained_tokens
        self._in_batch: int | Tensor = 0
        self._in_step: int | Tensor = 0
        # Weights near 1 keep 16-bit gradients in range, and a power of two rounds nothing.
        self._usual = 1024.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        steps_itself = trainer.strategy.handles_gradient_accumulation
        if stage == "fit" and (steps_itself or not pl_module.automatic_optimization):
            what = type(trainer.strategy).__name__ if steps_itself else "manual optimization"
            raise SamplingError(
                f"StepMean: cannot scale the gradients under {what}. Remove it, and divide each "
                "batch's summed loss by a fixed number of tokens."
            )
        # First, so that the other callbacks see the final gradients.
        others = [other for other in trainer.callbacks if other is not self]  # type: ignore[attr-defined]
        trainer.callbacks = [self, *others]  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._in_step = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._in_batch = self._count(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        # A gradient has its loss's type. The step counts the weight as that type has rounded it.
        weight = (torch.as_tensor(self._in_batch).float() / self._usual).to(loss)
        self._in_step = self._in_step + weight.float() * self._usual
        loss.register_hook(lambda gradient: gradient * weight)  # type: ignore[no-untyped-call]

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        counted = torch.as_tensor(self._in_step, dtype=torch.float32, device=pl_module.device)
        # The gradients are a mean over the ranks too, and Lightning divided by the accumulation.
        mean = float(trainer.strategy.reduce(counted, reduce_op="mean"))
        mean, self._in_step = mean / trainer.accumulate_grad_batches, 0
        if not mean:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(self._usual / mean)
        self._usual = 2.0 ** round(math.log2(mean))

    def state_dict(self) -> dict[str, Any]:
        return {"usual": self._usual}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._usual = state_dict["usual"]


def _trained_tokens(batch: Any) -> Tensor:
    try:
        labels: Tensor = batch["labels"]
    except (KeyError, TypeError, IndexError):
        raise SamplingError(
            f"StepMean: a {type(batch).__name__} batch has no labels to count. Pass count=, a "
            "function of the batch."
        ) from None
    return (labels[..., 1:] != IGNORED).sum()
