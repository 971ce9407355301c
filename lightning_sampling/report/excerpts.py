"""The rows of one training step, for a person to read."""

import textwrap
from typing import Any

from lightning_sampling.errors import printable
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loading.lookup import Found, Lookup
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.report.table import WIDTH, html_page
from lightning_sampling.sources.fields import as_mapping
from lightning_sampling.sources.gone import GONE
from lightning_sampling.sources.reading import look_up_samples

_CHARACTERS = 2 * (WIDTH - 4)


def step_rows(lookup: Lookup, found: Found, mixture: Mixture) -> list[dict[str, Any]]:
    """One entry for each of the step's origin, with the row as it is before any `transform`."""
    entries = []
    for rank in range(found.layout.world_size):
        task, sources = lookup.task(found, rank)
        for index, number in enumerate(task.sources.tolist()):
            source = sources[number]
            sample = look_up_samples(source, task.request(number, [index]))
            value = sample.load()[0]
            texts = (
                [GONE]
                if value is GONE
                else _excerpts(
                    value if source.postprocess.transforms else source.postprocess(value), mixture
                )
            )
            for (_, row), text in zip(sample.given_row_ids().by_sample()[0], texts, strict=True):
                short = text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 3]}..."
                entries.append({"rank": rank, "source": source.name, "row": row, "excerpt": short})
    return entries


def rows_as_html(title: str, entries: list[dict[str, Any]]) -> str:
    table = [list(entries[0]), *([str(cell) for cell in entry.values()] for entry in entries)]
    return html_page(title, [table], [])


def rows_as_text(title: str, entries: list[dict[str, Any]]) -> str:
    lines = [title, ""]
    for entry in entries:
        lines.append(printable(f"rank {entry['rank']}  {entry['source']}  row {entry['row']}"))
        lines += [f"    {line}" for line in textwrap.wrap(printable(entry["excerpt"]), WIDTH - 4)]
    return "\n".join(lines)


def _excerpts(value: Any, mixture: Mixture) -> list[str]:
    if not mixture.config.lm:
        named = as_mapping(value)
        if named is None or len(named) == 1:
            return [str(value if named is None else next(iter(named.values())))]
        room = max(_CHARACTERS // max(len(named), 1), 24)
        return [" | ".join(f"{key}: {str(cell)[:room]}" for key, cell in named.items())]
    entries = LanguageModelBatch.from_samples([value]).origin_index[0]
    pieces = [value.tokens[entries == entry].tolist() for entry in range(int(entries.max()) + 1)]
    return list(map(mixture.tokenizer.decode if mixture.tokenizer else str, pieces))
