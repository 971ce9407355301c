"""What a mixture's order depends on, in plain values, and how two of those differ."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from lightning_sampling.mixture.mixture import Mixture

_SOURCE_OPTIONS = ("fraction", "max_samples", "weight", "limit", "val_split", "test_split")
_OPAQUE = {
    "selection": "other rows are trained on (limit, filter, a hold-out or split_seed changed)",
    "blocks": "on_demand was switched, or its files are cut into other blocks",
    "files": "the stream's files have other sizes",
}


def signature(mixture: Mixture) -> dict[str, Any]:
    """No path is in it, so data may move. `options` only serve to explain a difference."""
    config, counts = mixture.config, mixture.counts
    sources = {}
    for number, source in mixture.sources("train").items():
        opened = mixture.opened[source.name]
        sources[source.name] = {
            "samples per epoch": [int(stage.counts[number]) for stage in counts.stages],
            "resample": opened.config.resample,
            "options": {key: _plain(getattr(opened.config, key)) for key in _SOURCE_OPTIONS},
            **mixture.signature(source),
        }
    return {
        "seed": config.seed,
        "shuffle": config.shuffle,
        "batching": config.order_kind,
        "epoch_size": counts.epoch_size,
        "schedule": [stage.start for stage in counts.stages[1:]],
        "lm": mixture.settings["lm"],
        "sources": sources,
        "options": {"temperature": _plain(config.temperature), "split_seed": config.split_seed},
    }


def of_source(entry: Mapping[str, Any]) -> dict[str, Any]:
    """The source's own part of its entry in a signature."""
    return {
        key: entry[key] for key in entry if key not in ("samples per epoch", "resample", "options")
    }


def differences(old: Mapping[str, Any], new: Mapping[str, Any], path: str = "") -> list[str]:
    found = []
    for key in dict.fromkeys([*old, *new]):
        before, now = old.get(key), new.get(key)
        is_source = path == "sources."
        if before == now or (key == "options" and not is_source):
            continue
        if isinstance(before, Mapping) and isinstance(now, Mapping):
            found += differences(before, now, f"{path}{key}.")
        elif is_source:
            found.append(f"{path}{key}: is {'no longer' if now is None else 'newly'} trained on")
        elif key in _OPAQUE:
            found.append(f"{path[:-1]}: {_OPAQUE[key]}")
        else:
            name = f"{path[:-1]}: {key}" if " " in key and path else f"{path}{key}"
            found.append(f"{name} was {_shown(before)}, now {_shown(now)}")
    if found and "options" in old and path != "sources.":
        return differences(old["options"], new["options"], path) + found
    return found


def _plain(value: Any) -> Any:
    return float(value) if isinstance(value, Fraction) else value


def _shown(value: Any) -> str:
    return str(value[0] if isinstance(value, list) and len(value) == 1 else value)
