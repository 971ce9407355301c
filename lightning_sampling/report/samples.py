"""Show a source's first samples as the model gets them, with the trained tokens marked.

In text, trained tokens stand in `⟦ ⟧`, and those of a pair's rejected answer in `⟪ ⟫`:

    sums, sample 0, row 7: 6 tokens, 2 trained
        0+7=⟦7<eos>⟧
"""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, escape_controls, join_names, suggest
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.lm.sample import IGNORE_INDEX, LanguageModelSample
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.report.table import escape_html
from lightning_sampling.sources.reading import first_samples, transform_samples

_CONTEXT, _TRAINED, _REJECTED = _ROLES = "context", "trained", "rejected"
_BRACKETS = {_CONTEXT: ("", ""), _TRAINED: ("⟦", "⟧"), _REJECTED: ("⟪", "⟫")}
_ESCAPED_BRACKETS = {
    ord(char): ascii(char)[1:-1] for pair in _BRACKETS.values() for char in "".join(pair)
}
"""These brackets are escaped where the data has them, so that they cannot pass for marks."""
_TAGS = {_CONTEXT: "span", _TRAINED: "mark", _REJECTED: "del"}


class ShownDocument(NamedTuple):
    """One document of a sample."""

    title: str
    stretches: list[tuple[str, str]]
    """The document's text in runs, each as its role (context, trained or rejected) and its text."""


class ShownSamples(str):
    """The samples as text. A notebook shows them as HTML."""

    documents: list[ShownDocument]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        elements = []
        for title, stretches in self.documents:
            elements.append(f'<p>{escape_html(title)}</p><pre style="white-space: pre-wrap">')
            for role, text in stretches:
                lines = "<br>".join(map(escape_html, text.split("\n")))
                elements.append(f"<{_TAGS[role]}>{lines}</{_TAGS[role]}>")
            elements.append("</pre>\n")
        return f"<div>{''.join(elements)}</div>"


def show_samples(mixture: Mixture, name: str, count: int) -> ShownSamples:
    """Return a source's first `count` samples, decoded and marked."""
    documents = [
        ShownDocument(f"{name}, sample {number}, {title}", stretches)
        for number, (sample, row_names) in enumerate(_read_first_samples(mixture, name, count))
        for title, stretches in _split_documents(sample, row_names, mixture)
    ]
    shown = ShownSamples("\n\n".join(map(_format_document, documents)))
    shown.documents = documents
    return shown


def _format_document(document: ShownDocument) -> str:
    text = ""
    for role, run in document.stretches:
        opening, closing = _BRACKETS[role]
        text += opening + run.translate(_ESCAPED_BRACKETS) + closing
    lines = (f"    {escape_controls(line)}" if line else "" for line in text.split("\n"))
    return "\n".join([escape_controls(document.title), *lines]).rstrip()


def _read_first_samples(
    mixture: Mixture, name: str, count: int
) -> Iterator[tuple[LanguageModelSample, list[str]]]:
    """Yield a source's first samples after any `transform`, each with the names of its rows."""
    if partitions := mixture.partitions.get(name):
        raise SamplingError(f"show: {name!r} has partitions. Name one of {join_names(partitions)}.")
    if name not in mixture.names:
        raise SamplingError(f"show: {name!r} is no source. {suggest(name, mixture.names)}")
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


def _split_documents(
    sample: LanguageModelSample, row_names: list[str], mixture: Mixture
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yield a title and the marked text for each document in a sample. Padding is left out."""
    batch = LanguageModelBatch.from_samples([sample])
    # A token's role is its index in `_ROLES`.
    roles = (batch.labels[0] != IGNORE_INDEX).long()
    for _, begin, end in batch.rejected_spans.tolist():
        roles[begin:end] = _ROLES.index(_REJECTED) * batch.scored[0, begin:end]
    columns = sample.tokens, roles, batch.origin_index[0]
    for begin, end in pairwise(accumulate(sample.lengths, initial=0)):
        ids, marks, entries = (column[begin:end] for column in columns)
        if (entry := int(entries[0])) >= 0:
            role = _ROLES[max(int(marks.max()), 1)]
            title = f"row {row_names[min(entry, len(row_names) - 1)]}: {len(ids):,} tokens"
            title += f", {int(marks.count_nonzero()):,} {role}"
            yield title, _decode_runs(ids.tolist(), marks.tolist(), mixture)


def _decode_runs(ids: list[int], marks: list[int], mixture: Mixture) -> list[tuple[str, str]]:
    """Decode tokens, and return each run of tokens with one role as that role and its text.

    The runs are cut from the whole text, since decoding them apart may lose a space or a byte.
    """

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
