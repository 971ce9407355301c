"""Checkpoints of the first release, whose chats and completions may now have other tokens."""

import json

import pytest

from lightning_sampling import SamplingError

from support.data import ROOT
from support.first_encoding import ROWS, UNCHANGED, rest
from support.first_encoding import make as make_as_recorded

SAVED = json.loads((ROOT / "tests/fixtures/first_encoding.json").read_text())


def make(case, streaming, **options):
    """The recorded module, with the options that its errors now name."""
    lm = {"overflow": "truncate"} if streaming else {}
    lm |= {"keep": ["messages"]} if case == "plain" else {}
    return make_as_recorded(case, streaming, lm, **options)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("case", UNCHANGED)
def test_a_source_that_was_trained_correctly_goes_on_exactly(case, streaming):
    saved, data = SAVED[f"{case}/{streaming}"], make(case, streaming)
    loader = data.train_dataloader()
    loader.load_state_dict(saved["state"])
    assert rest(data, loader) == saved["rest"] != []


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("case", [case for case in ROWS if case not in UNCHANGED])
def test_a_source_with_corrected_tokens_is_refused_with_the_reason_and_a_way_on(case, streaming):
    state = SAVED[f"{case}/{streaming}"]["state"]
    with pytest.raises(SamplingError, match="sources.s has other tokens.*corrects.*next_epoch"):
        make(case, streaming).train_dataloader().load_state_dict(state)
    data = make(case, streaming, on_mismatch="next_epoch")
    loader = data.train_dataloader()
    with pytest.warns(UserWarning, match="goes on with epoch 1"):
        loader.load_state_dict(state)
    assert len(rest(data, loader)) == len(loader)
    make(case, streaming).train_dataloader().load_state_dict(loader.state_dict())
