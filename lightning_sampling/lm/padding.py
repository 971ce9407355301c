"""Padding in place of a document that is excluded or bad.

>>> row = LanguageModelSample([5, 6, 7, 8, 9], lengths=[2, 3])
>>> row = with_padding(row, {0}, pad_id=0)
>>> row.tokens.tolist(), row.loss_spans, row.padding_spans
([0, 0, 7, 8, 9], ((2, 5),), ((0, 2),))
"""

from collections.abc import Collection
from itertools import groupby

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.pieces import IGNORED
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.lm.tokenizer import Tokenizer


def pad_id_of(lm: LanguageModelConfig, tokenizer: Tokenizer | None) -> int:
    if lm.pad_id is not None:
        return lm.pad_id
    return tokenizer.pad_id if tokenizer else 0


def padding(length: int, pad_id: int) -> LanguageModelSample:
    return LanguageModelSample([]).pad(length, pad_id)


def with_padding(
    sample: LanguageModelSample, entries: Collection[int], pad_id: int
) -> LanguageModelSample:
    """`entries` are those of the sample's origin, in which a pair has one."""
    pieces, end = [], 0
    for entry, run in groupby(LanguageModelBatch.from_samples([sample]).origin_index[0].tolist()):
        begin, end = end, end + len(list(run))
        pieces.append(padding(end - begin, pad_id) if entry in entries else sample.crop(begin, end))
    return LanguageModelSample.join(pieces)


def has_label(sample: LanguageModelSample) -> bool:
    return bool((LanguageModelBatch.from_samples([sample]).labels != IGNORED).any())
