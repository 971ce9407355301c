"""The rows of one training step, for a person to read."""

import textwrap
from typing import Any

from lightning_sampling.errors import printable
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loading.feeds import Feeds
from lightning_sampling.loading.lookup import task_at
from lightning_sampling.loading.origin import origin_of
from lightning_sampling.loading.tasks import Receipt
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.integers import ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.report.table import WIDTH, html_page
from lightning_sampling.sources.fields import as_mapping, pick
from lightning_sampling.sources.stream import Stream

_CHARACTERS = 2 * (WIDTH - 4)


def step_rows(
    all_feeds: Feeds, layout: Layout, cursor: Cursor, batch_idx: int
) -> list[dict[str, Any]]:
    """One entry for each of the step's origin, with the row as it is before any `transform`."""
    mixture, feeds = all_feeds.mixture, all_feeds.of("train")
    task = task_at(mixture, feeds, layout, cursor, batch_idx)
    size, entries = len(task.sources), []
    for rank in range(layout.world_size):
        for place in layout.cut(ints([0]), ints([size]), rank)[0].tolist():
            one = task._replace(sources=task.sources[[place]], addresses=task.addresses[[place]])
            source = int(one.sources[0])
            feed = feeds[source]
            assert not isinstance(feed.samples, Stream)
            value = feed.samples.read(one.addresses, task.deals.get(source, 0))[0]
            texts = _excerpts(value if feed.transform else pick(value, feed.fields), mixture)
            for row, text in zip(origin_of(one, Receipt(), feeds).rows, texts, strict=True):
                short = text if len(text) <= _CHARACTERS else f"{text[: _CHARACTERS - 3]}..."
                entries.append({"rank": rank, "source": feed.name, "row": row, "excerpt": short})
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
        return [" | ".join(f"{key}: {str(own)[:room]}" for key, own in named.items())]
    entries = LanguageModelBatch.from_samples([value]).origin_index[0]
    pieces = [value.tokens[entries == entry].tolist() for entry in range(int(entries.max()) + 1)]
    return list(map(mixture.tokenizer.decode if mixture.tokenizer else str, pieces))
