"""Work out what a config will feed the model in one epoch, without reading that epoch.

`make_preview` collects plain figures, which are what `Preview.to_dict` returns. The table, the HTML
and the plot are made from those figures alone. Their keys are public.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from lightning_sampling.config.schedule import UNKNOWN_STEP
from lightning_sampling.errors import join_names
from lightning_sampling.lm.row_warnings import RowWarning
from lightning_sampling.mixture.columns import BatchColumns
from lightning_sampling.mixture.duplicates import count_drawn_duplicates
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.opening import OpenSource
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import TrainingBatcher
from lightning_sampling.order.buckets import BucketBatcher
from lightning_sampling.order.history import History
from lightning_sampling.order.integers import MAX_SIZE
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.row_weights import WeightedOrder
from lightning_sampling.order.stage_sizes import StagedBatcher
from lightning_sampling.report.plot import draw
from lightning_sampling.report.run import summarize_run
from lightning_sampling.report.table import format_preview_html, format_preview_text
from lightning_sampling.state.position import Position
from lightning_sampling.state.run_length import RunLength
from lightning_sampling.state.steering import Steering
from lightning_sampling.streams.source import streams_among

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_EPOCHS_AHEAD = 100
"""How far to look for the stages and skips that start at an optimizer step."""
_PADDING_SAMPLES = 200_000
"""About this many samples are bucketed to measure the padding."""

_SUMMED_OVER_PARTITIONS = {
    "train_rows", "val_rows", "test_rows", "available_samples", "samples", "share", "token_share",
    "trained_token_share",
}  # fmt: skip
_LM_STATS = (
    "documents", "tokens", "rows", "kept_tokens", "truncated_documents", "truncated_tokens",
    "dropped_documents", "untrainable_documents", "dropped_tokens", "empty_documents",
    "tail_tokens", "trained_tokens", "long_prompt_documents", "bad_documents", "tied_pairs",
    *(note.value for note in RowWarning),
)  # fmt: skip


@dataclass(frozen=True, repr=False)
class Preview:
    """What one epoch holds, as `data.preview()` gives it. It prints as a table, or as HTML.

    Attributes:
        counts: The number of samples that each source gives in the epoch.
        steps: The number of batches that each rank gets in the epoch.

    Examples:
        >>> from lightning_sampling import SamplingDataModule
        >>> preview = SamplingDataModule({"web": range(20)}, 8).preview()
        >>> preview.counts, preview.steps
        ({'web': 20}, 3)
    """

    counts: dict[str, int]
    steps: int
    _figures: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """Return every figure, as values that `json` can write.

        Examples:
            >>> from lightning_sampling import SamplingDataModule
            >>> SamplingDataModule({"web": range(20)}).preview().to_dict()["counts"]
            {'web': 20}
        """
        return dict(asdict(self)["_figures"])

    def plot(self) -> "Figure":
        """Plot each source's size against its share, and the mix over training, with matplotlib.

        Examples:
            ```python
            data.preview().plot().savefig("mix.png")
            ```
        """
        return draw(self._figures)

    def __repr__(self) -> str:
        return format_preview_text(self._figures)

    def _repr_html_(self) -> str:
        return format_preview_html(self._figures)


class _EpochCounts(NamedTuple):
    """An epoch's samples by source and its steps, without those that are skipped."""

    samples: dict[str, int]
    steps: int
    batcher: TrainingBatcher


