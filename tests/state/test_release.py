"""The order and the states of the first release, commit f215b77. They must never change."""

import json

import pytest

from lightning_sampling import SamplingDataModule
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lane_reader import LaneReader
from lightning_sampling.streams.lanes import LaneState

from support.data import ROOT
from support.release import RUNS, stint, write_data

pytestmark = pytest.mark.slow

RECORDED = json.loads((ROOT / "tests/fixtures/release_1.json").read_text())


def as_first_release(mapping):
    """Reduce part of a state of the newest format to what the first release wrote."""
    if "version" in mapping:
        assert mapping["version"] == 3
        mapping["version"] = 1
    newer = "encoding", "trained_tokens", "probe", "lineage", "identity", "history"
    newer += ("replaces in turn", "data", "division", "stream_layout", "packing_digest")
    return {key: mapping[key] for key in mapping if key not in newer}


def bring_forward(name, by_rank):
    """A rank may hold an earlier state of another's lane, which must lead to the recorded one."""
    mixture = core_of(SamplingDataModule(seed=3, **RUNS[name][0])).mixture
    for rank, result in enumerate(by_rank):
        for source, saved in result["state"]["streams"].items():
            stream, lanes = mixture.opened[source].sources["train"].stream, saved["lanes"]
            division = Division(*saved["division"])
            for entry in saved["known"]:
                lane, serial, plain = entry
                if lanes > 1 and lane * len(by_rank) // lanes != rank:
                    reader = LaneReader(stream, lane, division, LaneState.from_plain(plain))
                    reader.reach(serial - 1)
                    entry[2] = reader.state.to_plain()
    return by_rank


def count_lanes(state):
    return [stream["lanes"] for stream in state["streams"].values()]


@pytest.mark.parametrize("name", RUNS)
def test_each_recorded_state_leads_to_the_recorded_batches_and_the_next_state(name):
    write_data()
    state = None
    for number in range(len(RUNS[name][1])):
        recorded = RECORDED[f"{name}/{number}"]
        by_rank = bring_forward(name, stint(name, number, state))
        found = json.loads(json.dumps(by_rank), object_hook=as_first_release)
        # On other readers that release dealt the lanes anew, where they are now kept.
        is_dealt_anew = state and count_lanes(state) != count_lanes(recorded[0]["state"])
        if is_dealt_anew:
            assert count_lanes(found[0]["state"]) == count_lanes(state)
            assert found[0]["validation"] == recorded[0]["validation"]
        else:
            assert found == recorded, f"stint {number}"
        state = recorded[0]["state"]
