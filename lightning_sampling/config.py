"""The options as frozen dataclasses, and which kinds of source they suit."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.options import is_target

HoldOut = Fraction | int | str | None
"""A share of the rows, a number of rows, or the name of a split."""


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    name: str
    path: Mapping[str, list[str]] | list[str] | None
    dataset: Any
    load: Mapping[str, Any]
    split: str | None
    streaming: bool | None
    num_rows: int | None
    shuffle_buffer: int | None
    self_sharding: bool | None
    limit: int | None
    filter: Any
    map: Any
    num_proc: int | None
    transform: Any
    fields: Mapping[str, str | int] | None
    as_chat: bool
    collate_fn: Any
    val_split: HoldOut
    test_split: HoldOut
    max_val_samples: int | None
    max_test_samples: int | None
    fraction: Fraction | None
    max_samples: int | None
    weight: Fraction | None
    resample: str

    @property
    def where(self) -> str:
        return f"sources.{self.name}"

    @property
    def is_off(self) -> bool:
        return self.split is None or 0 in (self.fraction, self.max_samples, self.limit)

    def hold_out(self, part: str) -> tuple[HoldOut, int | None]:
        """The split and the cap of `val` or `test`."""
        return getattr(self, f"{part}_split"), getattr(self, f"max_{part}_samples")

    def check_kind(self, is_stream: bool) -> None:
        """Refuse what this kind of source cannot do. A `_target_` shows its kind only at setup."""
        reasons: dict[str, str] = {}
        if not is_stream:
            stream_only = "only applies to a stream. Remove it, or set streaming: true on a path."
            keys = ("num_rows", "shuffle_buffer", "self_sharding")
            reasons = {key: stream_only for key in keys if getattr(self, key) is not None}
            if self.streaming:
                reasons["streaming"] = "needs a path or an iterable dataset. Remove it."
        else:
            if self.streaming is False:
                reasons["streaming"] = "cannot hold for an iterable dataset. Remove it."
            if self.resample != "rotate":
                reasons["resample"] = (
                    "needs random access, and a stream goes on where it stopped. Remove it; for "
                    "the same rows in every epoch, use limit."
                )
            if self.num_proc:
                reasons["num_proc"] = (
                    "does not apply to a stream, which workers map. Use num_workers."
                )
            for key in ("limit", "val_split", "test_split"):
                value = getattr(self, key)
                if isinstance(value, Fraction):
                    reasons[key] = (
                        "is a share, but a stream holds out its first rows. Give a whole number "
                        "of rows, or the name of a split."
                    )
                elif self.self_sharding and isinstance(value, int):
                    reasons[key] = (
                        "takes a stream's first rows, which differ between readers under "
                        "self_sharding. Do that inside the dataset."
                    )
        for key, reason in reasons.items():
            value = getattr(self, key)
            shown = float(value) if isinstance(value, Fraction) else value
            raise SamplingError(f"{self.where}.{key}: {shown!r} {reason}")


@dataclass(frozen=True, kw_only=True)
class StageConfig:
    from_epoch: int | None
    from_sample: int | None
    weights: Mapping[str, Fraction]

    def start(self, epoch_size: int) -> int:
        return self.from_sample or (self.from_epoch or 0) * epoch_size


@dataclass(frozen=True, kw_only=True)
class LanguageModelConfig:
    tokenizer: Any
    max_length: int
    packing: str
    overflow: str | None
    pad_id: int | None
    pad_side: str
    pad_to_multiple_of: int
    chat_template: str | None
    template_args: Mapping[str, Any]
    stop_token: str | None
    varlen: bool | None
    """None is `auto`."""


@dataclass(frozen=True, kw_only=True)
class Config:
    sources: Mapping[str, SourceConfig]
    batch_size: int
    eval_batch_size: int | None
    seed: int
    split_seed: int
    shuffle: bool
    epoch_size: int | None
    temperature: Fraction | None
    schedule: tuple[StageConfig, ...]
    weigh_by: str
    batching: str
    drop_last: bool
    eval_loaders: str
    on_mismatch: str
    lm: LanguageModelConfig | None
    collate_fn: Any
    num_workers: int
    pin_memory: bool
    persistent_workers: bool | None
    prefetch_factor: int | None

    @property
    def shares_epoch(self) -> bool:
        """Whether counts are shares of `epoch_size`, and not each source's own budget."""
        weighted = any(source.weight for source in self.sources.values())
        return bool(weighted or self.temperature or self.schedule or self.epoch_size)


def is_stream(dataset: object) -> bool:
    """Iterable datasets inherit a `__getitem__` that does not work, so the name decides first."""
    if any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__):
        return True
    return not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def is_split_mapping(dataset: object) -> bool:
    return isinstance(dataset, Mapping) and not is_target(dataset)


def check_dataset(dataset: object, where: str) -> None:
    if isinstance(dataset, Iterator) and iter(dataset) is dataset:
        raise SamplingError(
            f"{where}: {brief(dataset)} can be read only once, and training reads it many times. "
            "Give an object whose __iter__ starts anew."
        )
    is_text = isinstance(dataset, str | bytes | os.PathLike)
    if (
        is_text
        or is_split_mapping(dataset)
        or (is_stream(dataset) and not isinstance(dataset, Iterable))
    ):
        raise SamplingError(
            f"{where}: {brief(dataset)} is not a dataset. Give an object with __len__ and "
            "__getitem__, an iterable or a _target_ config; for files or a Hub name, use path."
        )