def make_preview(
    steering: Steering,
    columns: BatchColumns,
    epoch: int,
    position: Position,
    length: RunLength,
    max_changes: int,
) -> Preview:
    """Return the preview of an epoch, for a run that stands at a position.

    The list of stages shows at most `max_changes` of the changes in the run's history.
    """
    plan, layout, mixture = steering.plan, steering.layout, steering.plan.mixture
    run = summarize_run(steering, position, length)
    position, waiting_notes = _apply_step_events(steering, position, epoch)
    history = plan.history(position.cursor)
    samples, steps, batcher = _count_epoch(plan, layout, position, epoch)

    stages = _list_stages(plan, history, max_changes)
    notes = list(plan.describe_untrained_sources(layout).values())
    if len(history.changes) > max_changes:
        notes.append(
            f"Stages at steps, reweights and resumes change the mixture {len(history.changes):,} "
            f"times. The shares are listed for {max_changes:,} of those changes."
        )
    if mixed := _count_steps_over_layouts(plan, layout, position, epoch):
        steps, note = mixed
        notes.append(note)
    notes += waiting_notes + _describe_missing_samples(mixture, position, epoch, samples)
    notes += _describe_undrawn_samples(mixture)
    if layout.repeats > 1:
        notes.append(f"Each sample comes {layout.repeats:,} times in a row, and is counted once.")
    notes += [*mixture.notes, *mixture.counts.problems, *mixture.counts.notes]

    is_steered = bool(history.changes or position.timeline.gaps or waiting_notes)
    sources = _summarize_sources(plan, columns, layout, position, samples, is_steered)
    parents = {}
    for parent, names in mixture.partitions.items():
        parents[parent] = _sum_partitions({name: sources[name] for name in names}, mixture)
        for name in names:
            sources[name] = _without_parents_figures(sources[name])
    groups = {name: _sum_group(name, sources | parents, mixture) for name in mixture.config.groups}
    own_sizes = dict(layout.own_sizes) or mixture.config.quotas
    figures = {
        "epoch": epoch,
        "seed": mixture.config.seed,
        "epoch_size": sum(samples.values()),
        "world_size": layout.world_size,
        "batch_size": plan.batch_size_at(layout, position.cursor.at_epoch(epoch)) * layout.repeats,
        "steps": steps,
        "counts": samples,
        "batch_sizes": {name: size * layout.repeats for name, size in own_sizes.items()},
        "bucketing": _measure_bucketing(batcher),
        "left_out_samples": batcher.left_out,
        "sources": sources,
        "partitioned": parents,
        "groups": groups,
        "stream_layout": _describe_stream_layout(plan, layout, position),
        "stages": stages,
        "run": run,
        "notes": list(dict.fromkeys(notes)),
    }
    return Preview(dict(samples), steps, figures)


def _apply_step_events(
    steering: Steering, position: Position, epoch: int
) -> tuple[Position, list[str]]:
    """Move a position past the stages and skips that start at an optimizer step.

    Also return a note for each of them that lies too far ahead.
    """
    config, ahead = steering.plan.mixture.config, replace(position, streams={})
    horizon = max(epoch, position.cursor.epoch + _MAX_EPOCHS_AHEAD)
    while (due := steering.next_due(ahead)) is not None and ahead.cursor.epoch <= horizon:
        if due == UNKNOWN_STEP:
            break
        ahead = steering.simulate(ahead, horizon + 1, max(due, ahead.step) + 1)
    waiting = {
        where: f"step {step:,}" for where, step in config.at_steps.items() if step > ahead.step
    }
    for stage in config.step_stages:
        if stage.share_of_steps and stage.from_step == UNKNOWN_STEP:
            share = f"{float(stage.share_of_steps) * 100:g}%"
            waiting[stage.where] = f"{share} of a trainer's steps (give max_epochs or max_steps)"
    notes = [f"{where} waits for {start}." for where, start in waiting.items()]
    return replace(ahead, streams=position.streams), notes


def _count_epoch(
    plan: TrainingPlan, layout: Layout, position: Position, epoch: int
) -> _EpochCounts:
    """Return an epoch's samples by source and its steps, without those that are skipped."""
    mixture, start = plan.mixture, position.cursor.at_epoch(epoch)
    # The order after the epoch's last change has the counts of the whole epoch.
    order = plan.order_since_change(replace(start, position=MAX_SIZE)).epoch_order(epoch)
    # Counting an epoch's buckets takes time, so that begins where the run stands.
    has_own_count = position.cursor.window or position.cursor.steps
    cursor = position.cursor.in_epoch(epoch) if has_own_count else start
    batcher = plan.batcher(
        layout, cursor if layout.buckets else replace(start, position=order.start)
    )
    counts = batcher.samples if mixture.config.quotas else order.counts
    gaps = [gap for gap in position.timeline.gaps if gap.epoch == epoch]
    samples = {
        name: count - sum(gap.samples.get(name, 0) for gap in gaps)
        for name, count in zip(order.order_since_change.names, counts.tolist(), strict=True)
        if count or name in mixture.opened
    }
    steps = plan.steps(layout, cursor) - sum(gap.batches for gap in gaps)
    if plan.is_resized(replace(start, position=MAX_SIZE)):
        steps = _count_recorded_steps(plan, layout, position, epoch)
    return _EpochCounts(samples, steps, batcher)


