"""A batch that a Hugging Face causal model takes as `model(**batch)`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_sampling.lm.pieces import IGNORED, Flat, Pieces, count_documents
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.plan.integers import ints

PLAIN_KEYS = ("input_ids", "labels", "position_ids", "use_cache")
VARLEN_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

_TENSOR_KEYS = ("input_ids", "labels", "position_ids", "attention_mask")
_ATTRIBUTES = dict(zip(VARLEN_KEYS, ["cu_seqlens"] * 2 + ["max_seqlen"] * 2, strict=True))
_ATTRIBUTES["seq_idx"] = "seq_idx"


# A dataclass, because Lightning rebuilds any other mapping from its keys and so drops attributes.
# Mutable, because torch before 2.11 pins any other mapping into a plain dict.
@dataclass(eq=False)
class LanguageModelBatch(MutableMapping[str, Any]):
    """The keys are `input_ids`, `labels`, `position_ids`, `use_cache` and maybe `attention_mask`.

    transformers keeps packed documents apart by their restarting `position_ids`, but only when
    there is no `attention_mask` and `use_cache` is false. So a batch has a mask only where every
    row is one document. Flash attention and recurrent layers need more keys: see `with_keys`.

    Attributes:
        labels: Not shifted. -100 on padding, untrained spans and each document's first token.
        cu_seqlens: Where each document or padding begins in the flattened batch, and its end.
        chosen_spans: `[pairs, 3]`: row, begin, end. Pair i is line i here and in `rejected_spans`.
        origin_index: For each token, its entry in `data.origin`; -1 on padding.
        unscored: Where an answer of several turns has tokens that are not the assistant's.
        extras: The other keys.
    """

    input_ids: Tensor
    labels: Tensor
    position_ids: Tensor
    attention_mask: Tensor | None
    cu_seqlens: Tensor
    max_seqlen: int
    chosen_spans: Tensor
    rejected_spans: Tensor
    origin_index: Tensor
    unscored: Tensor | None = None
    extras: dict[str, Any] = field(default_factory=lambda: {"use_cache": False})

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """transformers and Accelerate rebuild a mapping as `type(batch)(items)`, and get a dict."""
        if len(args) == 1 and not kwargs and isinstance(args[0], Mapping):
            return dict(args[0])
        return super().__new__(cls)

    @classmethod
    def from_samples(
        cls,
        samples: Sequence[LanguageModelSample],
        *,
        pad_id: int = 0,
        pad_side: str = "right",
        pad_to_multiple_of: int = 1,
        length: int | None = None,
    ) -> "LanguageModelBatch":
        """Pad to the longest sample, or to a `length`, in which case there is never a mask."""
        pieces: list[Pieces] = [[sample] for sample in samples]
        return cls._from_pieces(pieces, pad_id, pad_side, pad_to_multiple_of, length)

    @classmethod
    def _from_pieces(
        cls,
        rows: Sequence[Pieces],
        pad_id: int,
        pad_side: str,
        pad_to_multiple_of: int,
        length: int | None,
    ) -> "LanguageModelBatch":
        longest = length or max(sum(map(len, pieces)) for pieces in rows)
        width = -(-longest // pad_to_multiple_of) * pad_to_multiple_of
        is_single = length is None and all(count_documents(pieces) == 1 for pieces in rows)
        flat, shape = Flat(rows, width, pad_id, pad_side), (len(rows), width)

        def grid(values: Any) -> Tensor:
            return torch.from_numpy(values.reshape(shape))

        def by_row(name: str) -> Tensor:
            lines = [(a // width, a % width, a % width + b - a) for a, b in flat.spans(name)]
            return torch.from_numpy(ints(lines).reshape(-1, 3))

        unscored = None
        if spans := flat.spans("unscored_spans"):
            unscored = np.zeros(len(flat.tokens), bool)
            for begin, end in spans:
                unscored[begin:end] = True

        entries = flat.entries()
        return cls(
            input_ids=grid(flat.tokens),
            labels=grid(flat.labels()),
            position_ids=grid(flat.positions()),
            attention_mask=grid(ints(entries >= 0)) if is_single else None,
            cu_seqlens=torch.from_numpy(np.array(flat.edges, np.int32)),
            max_seqlen=max(flat.lengths),
            chosen_spans=by_row("chosen_spans"),
            rejected_spans=by_row("rejected_spans"),
            origin_index=grid(entries),
            unscored=None if unscored is None else grid(unscored),
        )

    def __getitem__(self, key: str) -> Any:
        tensor = getattr(self, key) if key in _TENSOR_KEYS else None
        return self.extras[key] if tensor is None else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs())

    def __len__(self) -> int:
        return len(self._inputs())

    def __setitem__(self, key: str, value: Any) -> None:
        if key in _TENSOR_KEYS:
            setattr(self, key, value)
        else:
            # A new dict, since a shallow copy of the batch shares the old one.
            self.extras = {**self.extras, key: value}

    def __delitem__(self, key: str) -> None:
        if key not in self.extras:
            raise KeyError(f"{key} cannot be removed from a batch. Make a dict of it first.")
        self.extras = {name: value for name, value in self.extras.items() if name != key}

    def update(self, *others: Any, **values: Any) -> None:
        was_pinned = self.input_ids.is_pinned()
        super().update(*others, **values)
        if self.input_ids.is_pinned() and not was_pinned:
            # torch before 2.11 has pinned the keys, and knows nothing of the attributes.
            vars(self).update(vars(self.pin_memory()))

    @property
    def seq_idx(self) -> Tensor:
        """For each token, the number of its document or padding in its row."""
        return ((self.position_ids == 0).cumsum(1) - 1).int()

    @property
    def scored(self) -> Tensor:
        """Which tokens count, of those inside `chosen_spans` and `rejected_spans`."""
        predicted = self.position_ids > 0
        return predicted if self.unscored is None else predicted & ~self.unscored

    def with_keys(self, keys: Iterable[str]) -> "LanguageModelBatch":
        """With any of `cu_seq_lens_q/k`, `max_length_q/k` and `seq_idx` among its keys."""
        added = {key: getattr(self, _ATTRIBUTES[key]) for key in keys}
        return replace(self, extras=self.extras | added) if added else self

    def to(self, device: Any, non_blocking: bool | None = None) -> "LanguageModelBatch":
        """By default a pinned batch does not block, except on MPS, where that is not safe."""
        if non_blocking is None:
            is_safe = not str(getattr(device, "device", device)).startswith("mps")
            non_blocking = is_safe and self.input_ids.is_pinned()
        return self._with_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "LanguageModelBatch":
        return self._with_tensors(Tensor.pin_memory)

    def document_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For each entry of `data.origin`, its mean cross-entropy and its trained tokens."""
        trained = self.labels != IGNORED
        entries, size = self.origin_index[trained], int(self.origin_index.max()) + 1
        losses = -self._log_probs(logits, trained)
        counts = torch.bincount(entries, minlength=size)
        return losses.new_zeros(size).index_add(0, entries, losses) / counts.clamp(min=1), counts

    def pair_log_probs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For each pair, the summed log-probability of its chosen and of its rejected answer."""
        spans = torch.cat([self.chosen_spans, self.rejected_spans])
        answer = torch.full_like(self.input_ids, -1)
        for number, (row, begin, end) in enumerate(spans.tolist()):
            answer[row, begin:end] = number
        scored = (answer >= 0) & self.scored
        log_probs = self._log_probs(logits, scored)
        sums = log_probs.new_zeros(len(spans)).index_add(0, answer[scored], log_probs)
        return sums[: len(self.chosen_spans)], sums[len(self.chosen_spans) :]

    def _log_probs(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """Of the wanted tokens, each from the logits one place before it."""
        predictions = logits[:, :-1][wanted[:, 1:]]
        predictions = predictions.to(torch.promote_types(logits.dtype, torch.float32))
        targets = self.input_ids[wanted]
        return -torch.nn.functional.cross_entropy(predictions, targets, reduction="none")

    def _inputs(self) -> dict[str, Any]:
        tensors = ((key, getattr(self, key)) for key in _TENSOR_KEYS)
        return {key: tensor for key, tensor in tensors if tensor is not None} | self.extras

    def _with_tensors(self, change: Callable[[Tensor], Tensor]) -> "LanguageModelBatch":
        def changed(values: dict[str, Any]) -> dict[str, Any]:
            return {k: change(v) if isinstance(v, Tensor) else v for k, v in values.items()}

        return replace(self, **changed(vars(self) | {"extras": changed(self.extras)}))
