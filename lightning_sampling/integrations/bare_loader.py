"""Serve a Lightning Trainer that was given one of our loaders, and not the module."""

from typing import Any

from lightning_sampling.checkpoint.resuming import accept_inexact
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.callers import calling_objects
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.integrations.wrappers import loaders_in, sampler_of
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.samplers import TrainingSampler


def calling_trainer(loader: SamplingLoader) -> Any:
    """Return the Trainer whose loop is iterating this loader as its own, if there is one."""
    for _, caller in calling_objects():
        if any(loader in loaders_in(each) for each in internals.loaders_of(caller)):
            return caller.trainer
    return None


def on_iteration(loader: SamplingLoader) -> None:
    """Correct the calling Trainer's metrics, and tell it an epoch's length if that varies."""
    if not (trainer := calling_trainer(loader)):
        return
    if (metrics := ExactMetrics.of(trainer)) not in trainer.callbacks:
        trainer.callbacks = [*trainer.callbacks, metrics]
    sampler = loader.steps
    if isinstance(sampler, TrainingSampler) and sampler.layout.buckets:
        if not sampler.tracker.is_held and internals.is_starting_epoch(trainer, loader):
            internals.set_epoch_length(trainer, internals.limited(trainer, len(loader)))


def on_first_batch(loader: SamplingLoader) -> None:
    """Refuse a resume, since a loader cannot correct the Trainer's counters."""
    sampler = loader.steps
    if not isinstance(sampler, TrainingSampler) or sampler.tracker.is_held:
        return
    trainer = None if sampler.tracker.handed_out else calling_trainer(loader)
    if not (trainer and trainer.ckpt_path and trainer.global_step):
        return
    is_wrapped = sampler not in map(sampler_of, internals.train_loaders(trainer))
    # The module's own callback has a better message for a wrapper that starts its loader early.
    if not (is_wrapped and any(isinstance(each, ExactResume) for each in trainer.callbacks)):
        accept_inexact(
            loader.config.on_mismatch,
            "fit was given a loader and not the module",
            "Pass the module as datamodule=",
        )
