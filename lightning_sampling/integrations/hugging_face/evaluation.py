"""Makes a Hugging Face `Trainer` evaluate each row once.

The trainer's loop takes all batches to be of one size. It weighs their losses alike, and hangs if
the ranks gather tensors of different lengths.
"""

from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor

from lightning_sampling.integrations.patching import replace_attribute
from lightning_sampling.lm.sample import IGNORE_INDEX
from lightning_sampling.loader.loader import SamplingLoader


def evaluation_loop(trainer: Any, dataloader: Any, *args: Any, **options: Any) -> Any:
    """Run the trainer's own evaluation loop, with corrections if the loader is one of ours."""
    run = type(trainer).evaluation_loop
    if not isinstance(dataloader, SamplingLoader):
        return run(trainer, dataloader, *args, **options)
    evaluation = _Evaluation(trainer, dataloader)
    with (
        replace_attribute(trainer, "prediction_step", evaluation.step),
        replace_attribute(trainer, "gather_function", evaluation.gather),
        # Each rank's loss must be the mean of its own batch.
        replace_attribute(trainer.args, "average_tokens_across_devices", False),
    ):
        output = run(trainer, dataloader, *args, **options)
    if (name := f"{options.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
        output.metrics[name] = evaluation.mean_loss()
    return output


class _Evaluation:
    """Weighs each batch's loss by its terms, and gathers unequal batches without their fillers."""

    def __init__(self, trainer: Any, loader: SamplingLoader) -> None:
        self._trainer, self._sampler, self._step = (
            trainer,
            loader.step_sampler,
            trainer.prediction_step,
        )
        self._sum, self._count = 0.0, 0
        self._is_filler = False
        self._losses: Tensor | None = None
        """The batch's loss, once for each of its rows, until that is gathered."""

    def step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        task = self._sampler.last_task
        assert task is not None
        self._is_filler = bool(task.fillers)
        terms = self._count_terms(inputs, len(task.sources))
        loss, *others = self._step(model, inputs, *args, **options)
        if loss is not None:
            self._losses = loss.repeat(len(task.sources))
            if terms and not self._is_filler:
                self._sum, self._count = self._sum + float(loss) * terms, self._count + terms
        return loss, *others

    def gather(self, tensors: Any) -> Any:
        """Join the ranks' rows. The trainer gathers a batch's loss before anything else."""
        if self._losses is not None:
            tensors, self._losses = self._losses, None
        return recursively_apply(self._gather_rows, tensors)

    def mean_loss(self) -> float:
        """Return the mean loss over the terms of all ranks."""
        sums = torch.tensor([self._sum, self._count], device=self._trainer.args.device)
        total, count = self._trainer.accelerator.reduce(sums, "sum")
        return float(total / count)

    def _count_terms(self, inputs: Any, rows: int) -> int:
        """Return how many terms a batch's loss is the mean of: its labelled tokens, or its rows."""
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return rows
        is_shifted = labels.ndim > 1 and getattr(self._trainer, "_loss_shifts_labels", False)
        return int(((labels[..., 1:] if is_shifted else labels) != IGNORE_INDEX).sum())

    def _gather_rows(self, tensor: Tensor) -> Tensor:
        gather = self._trainer.accelerator.gather
        rows = torch.atleast_1d(tensor)[: 0 if self._is_filler else None]  # type: ignore[no-untyped-call]
        lengths = gather(torch.tensor([len(rows)], device=tensor.device)).tolist()
        padded = rows.new_zeros(max(*lengths, 1), *rows.shape[1:])
        padded[: len(rows)] = rows
        by_rank = zip(gather(padded).chunk(len(lengths)), lengths, strict=True)
        return torch.cat([of_rank[:length] for of_rank, length in by_rank])
