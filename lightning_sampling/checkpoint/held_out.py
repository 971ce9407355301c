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
    wholes = {opened.config.name: opened for opened in mixture.opened.values()}
    # A partition may come and go with its rows.
    was = {_whole_of(name, wholes) for name in earlier}
    # A source under a new name may be one that was trained on under its old name.
    digests = [
        held.digest
        for name, opened in wholes.items()
        for role, held in opened.held_out.items()
        if (name not in was and was <= wholes.keys())
        or (resumed and _was_held_out(opened, role, resumed))
    ]
    return {"digests": digests, "earlier": sorted(earlier)}


def in_doubt(mixture: Mixture, role: str, state: Mapping[str, Any] | None) -> list[str]:
    """The sources whose rows for a role may have been trained on."""
    return [
        name
        for name, opened in {each.config.name: each for each in mixture.opened.values()}.items()
        if role in opened.held_out
        if state is None or not _was_held_out(opened, role, state)
    ]


def _whole_of(name: str, wholes: Mapping[str, Opened]) -> str:
    """Whether or not it is still partitioned."""
    longer = (whole for whole in wholes if name.startswith(f"{whole}/"))
    return name if name in wholes else next(longer, name)


def _was_held_out(opened: Opened, role: str, state: Mapping[str, Any]) -> bool:
    if "held_out" in state:
        return opened.held_out[role].digest in state["held_out"]["digests"]
    # Without digests, the same training rows have to stand for the same held-out ones.
    source, saved = opened.sources.get("train"), state["mixture"]["sources"].get(opened.config.name)
    now = source.signature(opened.loaded_rows) if source and saved else {}
    keys = now.keys() & {"rows", "training rows", "selection", "stream"}
    return bool(keys) and all(now[key] == saved.get(key) for key in keys)
