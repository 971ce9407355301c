"""The order and the states of the first release, commit f215b77. They must never change."""

import json

import pytest

from support.data import ROOT
from support.release import RUNS, stint, write_data

pytestmark = pytest.mark.slow

RECORDED = json.loads((ROOT / "tests/fixtures/release_1.json").read_text())


def without_newer_keys(mapping):
    return {key: mapping[key] for key in mapping if key not in ("encoding", "trained_tokens")}


@pytest.mark.parametrize("name", RUNS)
def test_each_recorded_state_leads_to_the_recorded_batches_and_the_next_state(name):
    write_data()
    state = None
    for number in range(len(RUNS[name][1])):
        recorded = RECORDED[f"{name}/{number}"]
        found = json.loads(json.dumps(stint(name, number, state)), object_hook=without_newer_keys)
        assert found == recorded, f"stint {number}"
        state = recorded[0]["state"]
