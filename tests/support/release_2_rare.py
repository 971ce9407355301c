"""Runs of the second release, commit 5042834, that a later one cannot simply go on with.

They use the public API alone. To record them, put that release's source first on the path:

    PYTHONPATH=RELEASE:tests python -P -m support.release_2_rare tests/fixtures/release_2/rare.json
"""

import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

from lightning_sampling import SamplingDataModule

from support.data import drawn, write_shards


def length(row):
    return 1 + row * 7 % 9


def fails_often(row):
    return {"id": row["id"] // (row["id"] % 5 < 2)}


def write_data():
    write_shards("shards", [40, 40])
    cells = ["2.5" if row in (4200, 4300) else str(row) for row in range(4400)]
    Path("late.csv").write_text("\n".join(["x", *cells]))


def bucketed(names, **options):
    sources = {name: {"dataset": range(40), "weight": 1} for name in names}
    options = {"bucketing": {"by": length, "window": 60}, **options}
    return SamplingDataModule(sources, 4, epoch_size=100, on_mismatch="continue", **options)


def with_bad_neighbours():
    source = {"path": "shards", "streaming": True, "shuffle_buffer": 4, "max_samples": 80}
    return SamplingDataModule({"s": {**source, "transform": fails_often, "max_bad_rows": 80}}, 4)


def with_a_late_float(**load):
    source = {"path": "late.csv", "streaming": True, "max_samples": 4390, "load": load}
    return SamplingDataModule({"s": {**source, "max_bad_rows": 2}}, 500, shuffle=False)


SESSIONS = {
    "bad neighbours": [(with_bad_neighbours, 2)],
    "a late float": [(with_a_late_float, 2)],
    "a source gone and back": [
        (lambda: bucketed("abc"), 3),
        (lambda: bucketed("ac"), 0),
        (lambda: bucketed("abc"), 5),
    ],
}


def go_on(data, state, steps=None):
    """Return the next steps after a state, and the state after those."""
    if state:
        data.load_state_dict(state)
    given = drawn(data, islice(data.train_dataloader(), steps))
    return json.loads(json.dumps([given, data.state_dict()]))


def ends_of(steps):
    """Return each step's last four rows, which also tell whether an earlier one was left out."""
    return [step[-4:] for step in steps]


def record(name):
    past, state = [], None
    for make, steps in SESSIONS[name]:
        given, state = go_on(make(), state, steps)
        past += given
    rest, _ = go_on(make(), state)
    return {"past": ends_of(past), "state": state, "rest": ends_of(rest)}


if __name__ == "__main__":
    from support import release_2_rare

    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{scratch}/cache"
        write_data()
        recorded = {name: release_2_rare.record(name) for name in SESSIONS}
        target.write_text(json.dumps(recorded, separators=(",", ":")).replace(scratch, "") + "\n")
