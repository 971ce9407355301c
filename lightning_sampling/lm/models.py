"""Find the keys that a model needs to keep packed documents apart, and check that it does."""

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

_TRIAL_LENGTHS = (7, 5, 4), (3, 13)
"""The lengths of the documents in each trial row. One row is a special case to flash attention."""


def check_packing(model: Callable[..., Any], *, varlen: bool | str = "auto") -> None:
    """Run short documents packed and alone, and raise if the model lets one see another.

    Call it with the model on its device and in its precision, since kernels differ. Under FSDP,
    every rank must call it. The model's weights and mode stay as they are. In 16 bits, it can miss
    a leak that is as faint as rounding, as in an untrained model.

    Args:
        model: A transformers model, or anything that takes a batch's keys, or those of them that
            it names, and gives `[rows, length, ...]` logits, alone or first in its output.
        varlen: As `lm.varlen`. `auto` adds the keys that it would add under a Trainer.

    Examples:
        >>> check_packing(lambda input_ids: input_ids[..., None].float())
    """
    if not (varlen == "auto" or isinstance(varlen, bool)):
        raise SamplingError(f"varlen: {varlen!r} is not a choice. Use 'auto', True or False.")
    keys = find_needed_keys(model, None if varlen == "auto" else bool(varlen))
    if leaks(model, keys):
        raise SamplingError(leak_message(model, "lets", keys))


def find_needed_keys(model: Any, varlen: bool | None) -> tuple[str, ...]:
    """Return the keys that a packed batch needs beyond the plain ones. `varlen=None` is `auto`."""
    if varlen is False:
        return ()
    inner = list(find_transformers_models(model))
    # Without these kernels, transformers refuses the keys or ignores them.
    is_gated = any(map(_has_gated_delta_net, inner))
    packages = ("causal_conv1d", "fla") if is_gated else ("causal_conv1d",)
    has_kernels = varlen or (torch.cuda.is_available() and all(map(is_installed, packages)))
    if is_gated and not has_kernels:
        return ()
    takes_seq_idx = any(
        "seq_idx" in _parameters(found)
        or (has_kernels and _has_convolution(found) and _accepts(found, "seq_idx"))
        for found in inner
    )
    keys = (*VARLEN_KEYS, "seq_idx") if takes_seq_idx else VARLEN_KEYS
    if varlen:
        return keys
    if not (takes_seq_idx or any(map(_uses_flash, inner))):
        return ()
    callers = [module for module in _modules(model) if _is_given_batches(module)] + inner
    return tuple(key for key in keys if all(_accepts(caller, key) for caller in callers))


def prepare_batch(
    batch: LanguageModelBatch, keys: tuple[str, ...], *, as_one_row: bool
) -> LanguageModelBatch:
    """Return a packed batch with the keys, and in the shape, that a model needs."""
    return (batch.as_one_row() if as_one_row and batch.sequences > 1 else batch).with_keys(keys)


def needs_one_row(model: Any, keys: tuple[str, ...]) -> bool:
    """Return whether a model gives `cu_seq_lens_q` to a kernel that takes only a single row."""
    return VARLEN_KEYS[0] in keys and any(
        map(_has_gated_delta_net, find_transformers_models(model))
    )


def is_installed(package: str) -> bool:
    """Return whether a package can be imported, without importing it."""
    return package in sys.modules or find_spec(package) is not None


def find_transformers_models(model: Any) -> Iterator[nn.Module]:
    """Yield the outermost transformers models in a module, which may be the module itself."""
    if any(base.__name__ == "PreTrainedModel" for base in type(model).__mro__):
        yield model
    elif isinstance(model, nn.Module):
        for child in model.children():
            yield from find_transformers_models(child)


def _uses_flash(model: nn.Module) -> bool:
    configs = (getattr(module, "config", None) for module in model.modules())
    return any("flash" in str(getattr(config, "_attn_implementation", "")) for config in configs)


def _accepts(model: Any, key: str) -> bool:
    """Return whether a model's `forward` accepts this keyword argument."""
    parameters = _parameters(model)
    return key in parameters or any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
    )


