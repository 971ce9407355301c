"""Tell Lightning how many rows a language-model batch has, by which it weighs logged means.

It would take the size of each value, and warn that `use_cache` and `cu_seq_lens_q` have others.
"""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.integrations.lightning_internals import set_batch_size
from lightning_sampling.integrations.namespaces import Callback
from lightning_sampling.lm.batch import LanguageModelBatch


class BatchSize(Callback):
    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        if isinstance(batch, LanguageModelBatch):
            set_batch_size(trainer, len(batch.input_ids))

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
