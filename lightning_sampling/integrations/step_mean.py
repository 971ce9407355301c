"""Makes the gradient that of the mean over all of an optimizer step's trained tokens.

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
from lightning_sampling.integrations.lightning_internals import callbacks_of, set_callbacks
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.lm.sample import IGNORE_INDEX


class StepMean(Callback):
    """A callback that makes a step's gradient the same for any ranks and accumulated batches.

    `training_step` must return its batch's mean loss, as `model(**batch).loss` is. The gradients
    are scaled before clipping. Manual optimization and DeepSpeed take the step themselves, and are
    refused.

    Args:
        count: Returns how many terms a batch's loss is the mean of. By default, the labels other
            than -100 are counted.

    Examples:
        ```python
        trainer = Trainer(accumulate_grad_batches=8, callbacks=[StepMean()])
        for_pairs = StepMean(count=lambda batch: len(batch.chosen_spans))
        ```
    """

    def __init__(self, count: Callable[[Any], int | Tensor] | None = None) -> None:
        self._count = count or _count_trained_tokens
        self._batch_count: int | Tensor = 0
        self._step_count: int | Tensor = 0
        # A batch's weight is its count over this. Weights near 1 keep 16-bit gradients in range,
        # and a power of two rounds nothing.
        self._typical_count = 1024.0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        steps_itself = trainer.strategy.handles_gradient_accumulation
        if stage == "fit" and (steps_itself or not pl_module.automatic_optimization):
            what = type(trainer.strategy).__name__ if steps_itself else "manual optimization"
            raise SamplingError(
                f"StepMean: cannot scale the gradients under {what}. Remove it, and divide each "
                "batch's summed loss by a fixed number of tokens."
            )
        # This callback goes first, so that the others see the final gradients.
        others = [other for other in callbacks_of(trainer) if other is not self]
        set_callbacks(trainer, [self, *others])

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step_count = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._batch_count = self._count(batch)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        # A gradient has its loss's type. The step counts the weight as that type has rounded it.
        weight = (torch.as_tensor(self._batch_count).float() / self._typical_count).to(loss)
        self._step_count = self._step_count + weight.float() * self._typical_count
        loss.register_hook(lambda gradient: gradient * weight)  # type: ignore[no-untyped-call]

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        counted = torch.as_tensor(self._step_count, dtype=torch.float32, device=pl_module.device)
        # The gradients are a mean over the ranks too, and Lightning divided by the accumulation.
        mean = float(trainer.strategy.reduce(counted, reduce_op="mean"))
        mean, self._step_count = mean / trainer.accumulate_grad_batches, 0
        if not mean:
            return
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.mul_(self._typical_count / mean)
        self._typical_count = 2.0 ** round(math.log2(mean))

    def state_dict(self) -> dict[str, Any]:
        return {"usual": self._typical_count}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._typical_count = state_dict["usual"]


def _count_trained_tokens(batch: Any) -> Tensor:
    try:
        labels: Tensor = batch["labels"]
    except (KeyError, TypeError, IndexError):
        raise SamplingError(
            f"StepMean: a {type(batch).__name__} batch has no labels to count. Pass count=, a "
            "function of the batch."
        ) from None
    return (labels[..., 1:] != IGNORE_INDEX).sum()
