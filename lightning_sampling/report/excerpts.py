"""List the rows of one training step with an excerpt of each, for a person to read."""

import textwrap
from typing import Any

from lightning_sampling.errors import escape_controls
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loader.lookup import FoundBatch, Lookup
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.report.table import WIDTH, format_html_page
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.gone import GONE
from lightning_sampling.sources.reading import look_up_samples
from lightning_sampling.sources.source import Source

_INDENT = "    "
_LINE_LENGTH = WIDTH - len(_INDENT)
_MAX_EXCERPT_LENGTH = 2 * _LINE_LENGTH
_MIN_COLUMN_LENGTH = 24


def list_step_rows(lookup: Lookup, batch: FoundBatch, mixture: Mixture) -> list[dict[str, Any]]:
    """Return the rank, source, row number and an excerpt for each row of a global batch.

    An excerpt shows the row as it is before any `transform`.
    """
    entries = []
    for rank in range(batch.layout.world_size):
        task, sources = lookup.task(batch, rank)
        for index, number in enumerate(task.sources.tolist()):
            source = sources[number]
            sample = look_up_samples(source, task.request(number, [index]))
            texts = _describe_sample(source, sample.load()[0], mixture)
            for (_, row), text in zip(sample.given_row_ids().by_sample()[0], texts, strict=True):
                excerpt = _truncate(text)
                entries.append(
                    {"rank": rank, "source": source.name, "row": row, "excerpt": excerpt}
                )
    return entries


def format_rows_html(title: str, entries: list[dict[str, Any]]) -> str:
    """Format the result of `list_step_rows` as an HTML table."""
    table = [list(entries[0]), *([str(cell) for cell in entry.values()] for entry in entries)]
    return format_html_page(title, [table], [])


def format_rows_text(title: str, entries: list[dict[str, Any]]) -> str:
    """Format the result of `list_step_rows` for a terminal."""
    lines = [title, ""]
    for entry in entries:
        lines.append(
            escape_controls(f"rank {entry['rank']}  {entry['source']}  row {entry['row']}")
        )
        wrapped = textwrap.wrap(escape_controls(entry["excerpt"]), _LINE_LENGTH)
        lines += [_INDENT + line for line in wrapped]
    return "\n".join(lines)


def _describe_sample(source: Source, value: Any, mixture: Mixture) -> list[str]:
    """Return a text for each row in a sample. Only a packed sample has several."""
    if value is GONE:
        return [GONE]
    if not source.postprocess.transforms:
        value = source.postprocess(value)
    if not mixture.config.lm:
        return [_describe_row(value)]
    entries = LanguageModelBatch.from_samples([value]).origin_index[0]
    pieces = [value.tokens[entries == entry].tolist() for entry in range(int(entries.max()) + 1)]
    return list(map(mixture.tokenizer.decode if mixture.tokenizer else str, pieces))


def _describe_row(row: Any) -> str:
    """Return a row's only value, or else the start of each of its columns."""
    columns = as_mapping(row)
    if columns is None:
        return str(row)
    if len(columns) == 1:
        return str(next(iter(columns.values())))
    length = max(_MAX_EXCERPT_LENGTH // max(len(columns), 1), _MIN_COLUMN_LENGTH)
    return " | ".join(f"{name}: {str(value)[:length]}" for name, value in columns.items())


def _truncate(text: str) -> str:
    return text if len(text) <= _MAX_EXCERPT_LENGTH else f"{text[: _MAX_EXCERPT_LENGTH - 3]}..."
