"""Stand in for the record of the data, which a checkpoint of format 1 or 2 does not have.

Such a checkpoint knows its held-out rows only by the rule that chose them. So its sources keep that
release's rules, and are refused wherever the same rule may now choose other rows.

Under a Trainer, format 2 has an entry `held_out`. Its `digests` are those of the hold-outs that the
run has never trained on, and `earlier` names the sources that it had before its last resume.
"""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from lightning_sampling.config.conditions import Condition
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.recall import unknown_rows_message
from lightning_sampling.mixture.record import DataRecord, SourceRecord
from lightning_sampling.mixture.split import SizedSplit
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.on_demand.rows import BlockRows
from lightning_sampling.order.history import History
from lightning_sampling.order.integers import Ints
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection, evenly_spaced

_DIGESTED_ROW_NUMBERS = 1 << 16
_DIGESTED_ROWS = 64
_REASON = "its rows, name or options have changed, and an earlier release saved only their places"


def make_release_record(state: Mapping[str, Any], present: Collection[str]) -> DataRecord:
    """Return a record that names the sources of an earlier release's state, and no more.

    `present` are the names of the config's sources.
    """
    names = _list_sources(state, present)
    sources = {name: SourceRecord(name, True, keeps_release_rules=True) for name in names}
    return DataRecord(sources, is_from_release=True, release_lm=state["mixture"]["lm"] or {})


def find_release_refusals(state: Mapping[str, Any], mixture: Mixture) -> dict[str, str]:
    """Return, by role, why the rows that it would now get may have been trained on."""
    earlier, refusals = _list_sources(state, mixture.uses), dict[str, str]()
    # If a source has gone, a new name may belong to the same rows, which were trained on.
    may_be_renamed = not earlier <= mixture.uses.keys()
    for name, uses in mixture.uses.items():
        if name not in earlier and not (may_be_renamed and uses[0].option == "split"):
            continue
        saved = _find_signatures(state, name, mixture.uses)
        has_other_size = any(each.get("rows") not in (None, uses[0].loaded_rows) for each in saved)
        for use in uses:
            for role in use.held_out:
                if use.option == "split":
                    is_safe = _was_held_out(use, role, state, mixture)
                else:
                    is_safe = not (has_other_size and "[" in use.name)
                if not is_safe:
                    refusals.setdefault(role, unknown_rows_message(use.source, role, _REASON))
        if has_other_size and uses[0].split.classes() and not mixture.config.classes:
            refusals.setdefault(
                "classes",
                f"{uses[0].source.where}: has changed, and a checkpoint of an earlier release does "
                "not say how its classes were numbered. List them in that order in classes, and "
                "then any new ones.",
            )
    return refusals


def _list_sources(state: Mapping[str, Any], present: Collection[str]) -> set[str]:
    """Return the sources that a state's run may have trained on."""
    names = {*state["mixture"]["sources"], *state.get("held_out", {}).get("earlier", ())}
    if "history" in state:
        specs = History.from_plain(json.loads(state["history"])).specs
        names.update(name for spec in specs for name in spec.sources)
    return {_find_parent(name, present) for name in names}


def _find_parent(name: str, present: Collection[str]) -> str:
    """Return the source that a saved name belongs to, even if that is no longer partitioned."""
    if name in present:
        return name
    return next((parent for parent in present if name.startswith(f"{parent}/")), name)


def _find_signatures(
    state: Mapping[str, Any], name: str, present: Collection[str]
) -> list[Mapping[str, Any]]:
    """Return the saved signature of a source, or those of its partitions."""
    saved = state["mixture"]["sources"]
    return [saved[each] for each in saved if _find_parent(each, present) == name]


def _was_held_out(use: UsedSplit, role: str, state: Mapping[str, Any], mixture: Mixture) -> bool:
    """Return whether a state's run held out the rows that a training split now has for a role."""
    if _goes_by_hash(use, state, mixture):
        return True
    if "held_out" in state:
        return _digest(use, use.held_out[role]) in state["held_out"]["digests"]
    # A loader's own state has no digests. The same training rows then imply the same hold-outs.
    saved, keys = state["mixture"]["sources"], ("rows", "training rows", "selection", "stream")
    sources = [source for source in use.sources.get("train", ()) if source.name in saved]
    if not sources:
        # It had no weight in any stage, so nothing tells of a change, or else it was renamed.
        return use.source.name in _list_sources(state, mixture.uses)
    pairs = [(mixture.signature(source), saved[source.name]) for source in sources]
    return all(now.get(key) == before.get(key) for now, before in pairs for key in keys)


def _goes_by_hash(use: UsedSplit, state: Mapping[str, Any], mixture: Mixture) -> bool:
    """Return whether a source held out the same shares by `hold_out_by` alone, as it does now.

    Each group is then on the side that it was on, whatever has become of the rows.
    """
    source, saved = use.source, _find_signatures(state, use.source.name, mixture.uses)
    if source.hold_out_by is None or source.stratify_by is not None or "history" not in state:
        return False
    # A state does not name the column, but random subsets show that there was none.
    spec = History.from_plain(json.loads(state["history"])).specs[-1].sources.get(source.name)
    if not saved or (spec and spec.subsets is not None):
        return False
    shares = {key: getattr(source, key) for key in ("val_split", "test_split")}
    is_same_seed = state["mixture"]["options"]["split_seed"] == mixture.config.split_seed
    return (is_same_seed and not source.folds) and all(
        not isinstance(share, int | Condition)
        and saved[0]["options"][key] == (share if isinstance(share, str | None) else float(share))
        for key, share in shares.items()
    )


def _digest(use: UsedSplit, rows: Selection) -> str:
    """Return the digest that format 2 has of some held-out rows."""
    numbers = rows.numbers_at(evenly_spaced(len(rows), _DIGESTED_ROW_NUMBERS))
    digest = hashlib.sha256(np.append(numbers, len(rows)).astype("<i8").tobytes())
    if use.split.is_table or not use.split.is_custom:
        for address in rows.locate(evenly_spaced(len(rows), _DIGESTED_ROWS)):
            with fork_generators(0), suppress(Exception):
                digest.update(b"\0".join(_stable_bytes(_read(use, rows, address[None]))))
    return digest.hexdigest()[:32]


def _read(use: UsedSplit, rows: Selection, addresses: Ints) -> list[Any]:
    """Return what format 2 digested: a stream's rows after `map`, and any others before it."""
    if not isinstance(use.split, SizedSplit):
        return rows.rows.read(addresses)
    loaded, numbers = use.split.rows, rows.origin_rows(addresses)
    return loaded.file_digests(numbers) if isinstance(loaded, BlockRows) else loaded.read(numbers)


def _stable_bytes(value: Any) -> Iterator[bytes]:
    """Yield a value's content. Unlike a pickle, it is the same under any version of Python."""
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _stable_bytes(item)
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif hasattr(value, "__array__") or hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        if array.dtype == object:
            yield from _stable_bytes(array.tolist())
        else:
            yield array.tobytes()
