"""Tell the person at the terminal, and the logger, what `fit` is training on."""

import logging
import sys
from collections.abc import Callable

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_sampling.errors import printable
from lightning_sampling.lm.notes import noted
from lightning_sampling.loading.feeds import Feeds
from lightning_sampling.loading.resume import ExactResume
from lightning_sampling.loading.state import of_all_ranks
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.preview import make_preview, streamed_tally
from lightning_sampling.report.table import as_text, losses, sentence

_MOST_SOURCES = 40

log = logging.getLogger(__name__)


class Announce(Callback):
    def __init__(self, resume: ExactResume, feeds: Feeds, layout: Callable[[], Layout]) -> None:
        self._resume, self._feeds, self._layout = resume, feeds, layout

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._resume.position is None or not trainer.is_global_zero:
            return
        preview = make_preview(self._feeds, self._layout(), trainer.current_epoch, None)
        # A terminal that cannot show a source's name must not end the run.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        text = as_text(preview.to_dict(), _MOST_SOURCES).encode(encoding, "backslashreplace")
        print(text.decode(encoding), end="\n\n", flush=True)
        # Those of epoch 0, since some loggers refuse a new value for a hyperparameter on resume.
        counts = self._feeds.mixture.counts
        first = zip(counts.names, counts.of_epoch(0).tolist(), strict=True)
        logged = {f"samples_per_epoch/{name}": count for name, count in first}
        for logger in trainer.loggers:
            logger.log_hyperparams(logged)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A stream's losses are not known in advance, so they are reported as they come."""
        if self._resume.position is None or not self._feeds.mixture.config.lm:
            return
        position = of_all_ranks(self._resume.position)
        for name in position.streams if trainer.is_global_zero else ():
            tally = streamed_tally(position, name)
            if lost := losses(tally):
                log.warning(printable(f"Left out of {name} so far. {sentence(lost)}"))
            if remarks := noted(tally):
                log.warning(printable(f"In {name} so far: {'; '.join(remarks)}."))
