"""What a model needs in order to keep packed documents apart, and whether it then does."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.batch import PLAIN_KEYS, VARLEN_KEYS, LanguageModelBatch
from lightning_sampling.lm.sample import LanguageModelSample

_LENGTHS = (7, 5, 4), (3, 13)
"""Of the documents in each row of the check. Two rows, since one is a special case to flash."""


def check_packing(model: Callable[..., Any], *, varlen: bool | str = "auto") -> None:
    """Run short documents packed and alone, and raise if the model lets one see another.

    Call it with the model on its device and in its precision, since kernels differ. Under FSDP,
    every rank must call it. The model's weights and mode stay as they are.

    Args:
        model: A transformers model, or anything that takes a batch's keys, or those of them that
            it names, and gives `[rows, length, ...]` logits, alone or first in its output.
        varlen: As `lm.varlen`. `auto` adds the keys that it would add under a Trainer.
    """
    if not (varlen == "auto" or isinstance(varlen, bool)):
        raise SamplingError(f"varlen: {varlen!r} is not a choice. Use 'auto', True or False.")
    keys = added_keys(model, None if varlen == "auto" else bool(varlen))
    if leaks(model, keys):
        raise SamplingError(leak_message(model, "lets", keys))


def added_keys(model: Any, varlen: bool | None) -> tuple[str, ...]:
    """What a packed batch gets beyond its plain keys, where `varlen` None is `auto`."""
    if varlen is False:
        return ()
    inner = list(transformers_models(model))
    # Without these kernels, transformers refuses `seq_idx` or ignores it.
    has_kernels = varlen or (torch.cuda.is_available() and find_spec("causal_conv1d") is not None)
    takes_seq_idx = any(
        "seq_idx" in _parameters(found)
        or (has_kernels and _convolves(found) and takes(found, "seq_idx"))
        for found in inner
    )
    keys = (*VARLEN_KEYS, *["seq_idx"] * takes_seq_idx)
    if varlen:
        return keys
    needed = takes_seq_idx or any(map(uses_flash, inner))
    callers = [module for module in _modules(model) if _is_given_batches(module)] + inner
    return tuple(key for key in keys if needed and all(takes(caller, key) for caller in callers))


def transformers_models(model: Any) -> Iterator[nn.Module]:
    """The outermost ones in a module, or that module itself."""
    if any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        yield model
    elif isinstance(model, nn.Module):
        for child in model.children():
            yield from transformers_models(child)


def uses_flash(model: nn.Module) -> bool:
    configs = (getattr(module, "config", None) for module in model.modules())
    return any("flash" in str(getattr(config, "_attn_implementation", "")) for config in configs)


def takes(model: Any, key: str) -> bool:
    parameters = _parameters(model)
    return key in parameters or any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )


def leaks(model: Any, keys: tuple[str, ...]) -> bool:
    tensors = list(model.parameters()) if isinstance(model, nn.Module) else []
    embedding = next(
        (module for module in _modules(model) if isinstance(module, nn.Embedding)), None
    )
    vocabulary = min(embedding.num_embeddings, 256) if embedding else 16
    labels = _parameters(model).get("labels")
    unasked = () if labels and labels.default is labels.empty else ("labels",)
    generator = torch.Generator().manual_seed(0)

    def document(length: int) -> LanguageModelSample:
        # The lowest ids tend to be padding and other special tokens.
        ids = torch.randint(vocabulary // 4, vocabulary, (length,), generator=generator)
        return LanguageModelSample(ids)

    def outputs(rows: list[list[LanguageModelSample]]) -> Tensor:
        batch = LanguageModelBatch.from_samples(list(map(LanguageModelSample.join, rows)))
        batch = batch.with_keys(keys).to(tensors[0].device if tensors else "cpu")
        output = model(
            **{key: batch[key] for key in batch if key not in unasked and takes(model, key)}
        )
        if isinstance(output, Tensor):
            return output
        values = output.values() if isinstance(output, Mapping) else output
        return next(value for value in values if isinstance(value, Tensor) and value.ndim > 1)

    rows = [list(map(document, lengths)) for lengths in _LENGTHS]
    with _evaluating(model):
        packed = outputs(rows)
        swapped = outputs([[document(len(row[0])), *row[1:]] for row in rows])
        alone = torch.cat([outputs([[sample]])[0] for row in rows for sample in row])
    is_later = torch.stack([torch.arange(sum(row)) >= row[0] for row in _LENGTHS])
    # Other neighbours leave the arithmetic the same, and so show even a faint leak. Running alone
    # rounds differently, but also shows positions that do not restart.
    noise = _rounding(packed, tensors)
    return _distance(packed[is_later], swapped[is_later]) > 4 * noise or (
        _distance(packed.flatten(0, 1), alone) > 32 * noise
    )


def may_leak(model: nn.Module, keys: tuple[str, ...]) -> bool:
    """Judged by its parts, for a transformers model that cannot be run by itself."""
    if _convolves(model) or getattr(model, "_is_stateful", False):
        return "seq_idx" not in keys
    if uses_flash(model):
        return VARLEN_KEYS[0] not in keys
    # transformers finds the documents in `position_ids` only where this builds the mask.
    homes = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    builds_mask = any(hasattr(sys.modules.get(home), "create_causal_mask") for home in homes)
    return not (builds_mask and any("position_ids" in _parameters(m) for m in model.modules()))


def leak_message(model: Any, verb: str, keys: tuple[str, ...]) -> str:
    lacks_keys = VARLEN_KEYS[0] not in keys and any(map(uses_flash, transformers_models(model)))
    fix = (
        "Flash attention needs lm.varlen: true, and a forward that passes those keys on."
        if lacks_keys
        else "Set lm.packing: none, and run each answer of a preference pair by itself."
    )
    name = getattr(model, "__name__", type(model).__name__)
    return f"{name} {verb} the documents in a packed sequence see each other. {fix}"


def _distance(first: Tensor, second: Tensor) -> float:
    """At the token where they differ most, as a share of their spread."""
    first, second = (values.float().reshape(len(values), -1) for values in (first, second))
    spread = (first - first.mean()).abs().mean()
    return float((first - second).abs().mean(1).max() / spread)


def _rounding(output: Tensor, parameters: list[nn.Parameter]) -> float:
    types = {tensor.dtype for tensor in (output, *parameters) if tensor.dtype.itemsize > 1}
    if torch.is_autocast_enabled(output.device.type):
        types.add(torch.get_autocast_dtype(output.device.type))
    if torch.get_float32_matmul_precision() != "highest" and output.is_cuda:
        types.add(torch.bfloat16)
    return max([2e-5, *(torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point)])


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in _modules(model)}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _convolves(model: nn.Module) -> bool:
    """State-space and linear-attention layers begin with a convolution along the row."""
    return any(isinstance(module, nn.Conv1d) and module.groups > 1 for module in model.modules())


def _is_given_batches(module: nn.Module) -> bool:
    """A wrapper whose `forward` names a batch's keys is probably called as `wrapper(**batch)`."""
    return _parameters(module).keys() >= set(PLAIN_KEYS)


def _modules(model: Any) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(getattr(model, "forward", model)).parameters
    except (TypeError, ValueError):
        # TorchScript, for one, has no signature.
        return {}
