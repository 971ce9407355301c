"""What a config will really feed the model."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.lm.notes import Note
from lightning_sampling.mixture.columns import Columns
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.opening import Opened
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.batchers import Cursor
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.plot import draw
from lightning_sampling.report.table import as_html, as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TALLY = (
    "documents", "tokens", "rows", "kept_tokens", "truncated_documents", "truncated_tokens",
    "dropped_documents", "untrainable_documents", "dropped_tokens", "empty_documents",
    "tail_tokens", "trained_tokens", "long_prompt_documents", "bad_documents",
    *(note.value for note in Note),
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


def make_preview(
    plan: TrainingPlan, columns: Columns, layout: Layout, epoch: int, position: Position
) -> Preview:
    mixture, batcher = plan.mixture, plan.batcher(layout, Cursor(epoch))
    counts, samples = (
        mixture.counts,
        dict(zip(mixture.names, batcher.samples.tolist(), strict=True)),
    )
    eras = {era: counts.of_epoch(era).tolist() for era in counts.eras()}
    losses, starved = plan.most_left_out(layout), plan.starved(layout)
    readers = layout.readers(0)
    unshared, shares = columns.unshared(), _token_shares(mixture, samples)
    sources = {}
    for number, (name, opened) in enumerate(mixture.opened.items()):
        by_era = {era: of_era[number] for era, of_era in eras.items()}
        sources[name] = _source(opened, samples[name], counts.epoch_size, by_era)
        source, size = opened.sources.get("train"), opened.training_samples or 0
        # Left-out samples, and lanes that run ahead of others, leave rows unseen for any time.
        if losses[number] > max(by_era[0] - size, 0) or (
            source and not source.has_whole_passes(readers)
        ):
            sources[name]["epochs_to_see_all"] = None
        sources[name] |= {"is_never_trained": name in starved, "notes": opened.notes}
        sources[name] |= {"unshared_columns": unshared.get(name, []), **shares.get(name, {})}
        if lm := mixture.config.lm:
            at = position.streams.get(name)
            tallies = {role: source.tally(at) for role, source in opened.sources.items()}
            tallies["opening"] = opened.sources["train"].opening_tally() if samples[name] else None
            sources[name]["lm"] = {
                role: _tally(tally, lm.max_length)
                for role, tally in tallies.items()
                if tally is not None
            }
    figures = {
        "epoch": epoch,
        "seed": mixture.config.seed,
        "epoch_size": counts.epoch_size,
        "world_size": layout.world_size,
        "batch_size": layout.batch_size,
        "steps": batcher.count,
        "counts": samples,
        "left_out_samples": batcher.left_out,
        "sources": sources,
        "stages": [
            {
                "from_sample": stage.start,
                "counts": dict(zip(mixture.names, stage.counts.tolist(), strict=True)),
            }
            for stage in counts.stages
        ],
        "notes": list(
            dict.fromkeys([*starved.values(), *mixture.notes, *counts.warnings, *counts.notes])
        ),
    }
    return Preview(dict(samples), batcher.count, figures)


def _token_shares(mixture: Mixture, samples: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """None where a source's samples cannot be measured."""
    if not mixture.config.lm:
        return {}
    drawn = (name for name in mixture.names if samples[name])
    means = {name: mixture.tokens_per_sample(name) for name in drawn}
    shares: dict[str, dict[str, Any]] = {name: {} for name in mixture.names}
    for unit, key in (("tokens", "token_share"), ("trained_tokens", "trained_token_share")):
        amounts = {name: samples[name] * mean[unit] for name, mean in means.items() if mean}
        total = sum(amounts.values()) if len(amounts) == len(means) else 0
        for name in shares:
            shares[name][key] = float(amounts.get(name, 0) / total) if total else None
    return shares


def _source(
    opened: Opened, samples: int, epoch_size: int, eras: Mapping[int, int]
) -> dict[str, Any]:
    size, resample, sources = opened.training_samples, opened.config.resample, opened.sources
    rows = {role: sources[role].rows if role in sources else 0 for role in ("train", "val", "test")}
    is_stream = any(source.is_stream for source in sources.values())
    # A stream's length counts the rows before its filter.
    is_counted = size and not (is_stream and opened.config.filter)
    return {
        "is_stream": is_stream,
        "rows": opened.loaded_rows,
        **{f"{role}_rows": count for role, count in rows.items()},
        "available_samples": size,
        "samples": samples,
        "share": samples / epoch_size,
        "repeats": samples / size if size and is_counted else None,
        "resample": resample,
        "epochs_to_see_all": _coverage(size, eras, resample),
        "unused": dict(opened.unused),
    }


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


def _tally(tally: Counter[str], max_length: int) -> dict[str, Any]:
    room = tally["rows"] * max_length
    return {key: tally[key] for key in _TALLY} | {
        "fill": tally["kept_tokens"] / room if room else None
    }