def _count_recorded_steps(
    plan: TrainingPlan, layout: Layout, position: Position, epoch: int
) -> int:
    """Return the steps that a run has had in an epoch, and those that the epoch has left."""
    left = plan.batcher(layout, position.cursor).count if position.cursor.epoch == epoch else 0
    return left + sum(count for _, count in position.timeline.in_epoch(epoch, position.batch))


def _count_steps_over_layouts(
    plan: TrainingPlan, layout: Layout, position: Position, epoch: int
) -> tuple[int, str] | None:
    """Return an epoch's real steps and a note, if part of it has run on another layout."""
    timeline = position.timeline
    segments = [
        (start, count) for start, count in timeline.in_epoch(epoch, position.batch) if count
    ]
    others = {start.layout[:2] for start, _ in segments} - {(layout.batch_size, layout.world_size)}
    # A preview for another world size than the run's asks what the whole epoch would be there.
    if not others or timeline.starts[-1].layout[1] != layout.world_size:
        return None
    steps = _count_recorded_steps(plan, layout, position, epoch)
    earlier = (f"batch size {size:,} at world size {ranks:,}" for size, ranks in sorted(others))
    return steps, f"The steps include those that ran with {join_names(earlier)}."


def _describe_missing_samples(
    mixture: Mixture, position: Position, epoch: int, samples: Mapping[str, int]
) -> list[str]:
    """Return notes on what the table leaves out: skipped batches, and sources that have gone."""
    notes = [
        f"Batches {gap.batch_idx:,} to {gap.batch_idx + gap.batches - 1:,} are passed over, and "
        "not counted."
        for gap in position.timeline.gaps
        if gap.epoch == epoch and gap.batches
    ]
    return notes + [
        f"{name}, which is no longer in the config, gave {count:,} samples."
        for name, count in samples.items()
        if name not in mixture.opened
    ]


def _describe_undrawn_samples(mixture: Mixture) -> list[str]:
    """Return a note for each source in which some training samples have a weight of 0."""
    counts = Counter[str]()
    for source in (opened.sources.get("train") for opened in mixture.opened.values()):
        if source and isinstance(source.row_order, WeightedOrder):
            counts[source.parent] += len(source.row_order.weights) - source.row_order.size
    return [f"Left out of {name}. Samples of weight 0: {n:,}." for name, n in counts.items() if n]


