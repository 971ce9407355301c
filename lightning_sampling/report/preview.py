"""What a config will really feed the model."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.steering import Steering
from lightning_sampling.errors import listing
from lightning_sampling.lm.notes import Note
from lightning_sampling.mixture.columns import Columns
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.opening import Opened
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.batchers import TrainingBatcher
from lightning_sampling.plan.buckets import BucketBatcher
from lightning_sampling.plan.integers import MAX_SIZE
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.plot import draw
from lightning_sampling.report.stages import stages_of
from lightning_sampling.report.table import as_html, as_text
from lightning_sampling.streams.source import streams_among

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_EPOCHS_AHEAD, _PADDING_SAMPLES = 100, 200_000
_SUMMED = {
    "train_rows", "val_rows", "test_rows", "available_samples", "samples", "share", "token_share",
    "trained_token_share",
}  # fmt: skip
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
    plan: TrainingPlan,
    columns: Columns,
    layout: Layout,
    epoch: int,
    position: Position,
    most_changes: int,
) -> Preview:
    mixture, counts = plan.mixture, plan.mixture.counts
    position, waiting = _foreseen(Steering(plan, layout), position, epoch)
    history, first = plan.history(position.cursor), position.cursor.at_epoch(epoch)
    last = plan.course(replace(first, position=MAX_SIZE)).order(epoch)
    # From where the run stands, since counting an epoch's buckets takes time.
    here = position.cursor.in_epoch(epoch) if position.cursor.window else first
    batcher = plan.batcher(layout, here if layout.buckets else replace(first, position=last.start))
    counted = batcher.samples if mixture.config.quotas else last.counts
    gaps = [gap for gap in position.timeline.gaps if gap.epoch == epoch]
    samples = {
        name: count - sum(gap.samples.get(name, 0) for gap in gaps)
        for name, count in zip(last.course.names, counted.tolist(), strict=True)
        if count or name in mixture.opened
    }
    total, steps = sum(samples.values()), plan.steps(layout, here) - sum(g.batches for g in gaps)
    course = plan.course_after(plan.unchanged, 0)
    eras = {
        era: course.numbered(course.schedule.of_epoch(era)).tolist() for era in course.schedule.eras
    }
    is_steered = bool(history.changes or position.timeline.gaps or waiting)
    stages, notes = stages_of(plan, history, most_changes)
    stints = [stint for stint in position.timeline.in_epoch(epoch, position.batch) if stint[1]]
    sizes = {start.layout[:2] for start, _ in stints} - {(layout.batch_size, layout.world_size)}
    # Another world size than the run's asks what the epoch would be there.
    if sizes and position.timeline.starts[-1].layout[1] == layout.world_size:
        rest = plan.batcher(layout, position.cursor).count * (position.cursor.epoch == epoch)
        steps = rest + sum(batches for _, batches in stints)
        earlier = listing(f"batch size {size:,} at world size {n:,}" for size, n in sorted(sizes))
        notes.append(f"The steps include those that ran with {earlier}.")
    notes += waiting + [
        f"Batches {gap.batch_idx:,} to {gap.batch_idx + gap.batches - 1:,} are passed over, and "
        "not counted."
        for gap in gaps
        if gap.batches
    ]
    notes += [
        f"{name}, which is no longer in the config, gave {samples[name]:,} samples."
        for name in samples
        if name not in mixture.opened
    ]
    losses, starved = plan.most_left_out(layout), plan.starved(layout)
    readers = layout.readers(0)
    unshared, shares = columns.unshared(), _token_shares(mixture, samples)
    sources, streams = {}, streams_among(mixture.trainable.values())
    for number, (name, opened) in enumerate(mixture.opened.items()):
        by_era = {era: of_era[number] for era, of_era in eras.items()}
        sources[name] = _source(opened, samples[name], total or 1, by_era)
        source, size = opened.sources.get("train"), opened.training_samples or 0
        # Changes, left-out samples and lanes that run ahead leave rows unseen for any time.
        if (
            is_steered
            or losses[number] > max(by_era[0] - size, 0)
            or (name in streams and not streams[name].has_whole_passes(readers))
        ):
            sources[name]["epochs_to_see_all"] = None
        sources[name] |= {"is_never_trained": name in starved, "notes": opened.notes}
        sources[name] |= {
            "unshared_columns": unshared.get(opened.config.name, []),
            **shares.get(name, {}),
        }
        if lm := mixture.config.lm:
            at = position.streams.get(name)
            tallies = {role: source.stats for role, source in opened.sources.items()}
            if at:
                tallies["train"] = at.stats()
            tallies["opening"] = source.estimate_stats() if source and samples[name] else None
            sources[name]["lm"] = {
                role: _tally(tally, lm.max_length)
                for role, tally in tallies.items()
                if tally is not None
            }
    figures = {
        "epoch": epoch,
        "seed": mixture.config.seed,
        "epoch_size": total,
        "world_size": layout.world_size,
        "batch_size": layout.batch_size,
        "steps": steps,
        "counts": samples,
        "batch_sizes": dict(layout.own_sizes) or mixture.config.quotas,
        "bucketing": _bucketing(batcher),
        "left_out_samples": batcher.left_out,
        "sources": sources,
        "partitioned": {
            whole: _whole({name: sources[name] for name in names}, mixture)
            for whole, names in mixture.partitions.items()
        },
        "stages": stages,
        "notes": list(
            dict.fromkeys(
                [*starved.values(), *notes, *mixture.notes, *counts.warnings, *counts.notes]
            )
        ),
    }
    return Preview(dict(samples), steps, figures)


def _bucketing(batcher: TrainingBatcher) -> dict[str, Any] | None:
    if not (isinstance(batcher, BucketBatcher) and (buckets := batcher.layout.buckets)):
        return None
    padding = batcher.padding(1 + max(_PADDING_SAMPLES // buckets.window, 1))._asdict()
    padding["padding"] = padding.pop("share")
    return {"max_total": buckets.max_total, "window": buckets.window, **padding}


def _whole(partitions: Mapping[str, dict[str, Any]], mixture: Mixture) -> dict[str, Any]:
    """Their sums. What they all have of their source is taken from them, and stands here once."""
    parts = list(partitions.values())
    whole = {**parts[0], "partitions": list(partitions)}
    for key in whole.keys() & _SUMMED:
        whole[key] = None if whole[key] is None else sum(part[key] for part in parts)
    epochs = [part["epochs_to_see_all"] for part in parts if part["available_samples"]]
    whole["epochs_to_see_all"] = None if None in epochs else max(epochs, default=None)
    whole["repeats"] = whole["available_samples"] and whole["samples"] / whole["available_samples"]
    whole["is_never_trained"] = all(part["is_never_trained"] for part in parts)
    if lm := mixture.config.lm:
        tallies = defaultdict[str, Counter[str]](Counter)
        for role, tally in chain.from_iterable(part["lm"].items() for part in parts):
            tallies[role].update({key: tally[key] for key in _TALLY})
        whole["lm"] = {role: _tally(tally, lm.max_length) for role, tally in tallies.items()}
    for part in parts:
        rows = part["train_rows"] + part["val_rows"] + part["test_rows"]
        part |= {"rows": rows, "unused": {}, "notes": [], "unshared_columns": []}
    return whole


def _foreseen(steering: Steering, position: Position, epoch: int) -> tuple[Position, list[str]]:
    """Past the stages and skips at optimizer steps, and a note for each that is too far off."""
    config, ahead = steering.plan.mixture.config, replace(position, streams={})
    horizon = max(epoch, position.cursor.epoch + _EPOCHS_AHEAD)
    while (due := steering.next_due(ahead)) is not None and ahead.cursor.epoch <= horizon:
        ahead = steering.foreseen(ahead, horizon + 1, max(due, ahead.step) + 1)
    notes = [
        f"{where} waits for step {step:,}."
        for where, step in config.at_steps.items()
        if step > ahead.step
    ]
    return replace(ahead, streams=position.streams), notes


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
    is_stream = bool(streams_among(sources.values()))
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
