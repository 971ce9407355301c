"""Lay samples out as a batch that a Hugging Face causal model takes as `model(**batch)`.

>>> batch = LanguageModelBatch.from_samples([LanguageModelSample([5, 6, 7], [2, 1])], length=4)
>>> batch["labels"].tolist(), batch["position_ids"].tolist()
([[-100, 6, -100, -100]], [[0, 1, 0, 0]])
"""

from bisect import bisect_right
from collections.abc import (
    Callable,
    Collection,
    Iterable,
    Iterator,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.kept import stack_column
from lightning_sampling.lm.sample import (
    IGNORE_INDEX,
    LanguageModelSample,
    Pieces,
    Span,
    check_padding,
    count_documents,
    join_columns,
    lost_column_error,
    make_padding,
)
from lightning_sampling.order.integers import Ints, ints

PLAIN_KEYS = ("input_ids", "labels", "position_ids", "use_cache")
VARLEN_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")

_TENSOR_KEYS = ("input_ids", "labels", "position_ids", "attention_mask")
_GENERATION_KEYS = ("input_ids", "attention_mask")
_ATTRIBUTE_OF_KEY = {
    "cu_seq_lens_q": "cu_seqlens",
    "cu_seq_lens_k": "cu_seqlens",
    "max_length_q": "max_seqlen",
    "max_length_k": "max_seqlen",
    "seq_idx": "seq_idx",
}


class _KeptValues:
    """Hides a batch's columns from Lightning, which rounds floats under `bf16-true`."""

    def __init__(self, by_name: dict[str, Any]) -> None:
        self.by_name = by_name

    def __repr__(self) -> str:
        return repr(self.by_name)


# This is a dataclass because Lightning rebuilds any other mapping from its keys, which drops the
# attributes. It is mutable because torch before 2.11 pins any other mapping into a plain dict.
@dataclass(eq=False)
class LanguageModelBatch(MutableMapping[str, Any]):
    """A batch of token sequences, as a mapping of a model's inputs with more in its attributes.

    The keys are `input_ids`, `labels`, `position_ids`, `use_cache` and maybe `attention_mask`.
    transformers keeps packed documents apart by their restarting `position_ids`, but only when
    there is no `attention_mask` and `use_cache` is false. So a batch has a mask only where every
    row is one document. Flash attention and recurrent layers need more keys: see `with_keys`.

    Attributes:
        labels: The tokens, not shifted. They are -100 on padding, outside the loss spans and on
            each document's first token.
        cu_seqlens: Where each document or padding begins in the flattened batch, and the end.
        max_seqlen: The length of the longest document or padding.
        chosen_spans: The row, begin and end of each pair's better answer, as `[pairs, 3]`.
        rejected_spans: The same for the worse answers, with the pairs in the same order.
        origin_index: Each token's entry in `data.origin`, or -1 on padding.
        unscored: The user's and the tools' tokens inside a pair's answers, or None if there are
            none. `scored` leaves these out.
        kept: The storage behind the property `columns`. Read that instead.
        sequences: The number of samples, which `as_one_row` does not change.
        is_for_generation: Whether the keys are only `input_ids` and `attention_mask`, as under
            `lm.prompts_only`.
        extras: The other inputs of the model, such as `use_cache` and the `varlen` keys.

    Examples:
        >>> batch = LanguageModelBatch.from_samples([LanguageModelSample([5, 6, 7], [2, 1])])
        >>> batch["labels"].tolist(), batch["position_ids"].tolist()
        ([[-100, 6, -100]], [[0, 1, 0]])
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
    kept: _KeptValues = field(default_factory=lambda: _KeptValues({}))
    sequences: int = 0
    is_for_generation: bool = False
    extras: dict[str, Any] = field(default_factory=lambda: {"use_cache": False})

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return a dict for `type(batch)(items)`, since the keys alone do not make a batch.

        transformers and Accelerate make that call to rebuild any mapping.
        """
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
        """Make a batch of samples, as a `collate_fn` of your own may want to.

        Args:
            samples: The samples, one for each row of the batch.
            pad_id: The token to pad with.
            pad_side: `right` or `left`.
            pad_to_multiple_of: Rounds the width up.
            length: The width, by default that of the longest sample. With it, the batch never has
                an `attention_mask`.

        Examples:
            >>> LanguageModelBatch.from_samples([LanguageModelSample([5, 6])], length=3).input_ids
            tensor([[5, 6, 0]])
        """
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
        is_for_generation: bool = False,
    ) -> "LanguageModelBatch":
        """Do the same as `from_samples`, for samples whose pieces have not been joined."""
        longest = length or max(sum(map(len, pieces)) for pieces in rows)
        width = -(-longest // pad_to_multiple_of) * pad_to_multiple_of
        has_mask = length is None and all(count_documents(pieces) == 1 for pieces in rows)
        flat = _FlatBatch(rows, width, pad_id, pad_side)

        def to_rows(values: NDArray[Any]) -> Tensor:
            return torch.from_numpy(values.reshape(len(rows), width))

        def to_row_spans(name: str) -> Tensor:
            spans = [(a // width, a % width, a % width + b - a) for a, b in flat.spans(name)]
            return torch.from_numpy(ints(spans).reshape(-1, 3))

        origin_index, unscored = flat.origin_index(), flat.unscored_mask()
        columns = {}
        if flat.has_columns:
            listed = join_columns(list(chain.from_iterable(rows)))
            columns = {name: stack_column(name, values) for name, values in listed.items()}
            columns |= {name: to_rows(values) for name, values in flat.token_columns().items()}
        return cls(
            input_ids=to_rows(flat.tokens),
            labels=to_rows(flat.labels()),
            position_ids=to_rows(flat.positions()),
            attention_mask=to_rows(ints(origin_index >= 0)) if has_mask else None,
            cu_seqlens=torch.from_numpy(np.array(flat.offsets, np.int32)),
            max_seqlen=max(flat.lengths),
            chosen_spans=to_row_spans("chosen_spans"),
            rejected_spans=to_row_spans("rejected_spans"),
            origin_index=to_rows(origin_index),
            unscored=None if unscored is None else to_rows(unscored),
            kept=_KeptValues(columns),
            sequences=len(rows),
            is_for_generation=is_for_generation,
            extras={} if is_for_generation else {"use_cache": False},
        )

    def __getitem__(self, key: str) -> Any:
        tensor = getattr(self, key) if key in self._tensor_keys else None
        return self.extras[key] if tensor is None else tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._model_inputs())

    def __len__(self) -> int:
        return len(self._model_inputs())

    def __setitem__(self, key: str, value: Any) -> None:
        if key in self._tensor_keys:
            setattr(self, key, value)
        else:
            # The dict is replaced, since a shallow copy of the batch shares the old one.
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
    def columns(self) -> dict[str, Any]:
        """The kept columns by name.

        Those of `lm.keep` have a value for each entry of `data.origin`. Those of
        `lm.keep_per_token` have the shape of `input_ids`, and are 0 on padding.
        """
        return self.kept.by_name

    @property
    def seq_idx(self) -> Tensor:
        """The number of each token's document or padding, counted within its row."""
        return ((self.position_ids == 0).cumsum(1) - 1).int()

    @property
    def scored(self) -> Tensor:
        """A mask of the tokens that `pair_log_probs` adds up, where they lie in an answer."""
        predicted = self.position_ids > 0
        return predicted if self.unscored is None else predicted & ~self.unscored

    @property
    def pair_index(self) -> Tensor:
        """Each pair's entry in `data.origin`, and so in the columns of `lm.keep`."""
        return self.origin_index[self.chosen_spans[:, 0], self.chosen_spans[:, 1]]

    def as_one_row(self) -> "LanguageModelBatch":
        """Return a packed batch with its sequences laid end to end, in the shape `[1, tokens]`.

        Examples:
            >>> sample = LanguageModelSample([5, 6, 7], [2, 1])
            >>> batch = LanguageModelBatch.from_samples([sample, sample])
            >>> batch.as_one_row().input_ids
            tensor([[5, 6, 7, 5, 6, 7]])
        """
        if self.attention_mask is not None:
            raise SamplingError("as_one_row: this batch is not packed, and has an attention_mask.")
        shape = self.input_ids.shape

        def join_spans(spans: Tensor) -> Tensor:
            rows = spans[:, :1]
            return torch.cat([torch.zeros_like(rows), spans[:, 1:] + rows * shape[1]], 1)

        joined = self._map_tensors(
            lambda each: each.reshape(1, -1) if each.shape == shape else each
        )
        joined.chosen_spans = join_spans(self.chosen_spans)
        joined.rejected_spans = join_spans(self.rejected_spans)
        return joined.with_keys(self.extras.keys() & {"seq_idx"})

    def with_keys(self, keys: Iterable[str]) -> "LanguageModelBatch":
        """Return a batch with more of the keys that flash attention and recurrent layers take.

        Args:
            keys: Any of `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`, `max_length_k` and
                `seq_idx`.

        Examples:
            >>> sample = LanguageModelSample([5, 6, 7], [2, 1])
            >>> batch = LanguageModelBatch.from_samples([sample, sample])
            >>> batch.with_keys(["cu_seq_lens_q"])["cu_seq_lens_q"].tolist()
            [0, 2, 3, 5, 6]
        """
        added = {key: getattr(self, _ATTRIBUTE_OF_KEY[key]) for key in keys}
        return replace(self, extras=self.extras | added) if added else self

    def to(self, device: Any, non_blocking: bool | None = None) -> "LanguageModelBatch":
        """Return a copy on a device, with its attributes and columns.

        Args:
            device: The device.
            non_blocking: As in `Tensor.to`. By default the copy of a pinned batch does not block,
                except on MPS, where that is not safe.

        Examples:
            >>> LanguageModelBatch.from_samples([LanguageModelSample([5])]).to("cpu").labels.device
            device(type='cpu')
        """
        if non_blocking is None:
            is_safe = not str(getattr(device, "device", device)).startswith("mps")
            non_blocking = is_safe and self.input_ids.is_pinned()
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "LanguageModelBatch":
        """Return a copy in pinned memory, as the module's `pin_memory: true` does.

        Examples:
            ```python
            on_gpu = batch.pin_memory().to("cuda")
            ```
        """
        return self._map_tensors(Tensor.pin_memory)

    def document_losses(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean cross-entropy and the trained tokens of each entry of `data.origin`.

        Args:
            logits: The model's output, in the shape `[batch, length, vocabulary]`.

        Examples:
            >>> batch = LanguageModelBatch.from_samples([LanguageModelSample([0, 1, 1])])
            >>> batch.document_losses(torch.zeros(1, 3, 2))
            (tensor([0.6931]), tensor([2]))
        """
        trained = self.labels != IGNORE_INDEX
        entries, size = self.origin_index[trained], int(self.origin_index.max()) + 1
        losses = -self._log_probs(logits, trained)
        counts = torch.bincount(entries, minlength=size)
        return losses.new_zeros(size).index_add(0, entries, losses) / counts.clamp(min=1), counts

    def pair_log_probs(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed log-probabilities of each pair's chosen and rejected answer.

        Args:
            logits: The model's output, in the shape `[batch, length, vocabulary]`.

        Examples:
            >>> spans = {"chosen_spans": [(1, 2)], "rejected_spans": [(3, 5)]}
            >>> pair = LanguageModelSample([0, 1, 0, 0, 1], [2, 3], **spans)
            >>> LanguageModelBatch.from_samples([pair]).pair_log_probs(torch.zeros(1, 5, 2))
            (tensor([-0.6931]), tensor([-1.3863]))
        """
        spans = torch.cat([self.chosen_spans, self.rejected_spans])
        answer = torch.full_like(self.input_ids, -1)
        for number, (row, begin, end) in enumerate(spans.tolist()):
            answer[row, begin:end] = number
        scored = (answer >= 0) & self.scored
        log_probs = self._log_probs(logits, scored)
        sums = log_probs.new_zeros(len(spans)).index_add(0, answer[scored], log_probs)
        return sums[: len(self.chosen_spans)], sums[len(self.chosen_spans) :]

    def _log_probs(self, logits: Tensor, wanted: Tensor) -> Tensor:
        """Return the log-probability of each wanted token, from the logits one step before it."""
        predictions = logits[:, :-1][wanted[:, 1:]]
        predictions = predictions.to(torch.promote_types(logits.dtype, torch.float32))
        targets = self.input_ids[wanted]
        return -torch.nn.functional.cross_entropy(predictions, targets, reduction="none")

    @property
    def _tensor_keys(self) -> tuple[str, ...]:
        return _GENERATION_KEYS if self.is_for_generation else _TENSOR_KEYS

    def _model_inputs(self) -> dict[str, Any]:
        tensors = ((key, getattr(self, key)) for key in self._tensor_keys)
        return {key: tensor for key, tensor in tensors if tensor is not None} | self.extras

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> "LanguageModelBatch":
        """Return a copy with a function applied to every tensor, be it a key or an attribute."""

        def apply(values: dict[str, Any]) -> dict[str, Any]:
            return {k: function(v) if isinstance(v, Tensor) else v for k, v in values.items()}

        nested = {"extras": apply(self.extras), "kept": _KeptValues(apply(self.columns))}
        return replace(self, **apply(vars(self) | nested))


class _FlatBatch:
    """Samples that are padded to one width and laid end to end. Padding counts as a document."""

    def __init__(self, rows: Sequence[Pieces], width: int, pad_id: int, pad_side: str) -> None:
        self.lengths: list[int] = []
        """The length of each document."""
        self._arrays: list[NDArray[Any]] = []
        self._samples: list[tuple[int, LanguageModelSample]] = []
        """Each piece that has spans of its own, after its offset."""
        self._padding: list[Span] = []
        for row, pieces in enumerate(rows):
            offset, size = row * width, sum(map(len, pieces))
            check_padding(size, width, pad_side)
            if size < width and pad_side == "left":
                self._add_padding(offset, width - size, pad_id)
                offset += width - size
            for piece in pieces:
                if isinstance(piece, LanguageModelSample):
                    self._arrays.append(piece.tokens.cpu().numpy())
                    self._samples.append((offset, piece))
                    self.lengths += piece.lengths
                else:
                    self._arrays.append(piece)
                    self.lengths.append(len(piece))
                offset += len(piece)
            if size < width and pad_side == "right":
                self._add_padding(offset, width - size, pad_id)
        self.offsets = list(accumulate(self.lengths, initial=0))
        """Where each document begins, and where the last one ends."""
        self.tokens: Ints = np.concatenate(self._arrays, dtype=np.int64, casting="unsafe")

    @property
    def has_columns(self) -> bool:
        return any(sample.columns or sample.token_columns for _, sample in self._samples)

    def spans(self, name: str) -> list[Span]:
        """Return the spans in one field of the samples, counted from the start of the batch."""
        return [
            (begin + offset, end + offset)
            for offset, sample in self._samples
            for begin, end in getattr(sample, name)
        ]

    def labels(self) -> Ints:
        labels = self.tokens.copy()
        for begin, end in self._padding:
            labels[begin:end] = IGNORE_INDEX
        for offset, sample in self._samples:
            labels[offset : offset + len(sample)] = IGNORE_INDEX
        for begin, end in self.spans("loss_spans"):
            labels[begin:end] = self.tokens[begin:end]
        labels.put(self.offsets[:-1], IGNORE_INDEX)
        return labels

    def positions(self) -> Ints:
        longest = np.arange(max(self.lengths))
        return np.concatenate([longest[:length] for length in self.lengths])

    def origin_index(self) -> Ints:
        """Return each token's entry in `data.origin`, or -1 for padding."""
        entries = np.arange(len(self.lengths))
        if self._padding or self._samples:
            padding = self._documents_at(self._padding + self.spans("padding_spans"))
            starts_entry = np.ones_like(entries)
            # A pair's two documents came from one row, and so share an entry.
            starts_entry[padding + self._documents_at(self.spans("rejected_spans"))] = 0
            entries = starts_entry.cumsum() - 1
            entries[padding] = -1
        return ints(entries.repeat(self.lengths))

    def token_columns(self) -> dict[str, NDArray[Any]]:
        """Return the columns of `lm.keep_per_token`, with 0 on padding."""
        columns = {}
        for name in dict.fromkeys(n for _, each in self._samples for n in each.token_columns):
            parts = [
                (offset, sample.token_columns[name].cpu().numpy())
                for offset, sample in self._samples
                if name in sample.token_columns
            ]
            values = np.zeros(len(self.tokens), np.result_type(*{part.dtype for _, part in parts}))
            is_given = self.origin_index() < 0
            for offset, part in parts:
                values[offset : offset + len(part)] = part
                is_given[offset : offset + len(part)] = True
            if not is_given.all():
                raise lost_column_error(name)
            columns[name] = values
        return columns

    def unscored_mask(self) -> NDArray[np.bool_] | None:
        """Return which tokens lie in `unscored_spans`, or None if there are no such spans."""
        if not (spans := self.spans("unscored_spans")):
            return None
        mask = np.zeros(len(self.tokens), bool)
        for begin, end in spans:
            mask[begin:end] = True
        return mask

    def _documents_at(self, spans: list[Span]) -> list[int]:
        """Return the number of the document in which each span begins."""
        return [bisect_right(self.offsets, begin) - 1 for begin, _ in spans]

    def _add_padding(self, offset: int, length: int, pad_id: int) -> None:
        self._arrays.append(np.full(length, pad_id))
        self._padding.append((offset, offset + length))
        self.lengths.append(length)


def has_label(sample: LanguageModelSample) -> bool:
    """Return whether any token of a sample would get a label in a batch."""
    return bool((LanguageModelBatch.from_samples([sample]).labels != IGNORE_INDEX).any())


def replace_with_padding(
    sample: LanguageModelSample, entries: Collection[int], pad_id: int
) -> LanguageModelSample:
    """Replace some of a sample's documents, such as excluded or bad ones, with padding.

    >>> sample = replace_with_padding(LanguageModelSample([5, 6, 7, 8, 9], [2, 3]), {0}, pad_id=0)
    >>> sample.tokens.tolist(), sample.loss_spans, sample.padding_spans
    ([0, 0, 7, 8, 9], ((2, 5),), ((0, 2),))

    `entries` are positions in the sample's origin, where a preference pair has just one.
    """
    pieces, end = [], 0
    for entry, run in groupby(LanguageModelBatch.from_samples([sample]).origin_index[0].tolist()):
        begin, end = end, end + len(list(run))
        if entry in entries:
            pieces.append(make_padding(end - begin, pad_id))
        else:
            pieces.append(sample.crop(begin, end))
    return LanguageModelSample.join(pieces)