def _list_stages(plan: TrainingPlan, history: History, max_changes: int) -> list[dict[str, Any]]:
    """List the stages that a run has had and will have, each with its start and its counts.

    Of more than `max_changes` changes, that many are taken, evenly spaced up to the last one.
    """
    changes, stages = len(history.changes), []
    taken = {-(-changes * number // max_changes) for number in range(max_changes + 1)}
    for count in sorted(taken):
        order = plan.order_after_changes(history, count)
        schedule, end = order.schedule, history.changes[count].point if count < changes else None
        for number, (epoch, position) in enumerate(schedule.starts):
            if end is None or (epoch, position) < end:
                counts = dict(zip(order.spec.sources, schedule.counts(number), strict=True))
                stages.append({
                    "from_sample": schedule.first_sample(epoch) + position,
                    "epoch": epoch,
                    "position": position,
                    "counts": dict.fromkeys(plan.mixture.names, 0) | counts,
                })  # fmt: skip
    return stages


def _describe_stream_layout(
    plan: TrainingPlan, layout: Layout, position: Position
) -> dict[str, Any] | None:
    """Return the layout that streams are divided for, their lanes, and a real rank's memory."""
    if not plan.mixture.has_divided_streams:
        return None
    real, lanes, memory = layout.readers(0), {}, 0
    for name, source in streams_among(plan.sources_at(position.cursor).values()).items():
        if not source.stream.self_sharding:
            started = position.streams.get(name)
            division = started.division if started else source.stream.divide(real)
            lanes[name] = division.lanes
            memory += division.count_open_lanes(real) * source.estimate_lane_bytes()
    ranks, workers = real.stream_layout
    return {"ranks": ranks, "workers": workers, "lanes": lanes, "bytes_per_rank": memory}


def _measure_bucketing(batcher: TrainingBatcher) -> dict[str, Any] | None:
    """Return the padding and the batch sizes over the first windows, or None with no bucketing."""
    if isinstance(batcher, StagedBatcher):
        batcher = batcher.parts[0]
    if not (isinstance(batcher, BucketBatcher) and (buckets := batcher.layout.buckets)):
        return None
    if batcher.layout.rule and not batcher.layout.rule.is_sorted:
        return None
    padding = batcher.padding(1 + max(_PADDING_SAMPLES // buckets.window, 1))._asdict()
    padding["padding"] = padding.pop("share")
    max_total = buckets.max_total and buckets.max_total * batcher.layout.repeats
    return {"max_total": max_total, "window": buckets.window, **padding}


def _summarize_sources(
    plan: TrainingPlan,
    columns: BatchColumns,
    layout: Layout,
    position: Position,
    samples: Mapping[str, int],
    is_steered: bool,
) -> dict[str, dict[str, Any]]:
    """Return the figures of each source, in which a partition counts as a source."""
    mixture, epoch_size = plan.mixture, sum(samples.values()) or 1
    epochs_to_see_all = {} if is_steered else _count_epochs_by_source(plan, layout)
    starved, unshared = plan.describe_untrained_sources(layout), columns.unshared()
    token_shares = _compute_token_shares(mixture, samples)
    duplicates = {name: count_drawn_duplicates(uses[0]) for name, uses in mixture.uses.items()}
    sources = {}
    for name, opened in mixture.opened.items():
        sources[name] = {
            **_summarize_rows(opened, samples[name], epoch_size),
            "epochs_to_see_all": epochs_to_see_all.get(name),
            "unused": {**opened.unused, **duplicates[opened.config.name]},
            "is_never_trained": name in starved,
            "notes": opened.notes,
            "unshared_columns": unshared.get(opened.config.name, []),
            **token_shares.get(name, {}),
        }
        if lm := mixture.config.lm:
            stats = {role: source.stats for role, source in opened.sources.items()}
            if stream := position.streams.get(name):
                stats["train"] = stream.stats()
            if samples[name] and "train" in opened.sources:
                stats["opening"] = opened.sources["train"].estimate_stats()
            sources[name]["lm"] = {
                role: _summarize_lm_stats(of_role, lm.max_length)
                for role, of_role in stats.items()
                if of_role is not None
            }
    return sources


def _summarize_rows(opened: OpenSource, samples: int, epoch_size: int) -> dict[str, Any]:
    """Return how many rows a source has for each role, and how much of it an epoch takes."""
    size, sources = opened.training_samples, opened.sources
    rows = {role: sources[role].rows if role in sources else 0 for role in ("train", "val", "test")}
    is_stream = bool(streams_among(sources.values()))
    return {
        "is_stream": is_stream,
        "rows": opened.loaded_rows,
        **{f"{role}_rows": count for role, count in rows.items()},
        "available_samples": size,
        "samples": samples,
        "share": samples / epoch_size,
        "repeats": samples / size if size and opened.exact_samples else None,
        "resample": opened.config.resample,
    }


def _count_epochs_by_source(plan: TrainingPlan, layout: Layout) -> dict[str, int | None]:
    """Return the epochs that a run with no change needs to train on every row of each source."""
    mixture, order = plan.mixture, plan.order_after_changes(plan.unchanged, 0)
    counts_from_epoch = {
        epoch: order.by_source_number(order.schedule.epoch_counts(epoch)).tolist()
        for epoch in order.schedule.boundary_epochs
    }
    left_out, readers = plan.most_left_out(layout), layout.readers(0)
    streams, epochs = streams_among(mixture.trainable.values()), dict[str, int | None]()
    for number, (name, opened) in enumerate(mixture.opened.items()):
        size = opened.training_samples
        counts = {epoch: of_epoch[number] for epoch, of_epoch in counts_from_epoch.items()}
        # A dropped last batch, or lanes that run ahead of others, may leave a row unseen for ever.
        may_drop_rows = left_out[number] > max(counts[0] - (size or 0), 0)
        has_uneven_lanes = name in streams and not streams[name].has_whole_passes(readers)
        if not size or may_drop_rows or has_uneven_lanes:
            epochs[name] = None
        elif row_order := opened.sources["train"].row_order:
            is_sure = isinstance(row_order, WeightedOrder) and row_order.has_all_in(counts[0])
            epochs[name] = 1 if is_sure else None
        else:
            epochs[name] = _count_epochs_to_see_all(size, counts, opened.config.resample)
    return epochs


def _count_epochs_to_see_all(size: int, counts: Mapping[int, int], resample: str) -> int | None:
    """Return after how many epochs every row is sure to have been drawn, or None for never.

    `counts` maps an epoch to the samples that the source gives in each epoch from that one on.
    """
    if resample != "rotate":
        return next((epoch + 1 for epoch, count in counts.items() if count >= size), None)
    unseen = size
    for first, end in pairwise([*counts, None]):
        assert first is not None
        if count := counts[first]:
            if end is None or (end - first) * count >= unseen:
                return first + -(-unseen // count)
            unseen -= (end - first) * count
    return None


def _compute_token_shares(
    mixture: Mixture, samples: Mapping[str, int]
) -> dict[str, dict[str, Any]]:
    """Return each source's share of the epoch's tokens, and of its trained tokens.

    All shares are None if the samples of one source cannot be measured.
    """
    if not mixture.config.lm:
        return {}
    means = {name: mixture.tokens_per_sample(name) for name in mixture.names if samples[name]}
    shares: dict[str, dict[str, Any]] = {name: {} for name in mixture.names}
    for unit, key in (("tokens", "token_share"), ("trained_tokens", "trained_token_share")):
        amounts = {name: samples[name] * mean[unit] for name, mean in means.items() if mean}
        total = sum(amounts.values()) if len(amounts) == len(means) else 0
        for name in shares:
            shares[name][key] = float(amounts.get(name, 0) / total) if total else None
    return shares


def _summarize_lm_stats(stats: Counter[str], max_length: int) -> dict[str, Any]:
    """Return what tokenizing and packing counted, and how full the sequences are."""
    capacity = stats["rows"] * max_length
    fill = stats["kept_tokens"] / capacity if capacity else None
    return {key: stats[key] for key in _LM_STATS} | {"fill": fill}


def _sum_group(
    name: str, figures: Mapping[str, dict[str, Any]], mixture: Mixture
) -> dict[str, Any]:
    """Return the figures of a group, given those of every source of the config."""
    held = {n: figures[n] for n, source in mixture.config.sources.items() if name in source.groups}
    group = _without_parents_figures(_sum_partitions(held, mixture))
    del group["partitions"]
    rows = [source["rows"] for source in held.values()]
    return group | {
        "sources": list(held),
        "rows": None if None in rows else sum(rows),
        "is_stream": any(source["is_stream"] for source in held.values()),
        "resample": None,
    }


def _sum_partitions(by_name: Mapping[str, dict[str, Any]], mixture: Mixture) -> dict[str, Any]:
    """Return the figures of a partitioned source, given those of its partitions."""
    partitions = list(by_name.values())
    parent = {**partitions[0], "partitions": list(by_name)}
    for key in parent.keys() & _SUMMED_OVER_PARTITIONS:
        values = [partition[key] for partition in partitions]
        parent[key] = None if None in values else sum(values)
    epochs = [each["epochs_to_see_all"] for each in partitions if each["available_samples"] != 0]
    parent["epochs_to_see_all"] = None if None in epochs else max(epochs, default=None)
    size = parent["available_samples"]
    parent["repeats"] = size and parent["samples"] / size
    parent["is_never_trained"] = all(partition["is_never_trained"] for partition in partitions)
    if lm := mixture.config.lm:
        totals = defaultdict[str, Counter[str]](Counter)
        for role, stats in chain.from_iterable(each["lm"].items() for each in partitions):
            totals[role].update({key: stats[key] for key in _LM_STATS})
        parent["lm"] = {role: _summarize_lm_stats(totals[role], lm.max_length) for role in totals}
    return parent


def _without_parents_figures(partition: Mapping[str, Any]) -> dict[str, Any]:
    """Return a partition's figures without those that only repeat its parent's."""
    rows = (partition["train_rows"] or 0) + partition["val_rows"] + partition["test_rows"]
    return {**partition, "rows": rows, "unused": {}, "notes": [], "unshared_columns": []}
