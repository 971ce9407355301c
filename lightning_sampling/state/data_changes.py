"""Compare the data that a state remembers with the data of an open mixture."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.numbering import describe_other_numbers
from lightning_sampling.mixture.record import DataRecord
from lightning_sampling.mixture.results import describe_other_results
from lightning_sampling.state.release_data import find_release_refusals, make_release_record


class DataChanges(NamedTuple):
    """How the training data differs from a checkpoint's."""

    mismatches: list[str]
    other_results: set[str]
    """The sources whose `map`, tokenizer or template gives other results."""


def read_record(state: Mapping[str, Any], sources: Collection[str]) -> DataRecord:
    """Return what a state remembers of its data. `sources` are the names in the config."""
    if state["version"] < 3:
        return make_release_record(state, sources)
    return DataRecord.from_text(state["data"])


def is_open_for(mixture: Mixture, record: DataRecord) -> bool:
    """Return whether a mixture is what opening its config under a saved record would give."""
    if record.is_from_release:
        return mixture.saved.is_from_release and mixture.saved.text == record.text
    is_saved = not mixture.saved.is_from_release and mixture.saved.text == record.text
    return is_saved or mixture.record.text == record.text


def find_refusals(state: Mapping[str, Any], mixture: Mixture) -> dict[str, str]:
    """Return an error's message for each role whose rows the state's run may have trained on.

    The mixture must be open for the state's record. The key `classes` refuses every role.
    """
    is_from_release = state["version"] < 3
    if not is_from_release and mixture.saved.text != state["data"]:
        return {}
    recalls = reversed(mixture.recalls.values())
    refusals = {role: message for recall in recalls for role, message in recall.refusals.items()}
    return refusals | (find_release_refusals(state, mixture) if is_from_release else {})


def find_changes(state: Mapping[str, Any], mixture: Mixture) -> DataChanges:
    """Compare the sources that a state's run draws on. The mixture must be open for its record."""
    changes, saved = DataChanges([], set()), mixture.saved
    if state["version"] < 3 or saved.text != state["data"]:
        return changes
    drawn = {source.parent for source in mixture.sources("train").values()}
    for name, recall in mixture.recalls.items():
        if not (name in drawn and recall.saved_name == name and recall.was_trained):
            continue
        results = describe_other_results(
            saved.sources[name].results, mixture.record.sources[name].results
        )
        if recall.change:
            results = [recall.change]
        elif recall.matches["split"].is_read_otherwise:
            results = ["its files give other rows than they did (load changed)"]
        if results:
            changes.other_results.add(name)
        changes.mismatches.extend(f"{recall.source.where}: {change}" for change in results)
        if recall.overridden:
            kept = f"{recall.source.where}: other rows would be held out, but the checkpoint's stay"
            changes.mismatches.extend([*recall.overridden.values(), kept])
    changes.mismatches.extend(describe_other_numbers(saved.classes, mixture.record.classes))
    return changes
