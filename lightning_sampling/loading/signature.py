"""What a mixture's order depends on, in plain values, and how two of those differ."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.rows import Selection
from lightning_sampling.sources.stream import Stream

_SOURCE_OPTIONS = ("fraction", "max_samples", "weight", "limit", "val_split", "test_split")
_OPAQUE = {
    "selection": "other rows are trained on (limit, filter, a hold-out or split_seed changed)",
    "files": "the stream's files have other sizes",
}


def signature(mixture: Mixture) -> dict[str, Any]:
    """No path is in it, so data may move. `options` only serve to explain a difference."""
    config, counts, lm = mixture.config, mixture.counts, mixture.config.lm
    sources = {}
    for index, samples in mixture.samples("train").items():
        source = mixture.sources[index]
        own: dict[str, Any] = {
            "samples per epoch": [int(stage.counts[index]) for stage in counts.stages],
            "resample": source.config.resample,
            "options": {key: _plain(getattr(source.config, key)) for key in _SOURCE_OPTIONS},
        }
        if isinstance(samples, Stream):
            own["stream"] = {
                "parts": len(samples.parts),
                "files": f"{make_key(*(part.size or 0 for part in samples.parts)):x}",
                "shuffle_buffer": samples.window,
                "self_sharding": samples.self_sharding,
                "first row": samples.first_row,
                "last row": samples.last_row,
            }
        elif isinstance(selected := mixture.selected[index], Selection):
            own |= {"rows": source.rows, "training rows": len(selected)}
            own["selection"] = _fingerprint(selected)
            if tally := mixture.tallies[index].get("train"):
                own |= {"tokens": tally["tokens"], "packed rows": tally["rows"]}
        sources[source.config.name] = own
    return {
        "seed": config.seed,
        "shuffle": config.shuffle,
        "batching": config.batching,
        "epoch_size": counts.epoch_size,
        "schedule": [stage.start for stage in counts.stages[1:]],
        "lm": lm and {key: getattr(lm, key) for key in ("max_length", "packing", "overflow")},
        "sources": sources,
        "options": {"temperature": _plain(config.temperature), "split_seed": config.split_seed},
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


def _fingerprint(rows: Selection) -> str:
    probes = np.arange(64) * (len(rows) - 1) // 63
    return f"{make_key(*rows.origin_rows(rows.locate(probes)).tolist()):x}"
