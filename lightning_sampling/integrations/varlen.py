"""Give packed batches the keys that keep their documents apart in the trainer's model.

Flash attention and some other kernels need `cu_seq_lens_q` and its companions, and other models
reject them. If the documents would see each other all the same, the run stops.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

from lightning.pytorch import Trainer
from torch import nn

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm import models
from lightning_sampling.lm.batch import VARLEN_KEYS, LanguageModelBatch

_FLASH_PACKAGES = ("flash_attn", "flash_attn_interface", "flash_attn_3")


class _RunningModel(NamedTuple):
    """The model that a trainer gives the batches to."""

    module: nn.Module
    is_whole: bool
    """Whether this rank has all of its weights, and so can run it alone."""
    precision: Callable[[], AbstractContextManager[Any]]


class VarlenKeys:
    """Adds the keys to each packed batch.

    It looks at the model only at the first batch, since `configure_model` may make the model late.
    """

    def __init__(
        self, lm: LanguageModelConfig | None, running_trainer: Callable[[], Trainer | None]
    ) -> None:
        self._varlen, self._allows_leaks = (lm.varlen, lm.allow_leaks) if lm else (False, True)
        self._running_trainer = running_trainer
        self._forget_models()

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_needs", "_attached")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forget_models()

    def follow(self, trainer: Any) -> None:
        """Fit the batches to the model of a `transformers.Trainer`."""
        self._attached: ref[Any] | None = ref(trainer)

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, LanguageModelBatch) or batch.attention_mask is not None:
            return batch
        if (model := self._find_model()) is None:
            return batch.with_keys(self._keys_without_model)
        if model.module not in self._needs:
            keys = models.find_needed_keys(model.module, self._varlen)
            if not self._allows_leaks:
                _refuse_leaks(model, keys)
            self._needs[model.module] = keys, models.needs_one_row(model.module, keys)
        keys, as_one_row = self._needs[model.module]
        return models.prepare_batch(batch, keys, as_one_row=as_one_row)

    def _forget_models(self) -> None:
        self._needs = WeakKeyDictionary[nn.Module, tuple[tuple[str, ...], bool]]()
        self._attached = None

    def _find_model(self) -> _RunningModel | None:
        if trainer := self._running_trainer():
            names = {base.__name__ for base in type(trainer.strategy).__mro__}
            is_plain = not names.isdisjoint(("SingleDeviceStrategy", "DDPStrategy"))
            is_whole = is_plain and "DeepSpeedStrategy" not in names
            return _RunningModel(
                trainer.lightning_module, is_whole, trainer.precision_plugin.forward_context
            )
        if attached := self._attached and self._attached():
            is_whole = not (attached.is_fsdp_enabled or attached.is_deepspeed_enabled)
            return _RunningModel(attached.model, is_whole, attached.accelerator.autocast)
        return None

    @cached_property
    def _keys_without_model(self) -> tuple[str, ...]:
        """The keys to add where there is no model to look at.

        Without them flash attention leaks silently, whereas a model that rejects them raises.
        """
        may_use_flash = self._varlen is None and any(map(models.is_installed, _FLASH_PACKAGES))
        return VARLEN_KEYS if self._varlen or may_use_flash else ()


def _refuse_leaks(running: _RunningModel, keys: tuple[str, ...]) -> None:
    """Raise if a trial shows that a model leaks, or if none can run and its layers suggest it."""
    is_sharded = any(hasattr(weight, "placements") for weight in running.module.parameters())
    for model in models.find_transformers_models(running.module):
        if getattr(model, "main_input_name", None) != "input_ids":
            continue
        leaks = (
            _try_for_leaks(running, model, keys) if running.is_whole and not is_sharded else None
        )
        if leaks or (leaks is None and models.may_leak(model, keys)):
            raise SamplingError(
                f"{models.leak_message(model, 'lets' if leaks else 'may let', keys)} To accept "
                "it, as pre-training often does, set lm.allow_leaks: true."
            )


def _try_for_leaks(running: _RunningModel, model: nn.Module, keys: tuple[str, ...]) -> bool | None:
    """Run a model, and return whether packed documents see each other, or None if it cannot run."""
    try:
        with running.precision():
            return models.leaks(model, keys)
    except Exception:
        # The model needs other inputs than a batch has, and only the training step knows which.
        return None
