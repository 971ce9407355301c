"""A language-model run of the second release resumes exactly, given the option that is named."""

import json

import pytest

from lightning_sampling import SamplingError

from support.data import ROOT
from support.release_2_lm import RUNS, go_on, make

pytestmark = pytest.mark.filterwarnings("ignore:.*too few (blocks|row groups)")

RECORDED = json.loads((ROOT / "tests/fixtures/release_2/lm.json").read_text())
TRUNCATE = "lm.overflow.* truncate,", {"overflow": "truncate"}, None
NEEDED = {
    "long rows": TRUNCATE,
    "long rows of a stream": TRUNCATE,
    "long rows on demand": ("a.lm.overflow", None, {"lm": {"overflow": "truncate"}}),
    "split pairs": TRUNCATE,
    "masked tokens": ("sources.a.lm.packing: concat", None, {"lm": {"packing": "concat"}}),
    "labels": ("label to lm.keep", {"keep": ["label"]}, None),
    "schemas of a stream": TRUNCATE,
    "dropped schemas": (r"lm.allow_dropped: \[tools\]", {"allow_dropped": ["tools"]}, None),
}
"""For each run that now stops: what the error says, and the changes to `lm` and to its source."""


@pytest.mark.parametrize("name", RUNS)
def test_a_run_keeps_its_samples_through_later_saves(name):
    state, (message, *changes) = RECORDED[name]["state"], NEEDED.get(name, [None])
    if message:
        with pytest.raises(SamplingError, match=message):
            go_on(make(name), state)
    first, later = go_on(make(name, *changes), state, 1)
    rest, _ = go_on(make(name, *changes), json.loads(json.dumps(later)))
    assert rest and first + rest == RECORDED[name]["rest"]


def test_any_other_overflow_is_a_mismatch():
    with pytest.raises(SamplingError, match="lm.overflow was None, now drop"):
        go_on(make("long rows", {"overflow": "drop"}), RECORDED["long rows"]["state"])