def leaks(model: Any, keys: tuple[str, ...]) -> bool:
    """Run a model on packed trial documents, and return whether one affects another's outputs."""
    tensors = list(model.parameters()) if isinstance(model, nn.Module) else []
    embedding = next(
        (module for module in _modules(model) if isinstance(module, nn.Embedding)), None
    )
    vocabulary = min(embedding.num_embeddings, 256) if embedding else 16
    labels = _parameters(model).get("labels")
    omitted = () if labels and labels.default is labels.empty else ("labels",)
    generator = torch.Generator().manual_seed(0)

    def document(length: int) -> LanguageModelSample:
        # The lowest ids tend to be padding and other special tokens.
        ids = torch.randint(vocabulary // 4, vocabulary, (length,), generator=generator)
        return LanguageModelSample(ids)

    def run(rows: list[list[LanguageModelSample]]) -> Tensor:
        batch = LanguageModelBatch.from_samples(list(map(LanguageModelSample.join, rows)))
        shape = batch.input_ids.shape
        batch = prepare_batch(batch, keys, as_one_row=needs_one_row(model, keys))
        batch = batch.to(tensors[0].device if tensors else "cpu")
        output = model(
            **{key: batch[key] for key in batch if key not in omitted and _accepts(model, key)}
        )
        if not isinstance(output, Tensor):
            values = output.values() if isinstance(output, Mapping) else output
            output = next(each for each in values if isinstance(each, Tensor) and each.ndim > 1)
        return output.reshape(*shape, *output.shape[2:])

    rows = [list(map(document, lengths)) for lengths in _TRIAL_LENGTHS]
    # Compiled code would be built again for each trial's shape, and then for any shape.
    with _eval_mode(model), torch.compiler.set_stance("force_eager"):
        packed = run(rows)
        swapped = run([[document(len(row[0])), *row[1:]] for row in rows])
        alone = torch.cat([run([[sample]])[0] for row in rows for sample in row])
    is_later = torch.stack([torch.arange(sum(row)) >= row[0] for row in _TRIAL_LENGTHS])
    # Swapping the first document leaves the rounding the same, and so shows even a faint leak.
    # Running each alone rounds differently, but also shows positions that do not restart.
    noise = _rounding_error(packed, tensors)
    return _distance(packed[is_later], swapped[is_later]) > 4 * noise or (
        _distance(packed.flatten(0, 1), alone) > 32 * noise
    )


def may_leak(model: nn.Module, keys: tuple[str, ...]) -> bool:
    """Guess from its layers whether a transformers model leaks, when it cannot be run by itself."""
    if _has_convolution(model) or getattr(model, "_is_stateful", False):
        return "seq_idx" not in keys
    if _uses_flash(model):
        return VARLEN_KEYS[0] not in keys
    # transformers finds the documents in `position_ids` only if `create_causal_mask` is used.
    python_modules = {
        base.__module__ for module in model.modules() for base in type(module).__mro__
    }
    builds_mask = any(
        hasattr(sys.modules.get(name), "create_causal_mask") for name in python_modules
    )
    return not (builds_mask and any("position_ids" in _parameters(m) for m in model.modules()))


def leak_message(model: Any, verb: str, keys: tuple[str, ...]) -> str:
    """Return the message for a model that leaks. `verb` is "lets" or "may let"."""
    inner = list(find_transformers_models(model))
    fix = (
        "Set lm.packing: none, also in a source's own lm, and give the answers of any preference "
        "pair as rows of their own"
    )
    if VARLEN_KEYS[0] not in keys and any(map(_has_gated_delta_net, inner)):
        fix += ", or run it on a GPU with causal-conv1d and flash-linear-attention"
    elif VARLEN_KEYS[0] not in keys and any(map(_uses_flash, inner)):
        fix = (
            "Flash attention needs lm.varlen: true, and a forward that passes those keys on. "
            "Otherwise set lm.packing: none"
        )
    name = getattr(model, "__name__", type(model).__name__)
    return f"{name} {verb} the documents in a packed sequence see each other. {fix}."


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the largest difference between two outputs at any token, relative to their spread."""
    first, second = (values.float().reshape(len(values), -1) for values in (first, second))
    spread = (first - first.mean()).abs().mean()
    return float((first - second).abs().mean(1).max() / spread)


def _rounding_error(output: Tensor, parameters: list[nn.Parameter]) -> float:
    """Return the relative error that the least precise dtype in use may cause."""
    types = {tensor.dtype for tensor in (output, *parameters) if tensor.dtype.itemsize > 1}
    if torch.is_autocast_enabled(output.device.type):
        types.add(torch.get_autocast_dtype(output.device.type))
    if torch.get_float32_matmul_precision() != "highest" and output.is_cuda:
        types.add(torch.bfloat16)
    return max([2e-5, *(torch.finfo(dtype).eps for dtype in types if dtype.is_floating_point)])


@contextmanager
def _eval_mode(model: Any) -> Iterator[None]:
    """Run without training mode or gradients, and restore each mode and the random state after."""
    modes = {module: module.training for module in _modules(model)}
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def _has_convolution(model: nn.Module) -> bool:
    """Return whether a model has the convolution that opens state-space and linear attention."""
    return any(isinstance(module, nn.Conv1d) and module.groups > 1 for module in model.modules())


def _has_gated_delta_net(model: nn.Module) -> bool:
    """Return whether a model has the linear attention of Qwen3.5, whose kernel is in `fla`."""
    return any(type(module).__name__.endswith("GatedDeltaNet") for module in model.modules())


def _is_given_batches(module: nn.Module) -> bool:
    """Return whether `forward` names a batch's keys, and so is likely called with `**batch`."""
    return _parameters(module).keys() >= set(PLAIN_KEYS)


def _modules(model: Any) -> list[nn.Module]:
    return list(model.modules()) if isinstance(model, nn.Module) else []


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a module's `forward`, or of a plain function."""
    try:
        return inspect.signature(getattr(model, "forward", model)).parameters
    except (TypeError, ValueError):
        # TorchScript, for one, has no signature.
        return {}
