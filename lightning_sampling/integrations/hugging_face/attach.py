"""Gives a Hugging Face `Trainer` the loaders of a module."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import Trainer

from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.integrations.hugging_face import evaluation, training
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loader.loader import SamplingLoader


def attach(trainer: Any, make_loader: Callable[[], SamplingLoader], validation: Any) -> None:
    """Have a trainer train on what `make_loader` makes, and evaluate on `validation`.

    `validation` is a loader, a dict of loaders by source, or an empty list if there are no rows.
    """
    if not isinstance(trainer, Trainer):
        raise SamplingError(
            f"attach: {short_repr(trainer)} is not a transformers.Trainer. To a Lightning Trainer, "
            "pass the module as datamodule=."
        )
    if not training.can_follow(trainer):
        raise training.unfollowed_error("attach")
    trainer.get_train_dataloader = make_loader
    trainer.set_initial_training_values = partial(_start_training, trainer)
    if validation != []:
        trainer.eval_dataset = validation
    for name in ("get_eval_dataloader", "get_test_dataloader"):
        setattr(trainer, name, partial(_get_evaluation_loader, trainer, name))
    trainer._prepare_input = partial(_prepare_input, trainer)
    trainer.evaluation_loop = partial(evaluation.evaluation_loop, trainer)


def _start_training(trainer: Any, args: Any, dataloader: SamplingLoader) -> Any:
    """Follow the call of `train` that has just asked for its loader."""
    training.follow(trainer, dataloader)
    return type(trainer).set_initial_training_values(trainer, args, dataloader)


class _ModelInputs(dict[str, Any]):
    """The dict that a trainer makes of a language-model batch, with that batch's attributes."""

    batch: LanguageModelBatch

    def __getattr__(self, name: str) -> Any:
        if name == "batch" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.batch, name)


def _prepare_input(trainer: Any, data: Any) -> Any:
    """Prepare a batch as the trainer does, and keep its columns and spans for `compute_loss`."""
    prepared = type(trainer)._prepare_input(trainer, data)
    if isinstance(data, LanguageModelBatch):
        prepared = _ModelInputs(prepared)
        prepared.batch = data.to(trainer.args.device)
    return prepared


def _get_evaluation_loader(trainer: Any, name: str, dataset: Any = None) -> Any:
    """Let one of our loaders stand where the trainer expects a dataset."""
    given = trainer.eval_dataset if dataset is None else dataset
    given = trainer.eval_dataset[given] if isinstance(given, str) else given
    if isinstance(given, SamplingLoader):
        return trainer.accelerator.prepare(given)
    return getattr(type(trainer), name)(trainer, dataset)
