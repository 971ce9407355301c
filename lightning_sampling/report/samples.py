"""Whole samples as the model gets them, with the trained tokens marked."""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, listing, printable, suggestion
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.pieces import IGNORED
from lightning_sampling.lm.sample import LanguageModelSample
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.report.table import escaped
from lightning_sampling.sources.reading import first_samples, transform_samples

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
        elements = []
        for title, stretches in self.documents:
            marked = (
                f"<{_TAGS[role]}>{'<br>'.join(map(escaped, text.split(chr(10))))}</{_TAGS[role]}>"
                for role, text in stretches
            )
            elements.append(f'<p>{escaped(title)}</p><pre style="white-space: pre-wrap">')
            elements += [*marked, "</pre>\n"]
        return f"<div>{''.join(elements)}</div>"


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
    if partitions := mixture.partitions.get(name):
        raise SamplingError(f"show: {name!r} has partitions. Name one of {listing(partitions)}.")
    if name not in mixture.names:
        raise SamplingError(f"show: {name!r} is no source. {suggestion(name, mixture.names)}")
    if mixture.config.lm is None:
        raise SamplingError(
            f"show: {name!r} has no tokens to mark without lm. Set lm, or see rows with the "
            "preview command's step=."
        )
    opened = mixture.opened[name]
    roles = ("val", "test", "predict") if opened.config.is_off else ("train",)
    sources = [opened.sources[role] for role in roles if role in opened.sources]
    if (source := next((source for source in sources if source.size != 0), None)) is None:
        raise SamplingError(f"show: {name!r} has no samples. Turn it on, or hold some rows out.")
    samples = first_samples(source, count)
    values = samples.load()
    finished = transform_samples(source, samples, values, mixture.config.seed)
    origins = samples.given_row_ids().by_sample()
    for value, result, rows in zip(values, finished, origins, strict=True):
        is_sample = isinstance(result, LanguageModelSample)
        yield result if is_sample else value, [source.name_rows([row]) for row in rows]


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
