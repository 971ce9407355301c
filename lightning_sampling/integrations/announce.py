"""Reports what `fit` is training on, to the terminal and to the loggers."""

import logging
import sys
from dataclasses import replace
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.data import Data
from lightning_sampling.errors import escape_controls
from lightning_sampling.integrations.lightning_internals import read_counters
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.lm.row_warnings import describe_warnings
from lightning_sampling.report.table import describe_left_out, format_preview_text, join_sentence
from lightning_sampling.report.waiting import WaitMeter
from lightning_sampling.state.run_length import RunLength

_MAX_PRINTED_SOURCES = 40

log = logging.getLogger(__name__)


class Announce(Callback):
    """Prints the preview, logs counts, shares and waits, and reports what streams lose."""

    def __init__(self, resume: ExactResume, data: Data) -> None:
        self._resume, self._data, self._last_step = resume, data, 0
        self._wait, self._is_preview_due = WaitMeter(), False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._last_step, run = trainer.global_step, self._resume.run
        # A resume may first run an epoch's end, whose hooks can change the next epoch.
        self._is_preview_due = bool(run and self._last_step and not run.committed.cursor.position)
        if not self._is_preview_due:
            self._print_preview(trainer)

    def _print_preview(self, trainer: Trainer) -> None:
        if (run := self._resume.run) is None or not trainer.is_global_zero:
            return
        position = replace(run.committed, streams={})
        epoch, length = trainer.current_epoch, RunLength.of(trainer)
        preview = self._data.preview(run.layout, epoch, position, length, max_changes=1)
        text = format_preview_text(preview.to_dict(), _MAX_PRINTED_SOURCES)
        # A terminal that cannot show a source's name must not end the run.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="\n\n", flush=True)

        # The counts are epoch 0's, since some loggers refuse a new value for a hyperparameter.
        plan = self._data.plan
        order = plan.order_after_changes(plan.history(position.cursor), 0).epoch_order(0)
        counts = zip(plan.mixture.names, order.counts.tolist(), strict=False)
        hyperparameters = {f"samples_per_epoch/{name}": count for name, count in counts}
        for logger in trainer.loggers:
            logger.log_hyperparams(hyperparameters)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_preview_due:
            self._is_preview_due = False
            self._print_preview(trainer)
        self._wait.start_epoch()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._wait.restart_clock()

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        """On the logger's steps, log the wait, and the shares if they may have changed."""
        step, run = trainer.global_step, self._resume.run
        has_stepped, self._last_step = step != self._last_step, step
        if run is None:
            return
        self._wait.end_step(run.times.take_waited())
        advice = self._wait.advise_once(run.times.by_stage, run.layout.workers)
        if advice and trainer.is_global_zero:
            log.warning(escape_controls(advice))
        interval = getattr(trainer, "log_every_n_steps", 0)
        if not (has_stepped and interval and trainer.loggers):
            return
        logger_step = read_counters(trainer).logger_step
        if (logger_step + 1) % interval:
            return
        metrics = {"data/wait": self._wait.take_share()}
        history, config = run.segment_start.cursor.history, self._data.config
        if config.schedule or config.step_stages or (history and history.changes):
            shares = self._data.weights(run.present)
            metrics |= {f"share/{name}": share for name, share in shares.items()}
        for logger in trainer.loggers:
            logger.log_metrics(metrics, logger_step)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Report the rows and tokens that streams have lost, which no preview can know ahead."""
        run = self._resume.run
        if not (run and self._data.config.lm and trainer.is_global_zero):
            return
        for name, stream in run.codec.shared_lanes.with_latest_states(
            run.committed
        ).streams.items():
            stats = stream.stats(with_others=True)
            if lost := describe_left_out(stats):
                log.warning(escape_controls(f"Left out of {name} so far. {join_sentence(lost)}"))
            if remarks := describe_warnings(stats):
                log.warning(escape_controls(f"In {name} so far: {'; '.join(remarks)}."))
