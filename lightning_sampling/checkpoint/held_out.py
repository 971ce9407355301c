"""Tell whether the rows that a source holds out are rows that a checkpoint was not trained on.

A state that a Trainer saves has an entry `held_out`. Its `digests` are those of the hold-outs that
the run has never trained on, and `earlier` names the sources that it had before its last resume.
"""

from collections.abc import Mapping
from typing import Any

from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.opening import Opened


def never_trained_on(mixture: Mixture, resumed: Mapping[str, Any] | None) -> dict[str, list[str]]:
    """Return the `held_out` entry for a run, given the state that it has resumed from, if any."""
    earlier = set[str]()
    if resumed:
        earlier = {*resumed["mixture"]["sources"], *resumed.get("held_out", {}).get("earlier", ())}
    parents = _by_parent_name(mixture)
    # A partition may come and go with its rows, so only parents are compared.
    earlier_parents = {_find_parent_name(name, parents) for name in earlier}
    # If a source has gone, a new name may belong to the same rows, which were trained on.
    may_be_renamed = not earlier_parents <= parents.keys()
    digests = []
    for name, opened in parents.items():
        is_new = name not in earlier_parents and not may_be_renamed
        for role, held_out in opened.held_out.items():
            if is_new or (resumed and _was_held_out(opened, role, resumed)):
                digests.append(held_out.digest)
    return {"digests": digests, "earlier": sorted(earlier)}


def in_doubt(mixture: Mixture, role: str, state: Mapping[str, Any] | None) -> list[str]:
    """List the sources whose held-out rows for a role may have been trained on in a state's run."""
    return [
        name
        for name, opened in _by_parent_name(mixture).items()
        if role in opened.held_out and (state is None or not _was_held_out(opened, role, state))
    ]


def _by_parent_name(mixture: Mixture) -> dict[str, Opened]:
    """Return one entry for each source of the config. Its partitions share their hold-outs."""
    return {opened.config.name: opened for opened in mixture.opened.values()}


def _find_parent_name(name: str, parents: Mapping[str, Opened]) -> str:
    """Return the source that a saved name belongs to, even if that is no longer partitioned."""
    if name in parents:
        return name
    return next((parent for parent in parents if name.startswith(f"{parent}/")), name)


def _was_held_out(opened: Opened, role: str, state: Mapping[str, Any]) -> bool:
    """Return whether a state's run held out the rows that a source now has for a role."""
    if "held_out" in state:
        return opened.held_out[role].digest in state["held_out"]["digests"]
    # A loader's own state has no digests. The same training rows then imply the same hold-outs.
    source, saved = opened.sources.get("train"), state["mixture"]["sources"].get(opened.config.name)
    now = source.signature(opened.loaded_rows) if source and saved else {}
    keys = now.keys() & {"rows", "training rows", "selection", "stream"}
    return bool(keys) and all(now[key] == saved.get(key) for key in keys)
