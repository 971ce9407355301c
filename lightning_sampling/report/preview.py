"""What a config will really feed the model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from lightning_sampling.lm.notes import Note
from lightning_sampling.loading.feeds import Feeds
from lightning_sampling.loading.position import Position
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.report.plot import draw
from lightning_sampling.report.table import as_html, as_text
from lightning_sampling.sources.rows import Selection
from lightning_sampling.sources.stream import Stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TALLY = (
    "documents", "tokens", "rows", "kept_tokens", "truncated_documents", "truncated_tokens",
    "dropped_documents", "untrainable_documents", "dropped_tokens", "empty_documents",
    "tail_tokens", "trained_tokens", "long_prompt_documents", *(note.value for note in Note),
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Preview:
    """One epoch on one layout. It prints as a table, and is HTML in a notebook.

    Attributes:
        counts: Each source's samples in the epoch.
        steps: Each rank's batches in the epoch.
    """

    counts: dict[str, int]
    steps: int
    _figures: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Every figure, as values that `json` can write."""
        return dict(asdict(self)["_figures"])

    def plot(self) -> "Figure":
        """Each source's size against its share, and the mix over training. Needs matplotlib."""
        return draw(self._figures)

    def __repr__(self) -> str:
        return as_text(self._figures)

    def _repr_html_(self) -> str:
        return as_html(self._figures)


def make_preview(feeds: Feeds, layout: Layout, epoch: int, position: Position | None) -> Preview:
    mixture = feeds.mixture
    counts, steps = mixture.counts, mixture.steps(layout, Cursor(epoch))
    samples = dict(zip(mixture.names, steps.order.counts.tolist(), strict=True))
    eras = {era: counts.of_epoch(era).tolist() for era in counts.eras()}
    unshared = feeds.unshared_columns()
    sources = {}
    for index, name in enumerate(mixture.names):
        sources[name] = _source(
            mixture, index, samples[name], {e: n[index] for e, n in eras.items()}
        )
        sources[name]["unshared_columns"] = unshared.get(name, [])
        if mixture.config.lm and isinstance(mixture.sources[index].train, Stream):
            sources[name]["lm"]["train"] = _tally(streamed_tally(position, name), mixture)
            if samples[name] and (opening := mixture.opening_tally(index)):
                sources[name]["lm"]["opening"] = _tally(opening, mixture)
    for name, shares in _token_shares(mixture, samples).items():
        sources[name] |= shares
    figures = {
        "epoch": epoch,
        "epoch_size": counts.epoch_size,
        "world_size": layout.world_size,
        "batch_size": layout.batch_size,
        "steps": steps.count,
        "counts": samples,
        "left_out_samples": steps.left_out,
        "sources": sources,
        "stages": [
            {
                "from_sample": own.start,
                "counts": dict(zip(mixture.names, own.counts.tolist(), strict=True)),
            }
            for own in counts.stages
        ],
        "notes": list(dict.fromkeys(counts.notes + counts.warnings)),
    }
    return Preview(dict(samples), steps.count, figures)


def streamed_tally(position: Position | None, name: str) -> Counter[str]:
    """What packing has made of a stream so far, in the lanes that the position knows."""
    lanes = position.streams[name].known.values() if position and name in position.streams else ()
    return sum((Counter(state.tally) for state, _ in lanes), Counter[str]())


def _token_shares(mixture: Mixture, samples: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """None where a source's samples cannot be measured."""
    if not mixture.config.lm:
        return {}
    drawn = (name for name in mixture.names if samples[name])
    means = {name: mixture.tokens_per_sample(mixture.names.index(name)) for name in drawn}
    shares: dict[str, dict[str, Any]] = {name: {} for name in mixture.names}
    for unit, key in (("tokens", "token_share"), ("trained_tokens", "trained_token_share")):
        amounts = {name: samples[name] * mean[unit] for name, mean in means.items() if mean}
        total = sum(amounts.values()) if len(amounts) == len(means) else 0
        for name in shares:
            shares[name][key] = float(amounts.get(name, 0) / total) if total else None
    return shares


def _source(mixture: Mixture, index: int, samples: int, eras: Mapping[int, int]) -> dict[str, Any]:
    source, selected, tallies = (
        mixture.sources[index],
        mixture.selected[index],
        mixture.tallies[index],
    )
    size = source.train_rows

    def held_out(part: str) -> int:
        return tallies[part]["documents"] if part in tallies else len(source.held_out.get(part, ()))

    figures: dict[str, Any] = {
        "is_stream": isinstance(selected, Stream),
        "rows": source.rows,
        "train_rows": len(selected) if isinstance(selected, Selection) else size,
        "val_rows": held_out("val"),
        "test_rows": held_out("test"),
        "available_samples": size,
        "samples": samples,
        "share": samples / mixture.counts.epoch_size,
        "repeats": samples / size if size else None,
        "resample": source.config.resample,
        "epochs_to_see_all": _coverage(size, eras, source.config.resample),
        "unused": dict(source.unused),
    }
    if mixture.config.lm:
        figures["lm"] = {part: _tally(own, mixture) for part, own in tallies.items()}
    return figures


def _coverage(size: int | None, eras: Mapping[int, int], resample: str) -> int | None:
    """The epochs after which every row is sure to have been drawn, if there are such."""
    left = size or 0
    for first, end in pairwise([*eras, None]) if size else ():
        assert first is not None
        count = eras[first]
        if count >= (left if resample == "rotate" else size or 0):
            return first + 1
        if resample == "rotate" and count:
            if end is None or (end - first) * count >= left:
                return first + -(-left // count)
            left -= (end - first) * count
    return None


def _tally(tally: Counter[str], mixture: Mixture) -> dict[str, Any]:
    assert mixture.config.lm is not None
    room = tally["rows"] * mixture.config.lm.max_length
    return {key: tally[key] for key in _TALLY} | {
        "fill": tally["kept_tokens"] / room if room else None
    }
