"""Gives packed batches the keys that keep their documents apart in the Trainer's model.

Flash attention and some other kernels need `cu_seq_lens_q` and its companions, and other models
reject them. If the documents would see each other all the same, there is a warning.
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_sampling.errors import warn
from lightning_sampling.lm import models
from lightning_sampling.lm.batch import VARLEN_KEYS, LanguageModelBatch

_FLASH_PACKAGES = ("flash_attn", "flash_attn_interface", "flash_attn_3")


class VarlenKeys:
    """Adds the keys to each packed batch.

    It looks at the model only at the first batch, since `configure_model` may make the model late.
    """

    def __init__(self, varlen: bool | None, running_trainer: Callable[[], Trainer | None]) -> None:
        self._varlen, self._running_trainer = varlen, running_trainer
        self._keys: WeakKeyDictionary[nn.Module, tuple[str, ...]] = WeakKeyDictionary()
        self._has_warned = False

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_keys"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _keys=WeakKeyDictionary())

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, LanguageModelBatch) or batch.attention_mask is not None:
            return batch
        if (trainer := self._running_trainer()) is None:
            return batch.with_keys(self._keys_without_model(batch.input_ids.shape[0]))
        module = trainer.lightning_module
        if module not in self._keys:
            self._keys[module] = models.find_needed_keys(module, self._varlen)
            _warn_of_leaks(module, self._keys[module])
        return batch.with_keys(self._keys[module])

    def _keys_without_model(self, rows: int) -> tuple[str, ...]:
        """Return the keys that `lm.varlen` alone asks for, where there is no model to look at."""
        if self._varlen is None and rows > 1 and not self._has_warned:
            self._has_warned = True
            if any(map(_is_installed, _FLASH_PACKAGES)):
                warn(
                    "lm.varlen: auto sees the model only as a Trainer's datamodule, and flash "
                    "attention is installed. Under that, packed documents see each other unless "
                    "you set lm.varlen: true. If the model does not use it, set false."
                )
        return VARLEN_KEYS if self._varlen else ()


def _is_installed(package: str) -> bool:
    try:
        return find_spec(package) is not None
    except ValueError:
        # The package is imported already, and has no spec.
        return True


def _warn_of_leaks(module: LightningModule, keys: tuple[str, ...]) -> None:
    for model in models.find_transformers_models(module):
        leaks = None if _is_sharded(module) else _try_for_leaks(module, model, keys)
        if leaks or (leaks is None and models.may_leak(model, keys)):
            warn(models.leak_message(model, "lets" if leaks else "may let", keys))


def _try_for_leaks(module: LightningModule, model: nn.Module, keys: tuple[str, ...]) -> bool | None:
    """Run a model, and return whether packed documents see each other, or None if it cannot run."""
    try:
        with module.trainer.precision_plugin.forward_context():
            return models.leaks(model, keys)
    except Exception:
        # The model needs other inputs than a batch has, and only the training step knows which.
        return None


def _is_sharded(module: LightningModule) -> bool:
    """Return whether the module is sharded, so that one rank cannot run a part of it alone."""
    names = {base.__name__ for base in type(module.trainer.strategy).__mro__}
    if names.isdisjoint(("SingleDeviceStrategy", "DDPStrategy")) or "DeepSpeedStrategy" in names:
        return True
    return any(hasattr(parameter, "placements") for parameter in module.parameters())
