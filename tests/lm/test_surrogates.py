"""Half of an emoji is named with its row, in every form."""

import pytest

from lightning_sampling import SamplingError

from support.chats import tokenizer
from support.data import read_all, write_jsonl

HALF = "cut here \ud83d"
MESSAGE = r"sources.s, row 1\b.*: has '\\ud83d', half of a character, after '.*cut here '.* in map"
QUESTION = {"role": "user", "content": "Q"}
ANSWER = {"role": "assistant", "content": "A"}
CALL = {"function": {"name": "f", "arguments": {"a": [HALF]}}}
PLAIN_FORMS = [
    {"text": HALF},
    {"prompt": HALF, "completion": "A"},
    {"prompt": "Q", "chosen": "A", "rejected": HALF},
    {"instruction": "Q", "output": HALF},
    {"messages": [QUESTION, {**ANSWER, "content": [{"type": "text", "text": HALF}]}]},
    {"system": HALF, "messages": [QUESTION, ANSWER]},
]
TOOL_FORMS = [
    {"messages": [QUESTION, {**ANSWER, "tool_calls": [CALL]}]},
    {"messages": [QUESTION, ANSWER], "tools": [{"name": "f", "description": HALF}]},
]

pytestmark = pytest.mark.parametrize("streaming", [False, True])


def read(rows, streaming, tokenizer, **options):
    source = {"path": write_jsonl("a.jsonl", rows), "streaming": streaming, **options}
    source["max_samples"] = len(rows)
    return read_all(source, lm={"tokenizer": tokenizer, "max_length": 200})


@pytest.mark.parametrize("row", PLAIN_FORMS + TOOL_FORMS)
def test_a_tokenizer_that_fails_on_it_gives_an_error(row, streaming):
    with pytest.raises(SamplingError, match=MESSAGE):
        read([{"text": "fine 😀"}, row], streaming, tokenizer())


@pytest.mark.parametrize("row", PLAIN_FORMS)
def test_a_tokenizer_that_takes_it_gives_one_warning(row, streaming):
    with pytest.warns(match=MESSAGE) as caught:
        samples = read([{"text": "fine 😀"}, row, row], streaming, "bytes")
    assert sum("half of" in str(each.message) for each in caught) == 1
    assert 0xED in samples[1].tokens


@pytest.mark.filterwarnings("error:sources.s")
def test_the_fix_works_and_an_unused_column_needs_none(streaming):
    def mended(row):
        return {"text": row["text"].encode(errors="replace").decode(), "note": HALF}

    (sample,) = read([{"text": HALF}], streaming, tokenizer(), map=mended)
    assert tokenizer().decode(sample.tokens) == "cut here ?<eos>"
