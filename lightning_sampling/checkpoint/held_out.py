"""Whether the rows that are carved out for evaluation are those that a checkpoint never saw."""

from collections.abc import Mapping
from typing import Any

from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.opening import Opened


def never_trained_on(mixture: Mixture, resumed: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """For a state: the digests of the hold-outs that were so all along, and the names of the
    sources that the run had before it was last resumed."""
    earlier = set[str]()
    if resumed:
        earlier = {*resumed["mixture"]["sources"], *resumed.get("held_out", {}).get("earlier", ())}
    # A source under a new name may be one that was trained on under its old name.
    digests = [
        held.digest
        for name, opened in mixture.opened.items()
        for role, held in opened.held_out.items()
        if (name not in earlier and earlier <= mixture.opened.keys())
        or (resumed and _was_held_out(opened, role, resumed))
    ]
    return {"digests": digests, "earlier": sorted(earlier)}


def in_doubt(mixture: Mixture, role: str, state: Mapping[str, Any] | None) -> list[str]:
    """The sources whose rows for a role may have been trained on."""
    return [
        name
        for name, opened in mixture.opened.items()
        if role in opened.held_out
        if state is None or not _was_held_out(opened, role, state)
    ]


def _was_held_out(opened: Opened, role: str, state: Mapping[str, Any]) -> bool:
    if "held_out" in state:
        return opened.held_out[role].digest in state["held_out"]["digests"]
    # Without digests, the same training rows have to stand for the same held-out ones.
    source, saved = opened.sources.get("train"), state["mixture"]["sources"].get(opened.config.name)
    now = source.signature(opened.loaded_rows) if source and saved else {}
    keys = now.keys() & {"rows", "training rows", "selection", "stream"}
    return bool(keys) and all(now[key] == saved.get(key) for key in keys)
