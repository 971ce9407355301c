"""Fine-tune a Hugging Face causal model, on demonstrations or on preference pairs."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn import functional

from lightning_sampling.demo.task import LanguageModelTask
from lightning_sampling.errors import SamplingError, join_names
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.integrations.step_mean import StepMean
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.models import check_packing


class FineTuning(LanguageModelTask):
    """Supervised fine-tuning of the model with this name on the Hub, or in this folder."""

    def __init__(self, name: str, lr: float) -> None:
        super().__init__(lr)
        try:
            from transformers import AutoModelForCausalLM
        except ImportError as error:
            raise SamplingError(
                f"model.name: {name!r} needs transformers. Run `pip install transformers`, or "
                "install this package with its [transformers] extra."
            ) from error
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

    def list_fsdp_units(self) -> Iterable[nn.Module]:
        return _list_layers_then_model(self.model)

    def on_train_start(self) -> None:
        config = core_of(self._data).config
        lm = config.lm
        if lm and not lm.allow_leaks and self._packs_documents(config.is_packed()):
            with self.trainer.precision_plugin.forward_context():
                check_packing(self.model, varlen="auto" if lm.varlen is None else lm.varlen)

    def _packs_documents(self, is_packed: bool) -> bool:
        """Return whether one sequence may hold documents that the model must keep apart."""
        return is_packed

    def forward(self, batch: LanguageModelBatch) -> Tensor:
        return _compute_logits(self.model, batch)


class DirectPreference(FineTuning):
    """Training by DPO (Rafailov et al., 2023), against a frozen copy of the starting model."""

    def __init__(self, name: str, lr: float, beta: float) -> None:
        super().__init__(name, lr)
        self.beta = beta
        # Dropout would make the two models differ by noise alone.
        self.model.eval()
        self.reference = copy.deepcopy(self.model).requires_grad_(False)

    def list_fsdp_units(self) -> Iterable[nn.Module]:
        return [*super().list_fsdp_units(), *_list_layers_then_model(self.reference)]

    def configure_callbacks(self) -> Callback:
        return StepMean(count=_count_pairs)

    def _packs_documents(self, is_packed: bool) -> bool:
        """Return True, since a pair's two answers share a sequence under any packing."""
        return True

    def losses(self, batch: LanguageModelBatch) -> tuple[Tensor, Tensor]:
        chosen, rejected = batch.pair_log_probs(self(batch))
        if len(chosen) != len(self._data.origin):
            raise SamplingError(
                f"sources: a batch of {join_names(set(self._data.origin.sources))} has rows that "
                "are not pairs, which DPO needs. Give each row prompt, chosen and rejected."
            )
        with torch.no_grad():
            chosen_before, rejected_before = batch.pair_log_probs(
                _compute_logits(self.reference, batch)
            )
        margins = (chosen - chosen_before) - (rejected - rejected_before)
        return -functional.logsigmoid(self.beta * margins), torch.ones_like(margins)


def _count_pairs(batch: LanguageModelBatch) -> int:
    return len(batch.chosen_spans)


def _compute_logits(model: Any, batch: LanguageModelBatch) -> Tensor:
    # Given labels, the model would also compute a loss that nobody uses.
    logits: Tensor = model(**{**batch, "labels": None}).logits
    return logits


def _list_layers_then_model(model: Any) -> list[nn.Module]:
    """List the layers that transformers says must stay whole, and then the model itself."""
    names = model._no_split_modules or ()
    return [*(module for module in model.modules() if type(module).__name__ in names), model]
