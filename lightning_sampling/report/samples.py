"""Whole samples as the model gets them, with the trained tokens marked."""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.errors import SamplingError, printable, suggestion
from lightning_sampling.lm.batch import IGNORED, LanguageModelBatch
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.loading.feeds import Feed
from lightning_sampling.mixture import Mixture
from lightning_sampling.report.table import escaped
from lightning_sampling.sources.lane_reader import LaneReader
from lightning_sampling.sources.lanes import LaneState
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.rows import row_error
from lightning_sampling.sources.stream import Stream

_CONTEXT, _TRAINED, _REJECTED = _ROLES = "context", "trained", "rejected"
_BRACKETS = {_CONTEXT: ("", ""), _TRAINED: ("⟦", "⟧"), _REJECTED: ("⟪", "⟫")}
_SPELLED_OUT = {
    ord(char): ascii(char)[1:-1] for pair in _BRACKETS.values() for char in "".join(pair)
}
_TAGS = {_CONTEXT: "span", _TRAINED: "mark", _REJECTED: "del"}


class Shown(NamedTuple):
    """One document of a sample."""

    title: str
    stretches: list[tuple[str, str]]
    """Each one's role and text."""


class ShownSamples(str):
    """Text, which is HTML in a notebook."""

    documents: list[Shown]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        parts = []
        for title, stretches in self.documents:
            marked = (
                f"<{_TAGS[role]}>{'<br>'.join(map(escaped, text.split(chr(10))))}</{_TAGS[role]}>"
                for role, text in stretches
            )
            parts.append(f'<p>{escaped(title)}</p><pre style="white-space: pre-wrap">')
            parts += [*marked, "</pre>\n"]
        return f"<div>{''.join(parts)}</div>"


def show_samples(mixture: Mixture, name: str, count: int) -> ShownSamples:
    documents = [
        Shown(f"{name}, sample {number}, {title}", stretches)
        for number, (sample, places) in enumerate(_first_samples(mixture, name, count))
        for title, stretches in _documents(sample, places, mixture)
    ]
    shown = ShownSamples("\n\n".join(map(_as_text, documents)))
    shown.documents = documents
    return shown


def _as_text(document: Shown) -> str:
    text = "".join(
        text.translate(_SPELLED_OUT).join(_BRACKETS[role]) for role, text in document.stretches
    )
    lines = (f"    {printable(line)}" if line else "" for line in text.split("\n"))
    return "\n".join([printable(document.title), *lines]).rstrip()


def _first_samples(
    mixture: Mixture, name: str, count: int
) -> Iterator[tuple[LanguageModelSample, list[str]]]:
    """Each after any `transform`, with the rows that it holds."""
    if name not in mixture.names:
        raise SamplingError(f"show: {name!r} is no source. {suggestion(name, mixture.names)}")
    if mixture.config.lm is None:
        raise SamplingError(
            f"show: {name!r} has no tokens to mark without lm. Set lm, or see rows with the "
            "preview command's step=."
        )
    source = mixture.sources[mixture.names.index(name)]
    samples = source.train
    if source.config.is_off or samples is None:
        samples = next(filter(None, source.held_out.values()), None)
    if samples is None:
        raise SamplingError(f"show: {name!r} is turned off and has no held-out rows. Turn it on.")
    if isinstance(samples, Stream):
        drawn = LaneReader(samples, 0, 1, LaneState()).take(list(range(count)))
        values = drawn.values
        places = [
            [samples.place((None, *row)) for row in rows] for rows in drawn.origins.by_sample()
        ]
    else:
        addresses = samples.locate(np.arange(min(count, len(samples))))
        values = samples.read(addresses)
        places = [list(map(str, rows)) for rows in samples.origins(addresses)]
    feed = Feed(name, samples, source.transform, None, None)
    for value, rows in zip(values, places, strict=True):
        try:
            with borrowed(0):
                finished = feed.finish(value)
        except Exception as error:
            raise row_error(feed.where, rows[0], "transform", error) from error
        yield finished if isinstance(finished, LanguageModelSample) else value, rows


def _documents(
    sample: LanguageModelSample, places: list[str], mixture: Mixture
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    batch = LanguageModelBatch.from_samples([sample])
    roles = (batch.labels[0] != IGNORED).long()
    for _, begin, end in batch.rejected_spans.tolist():
        roles[begin:end] = _ROLES.index(_REJECTED) * batch.scored[0, begin:end]
    columns = sample.tokens, roles, batch.origin_index[0]
    for begin, end in pairwise(accumulate(sample.lengths, initial=0)):
        ids, marks, entries = (column[begin:end] for column in columns)
        if (entry := int(entries[0])) >= 0:
            role = _ROLES[max(int(marks.max()), 1)]
            title = f"row {places[min(entry, len(places) - 1)]}: {len(ids):,} tokens"
            title += f", {int(marks.count_nonzero()):,} {role}"
            yield title, _stretches(ids.tolist(), marks.tolist(), mixture)


def _stretches(ids: list[int], marks: list[int], mixture: Mixture) -> list[tuple[str, str]]:
    """Cut from the whole text, since tokens that are decoded apart may lose a space or a byte."""

    def decode(tokens: list[int]) -> Any:
        if mixture.tokenizer:
            return mixture.tokenizer.decode(tokens)
        return " ".join(map(str, tokens))

    text, stretches, tokens, begin = decode(ids), [], 0, 0
    for mark, run in groupby(marks):
        tokens += len(list(run))
        end = max(len(commonprefix([decode(ids[:tokens]), text])), begin)
        stretches.append((_ROLES[mark], text[begin:end]))
        begin = end
    return stretches
