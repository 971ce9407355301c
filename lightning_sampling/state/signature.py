"""Describe in plain values what a mixture's order depends on, and compare two such signatures.

A checkpoint holds a signature, so that a resume can tell what has changed. Ranks compare theirs at
setup.

>>> old = {"seed": 0, "sources": {"web": {"training rows": 90}}}
>>> list_differences(old, {"seed": 1, "sources": {"web": {"training rows": 95}}})
['seed was 0, now 1', 'sources.web: training rows was 90, now 95']
"""

import json
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from lightning_sampling.config.conditions import Condition
from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.config.module import Config
from lightning_sampling.config.schedule import StageConfig
from lightning_sampling.config.tokens import Tokens
from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.integers import make_key
from lightning_sampling.order.spec import StageSpec
from lightning_sampling.state.steering import Steering

_SOURCE_OPTIONS = ("fraction", "max_samples", "weight", "limit", "val_split", "test_split")
_MODULE_OPTIONS = (
    "seed",
    "split_seed",
    "shuffle",
    "order_kind",
    "epoch_size",
    "temperature",
    "weigh_by",
    "class_batches",
)
_LM_OPTIONS = "max_length", "packing", "overflow", "train_on", "prompts_only"
_DIGEST_MEANINGS = {
    "selection": "other rows are trained on (the data, limit, filter or a hold-out changed)",
    "row order": "its rows have other weights or classes (row_weights or class_batches changed)",
    "blocks": "it has other blocks (its files, their rows' length or on_demand changed)",
    "files": "the stream's files have other sizes",
}
"""What to say when a digest differs, since its two values would tell the user nothing."""


def make_signature(mixture: Mixture) -> dict[str, Any]:
    """Return a mixture's signature. It holds no path, so the data may move.

    The module's `options` are there only to explain a difference in other values.
    """
    config, counts = mixture.config, mixture.counts
    sources = {}
    for number, source in mixture.sources("train").items():
        opened = mixture.opened[source.name]
        sources[source.name] = {
            "samples per epoch": [int(stage.counts[number]) for stage in counts.stages],
            "resample": opened.config.resample,
            "options": {key: _to_plain(getattr(opened.config, key)) for key in _SOURCE_OPTIONS},
            **mixture.signature(source),
        }
        if source.row_order:
            sources[source.name]["row order"] = source.row_order.digest
    return {
        "seed": config.seed,
        "shuffle": config.shuffle,
        "batching": config.order_kind,
        "epoch_size": counts.epoch_size,
        "schedule": [stage.start for stage in counts.stages[1:]],
        "lm": mixture.settings["lm"],
        "sources": sources,
        "options": {"temperature": _to_plain(config.temperature), "split_seed": config.split_seed},
    }


def extract_source_signature(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a source's entry in a mixture's signature, without what the mixture added to it."""
    added = "samples per epoch", "resample", "options", "row order"
    return {key: value for key, value in entry.items() if key not in added}


def digest_options(config: Config) -> str:
    """Return a digest of the options that decide how the data is sampled, whatever it holds."""
    source_keys = *_SOURCE_OPTIONS, "resample", "partition_weights", "batch_size"
    sources = []
    for name, source in sorted(config.sources.items()):
        lm = config.lm_of(source)
        own_lm = lm and [getattr(lm, key) for key in _LM_OPTIONS]
        sources.append([name, own_lm, *(getattr(source, key) for key in source_keys)])
    stages = [
        (stage.from_epoch, stage.from_sample, stage.share_of_steps or stage.from_step, weights)
        for stage in (*config.schedule, *config.step_stages)
        for weights in sorted(stage.weights.items())
    ]
    module = [getattr(config, key) for key in _MODULE_OPTIONS] + [*config.groups.values()]
    return f"{make_key(json.dumps([module, sources, stages], sort_keys=True, default=str)):x}"


def digest_packing(config: Config) -> str:
    """Return a digest of the options that decide how long samples are, a source's own included."""

    def describe(lm: LanguageModelConfig | None) -> list[Any] | None:
        return [lm.max_length, lm.packing, lm.overflow] if lm else None

    usual = describe(config.lm)
    by_source = {name: describe(config.lm_of(source)) for name, source in config.sources.items()}
    own = {name: options for name, options in by_source.items() if options != usual}
    return f"{make_key(json.dumps([usual, own], sort_keys=True)):x}"


def list_differences(old: Mapping[str, Any], new: Mapping[str, Any], path: str = "") -> list[str]:
    """Describe each way in which two signatures differ. `path` is the config path of both."""
    found = []
    keys_are_sources = path == "sources."
    for key in dict.fromkeys([*old, *new]):
        before, now = old.get(key), new.get(key)
        # What changed to raise a revision is told from the records of the data.
        if before == now or (key in ("options", "revision") and not keys_are_sources):
            continue
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            found += list_differences(before, now, f"{path}{key}.")
        elif keys_are_sources:
            found.append(f"{path}{key}: is {'no longer' if now is None else 'newly'} trained on")
        elif key in _DIGEST_MEANINGS:
            found.append(f"{path[:-1]}: {_DIGEST_MEANINGS[key]}")
        else:
            name = f"{path[:-1]}: {key}" if " " in key and path else f"{path}{key}"
            found.append(f"{name} was {_format_value(before)}, now {_format_value(now)}")
    # Options that changed come first, as the likely cause. By themselves they are no difference.
    if found and "options" in old and not keys_are_sources:
        return list_differences(old["options"], new["options"], path) + found
    return found


def without_added_stages(
    plan: TrainingPlan, saved_signature: Mapping[str, Any], cursor: Cursor
) -> Mixture:
    """Return the mixture to compare a checkpoint with: the plan's, less its new, later stages.

    A stage that starts after the checkpoint's cursor changes nothing that has been trained on.
    """
    mixture, epoch_size = plan.mixture, saved_signature["epoch_size"]
    schedule = plan.order_since_change(cursor).schedule if cursor.history else None

    def is_added(stage: StageConfig) -> bool:
        sample = stage.from_sample or (stage.from_epoch or 0) * epoch_size
        if sample in (0, *saved_signature["schedule"]):
            return False
        if schedule is None:
            return bool(divmod(sample, epoch_size) >= cursor.point)
        # A change during the run may have given epochs other sizes.
        start = schedule.start_of(StageSpec(stage.from_epoch, stage.from_sample, {}))
        return start >= cursor.point

    kept = tuple(stage for stage in mixture.config.schedule if not is_added(stage))
    if len(kept) == len(mixture.config.schedule):
        return mixture
    try:
        return mixture.with_schedule(kept)
    except SamplingError:
        # The config is invalid without the new stages, so the checkpoint cannot have had it.
        return mixture


def describe_resharding(name: str, saved_lanes: int, steering: Steering) -> str | None:
    """Describe the change if a stream shards itself, and now has another number of readers."""
    readers = steering.layout.readers(0)
    lanes = readers.ranks * readers.workers
    if not steering.plan.mixture.opened[name].config.self_sharding or lanes == saved_lanes:
        return None
    return (
        f"sources.{name} shards itself, over {lanes} readers (ranks x workers) where there were "
        f"{saved_lanes}"
    )


def _to_plain(value: Any) -> Any:
    if isinstance(value, Condition):
        return str(value)
    if isinstance(value, Tokens):
        return f"{value:,} tokens"
    return float(value) if isinstance(value, Fraction) else value


def _format_value(value: Any) -> str:
    return str(value[0] if isinstance(value, list) and len(value) == 1 else value)
