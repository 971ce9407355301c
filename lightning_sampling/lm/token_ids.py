"""A row that is tokenized already, with any of the masks that trainers use."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.lm.pieces import IGNORED
from lightning_sampling.lm.sample import LanguageModelSample, Span, checked_spans

MASKS = ("loss_mask", "completion_mask", "assistant_masks")
"""What other trainers call a mask of the trained tokens."""


def from_ids(row: Mapping[str, Any]) -> LanguageModelSample:
    ids = np.asarray(row["input_ids"])
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0:
        raise SamplingError(
            f"input_ids is {brief(row['input_ids'])}. Give a flat list of token ids."
        )

    def per_token(key: str) -> Any:
        values = np.asarray(row[key])
        if values.shape != ids.shape:
            raise SamplingError(
                f"{key} has {values.size} values for {len(ids)} tokens. Give one each."
            )
        return values

    trained = np.ones(len(ids), bool)
    if row.get("loss_spans") is not None:
        trained[:] = False
        for begin, end in checked_spans("loss_spans", row["loss_spans"], len(ids)):
            trained[begin:end] = True
    for key in MASKS:
        if row.get(key) is not None:
            trained &= per_token(key) != 0
    if row.get("labels") is not None:
        labels = per_token("labels")
        if ((labels != ids) & (labels != IGNORED)).any():
            raise SamplingError("labels differ from input_ids. Give them unshifted, -100 to mask.")
        trained &= labels != IGNORED
    if row.get("attention_mask") is not None:
        is_real = per_token("attention_mask") != 0
        ids, trained = ids[is_real], trained[is_real]
    return LanguageModelSample(ids.astype(np.int64), loss_spans=runs_of(trained))


def runs_of(mask: Any) -> list[Span]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))
