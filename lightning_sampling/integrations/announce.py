"""Tell the person at the terminal, and the logger, what `fit` is training on."""

import logging
import sys
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.data import Data
from lightning_sampling.errors import printable
from lightning_sampling.integrations.lightning_internals import read_counters
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.lm.notes import noted
from lightning_sampling.report.table import as_text, losses, sentence

_MOST_SOURCES = 40

log = logging.getLogger(__name__)


class Announce(Callback):
    def __init__(self, resume: ExactResume, data: Data) -> None:
        self._resume, self._data, self._step = resume, data, 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._step = trainer.global_step
        if self._resume.position is None or not trainer.is_global_zero:
            return
        layout = self._resume.sampler(trainer).layout
        position = replace(self._resume.position, streams={})
        preview = self._data.preview(layout, trainer.current_epoch, position, most_changes=1)
        # A terminal that cannot show a source's name must not end the run.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = as_text(preview.to_dict(), _MOST_SOURCES).encode(encoding, "backslashreplace")
        print(text.decode(encoding), end="\n\n", flush=True)
        # Those of epoch 0, since some loggers refuse a new value for a hyperparameter on resume.
        plan = self._data.plan
        order = plan.course_after(plan.history(position.cursor), 0).order(0)
        first = zip(plan.mixture.names, order.counts.tolist(), strict=False)
        logged = {f"samples_per_epoch/{name}": count for name, count in first}
        for logger in trainer.loggers:
            logger.log_hyperparams(logged)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """The shares, on the logger's steps, unless they have always been the same and will be."""
        step, self._step = self._step, trainer.global_step
        logged_step, every = (
            read_counters(trainer, inside_step=False).logger_step,
            getattr(trainer, "log_every_n_steps", 0),
        )
        if step == self._step or not (every and trainer.loggers) or (logged_step + 1) % every:
            return
        tracker, config = self._resume.tracker, self._data.config
        history = tracker and tracker.latest.cursor.history
        if tracker and (config.schedule or config.step_stages or (history and history.changes)):
            shares = self._data.weights(tracker.present)
            for logger in trainer.loggers:
                logger.log_metrics({f"share/{name}": shares[name] for name in shares}, logged_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A stream's losses are not known in advance, so they are reported as they come."""
        if not (self._data.config.lm and trainer.is_global_zero and self._resume.position):
            return
        for name, stream in self._data.codec.board.freshened(self._resume.position).streams.items():
            tally = stream.tally(with_others=True)
            if lost := losses(tally):
                log.warning(printable(f"Left out of {name} so far. {sentence(lost)}"))
            if remarks := noted(tally):
                log.warning(printable(f"In {name} so far: {'; '.join(remarks)}."))
