"""The columns that `lm.keep` and `lm.keep_per_token` carry from a row into a batch.

>>> kept = KeptColumns(("label",), ("weight",), fields=None)
>>> columns, token_columns = kept.read({"input_ids": [5, 6], "label": True, "weight": [0, 2]})
>>> columns, token_columns["weight"].tolist()
({'label': [True]}, [0, 2])
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.sources.batch_types import conform, pick_template
from lightning_sampling.sources.fields import Fields, as_mapping, pick, pick_column


@dataclass(frozen=True)
class KeptColumns:
    """Reads a source's kept columns. A name is a key of `fields`, or else a column of the row."""

    per_document: tuple[str, ...]
    per_token: tuple[str, ...]
    fields: Fields | None
    floats: tuple[str, ...] = ()
    """The names whose integers become floats, since other rows of a stream have floats there."""

    def __bool__(self) -> bool:
        return bool(self.per_document or self.per_token)

    @property
    def keys(self) -> tuple[str, ...]:
        """The kept names. Where `fields` renames a kept column, its new name is here too."""
        names = *self.per_document, *self.per_token
        return *names, *(key for key, column in (self.fields or {}).items() if column in names)

    def with_types(self, template: Any) -> "KeptColumns":
        """Return a copy that knows a stream's float columns, from its `batch_types` template."""
        names = *self.per_document, *self.per_token
        types = pick_template(template, {name: self._column_of(name) for name in names}) or {}
        return replace(
            self, floats=tuple(name for name in names if types[name] in (float, [float]))
        )

    def read(self, row: Any) -> tuple[dict[str, list[Any]], dict[str, NDArray[Any]]]:
        """Return the `columns` and the `token_columns` of the sample that a row becomes."""
        columns = {name: [self._look_up(row, "keep", name)] for name in self.per_document}
        return columns, {name: self._read_per_token(row, name) for name in self.per_token}

    def attach(self, sample: LanguageModelSample, row: Any) -> LanguageModelSample:
        """Return the sample that a row was encoded into, with that row's kept values."""
        columns, token_columns = self.read(row)
        tensors = {name: torch.from_numpy(values) for name, values in token_columns.items()}
        return replace(sample, columns=columns, token_columns=tensors)

    def _column_of(self, name: str) -> Any:
        return (self.fields or {}).get(name, name)

    def _look_up(self, row: Any, option: str, name: str) -> Any:
        try:
            value = pick_column(f"lm.{option}", row, self._column_of(name))
        except SamplingError as error:
            raise SamplingError(f"{error} Or give each row of this source one in map.") from None
        if name not in self.floats:
            return value
        return conform(value, [float] if isinstance(value, list) else float)

    def _read_per_token(self, row: Any, name: str) -> NDArray[Any]:
        """Return a column's numbers, without those of the padding that the row's mask marks."""
        given = self._look_up(row, "keep_per_token", name)
        values = np.array(given.tolist() if _is_bfloat16(given) else np.asarray(given))
        if values.ndim != 1 or values.dtype.kind not in "biuf":
            raise SamplingError(
                f"lm.keep_per_token: {name} is {short_repr(given)}. Give a flat list with a number "
                "for each token, or move it to lm.keep."
            )
        values = values.astype(np.int64) if values.dtype.kind in "iu" else values
        picked = as_mapping(pick(row, self.fields)) or {}
        if picked.get("input_ids") is None or (mask := picked.get("attention_mask")) is None:
            return values
        if len(values) != len(mask):
            raise SamplingError(
                f"{name} has {len(values):,} values for {len(mask):,} tokens. Give one each."
            )
        return values.compress(np.asarray(mask) != 0)


def _is_bfloat16(value: Any) -> bool:
    """Return whether a value is a tensor of the one common dtype that NumPy lacks."""
    return getattr(value, "dtype", None) == torch.bfloat16


def _is_number(value: Any) -> bool:
    if isinstance(value, np.generic | np.ndarray):
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.ndim == 0)


def find_gaps(values: Sequence[Any]) -> list[int]:
    """Return the indices of a column's nulls if all of its other values are numbers."""
    nulls = [index for index, value in enumerate(values) if value is None]
    return nulls if 0 < sum(map(_is_number, values)) == len(values) - len(nulls) else []


def gap_error(name: str) -> SamplingError:
    return SamplingError(
        f"lm.keep: {name} is null where other rows have numbers, and a loss could not tell. Fill "
        "it in map, or leave such rows out with filter."
    )


def stack_column(name: str, values: list[Any]) -> torch.Tensor | list[Any]:
    """Return one column of some documents: a tensor if it holds numbers, and else a list."""
    if find_gaps(values):
        raise gap_error(name)
    if not all(map(_is_number, values)):
        return values
    numbers = np.array([value.item() if hasattr(value, "item") else value for value in values])
    return torch.from_numpy(numbers) if numbers.dtype.kind in "bif" else values
