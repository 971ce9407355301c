"""Under `lm.prompts_only`, a batch is what a model generates from."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from lightning_sampling import SamplingDataModule, SamplingError

from support.chats import assistant, call, chat, first_batch, marked, module, result, user
from support.models import small_model

pytestmark = pytest.mark.filterwarnings("error:sources", "ignore:.*too few row groups")

ASKED = "<user>Q<end><assistant>"


@pytest.mark.parametrize(
    ("row", "source", "text"),
    [
        ({"prompt": "Q"}, {}, "Q"),
        ({"text": "Q"}, {}, "Q"),
        ({"prompt": "Q", "completion": "A", "label": False}, {}, "Q"),
        ({"prompt": "Q", "system": "S"}, {"as_chat": True}, f"<system>S<end>{ASKED}"),
        ({"prompt": [user()], "chosen": "A", "rejected": "B"}, {}, ASKED),
        ({"instruction": "Q", "output": "A"}, {}, ASKED),
        (chat(user()), {}, ASKED),
        (chat(user(), assistant(), prompt="Q"), {}, ASKED),
        (chat(user(), assistant(reasoning_content="T")), {}, ASKED),
        (chat(user(), assistant(), user()), {}, f"{ASKED}A<end>{ASKED}"),
        (
            chat(user(), call(), result(), assistant()),
            {},
            f'{ASKED}<call>f {{"x": 1}}</call><end><tool>R<end><assistant>',
        ),
    ],
)
def test_a_prompt_ends_where_its_answer_would_begin(row, source, text):
    assert marked(row, source=source, prompts_only=True) == text


def prompts(source, batch_size=4, options=None, **lm):
    lm = {"tokenizer": "bytes", "max_length": 12, "prompts_only": True, **lm}
    return SamplingDataModule({"s": source}, batch_size, lm=lm, **(options or {}))


def test_a_batch_generates_what_each_of_its_prompts_does_alone():
    rows = [{"prompt": text} for text in ("a", "What is 2+2?", "Why not")]
    batch, model = first_batch(prompts(rows, options={"shuffle": False})), small_model("llama")
    assert list(batch) == ["input_ids", "attention_mask"] and (batch.labels == -100).all()
    assert batch["attention_mask"][0].tolist() == [0] * 11 + [1]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    for row, together in zip(rows, model.generate(**batch, **options), strict=True):
        alone = model.generate(torch.tensor([list(row["prompt"].encode())]), **options)
        assert together[-4:].equal(alone[0, -4:])


@pytest.mark.network
@pytest.mark.parametrize("as_turns", [False, True])
def test_a_batch_is_what_the_tokenizer_gives_for_generation(as_turns):
    words = AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", padding_side="left"
    )
    texts = ["What is 2 + 2?", "Name a prime number above ten, and say why."]
    given = [[user(text)] for text in texts] if as_turns else texts
    options = {"padding": True, "return_tensors": "pt"}
    if as_turns:
        expected = words.apply_chat_template(given, add_generation_prompt=True, **options)
    else:
        expected = words(texts, **options)
    rows = [{"prompt": each} for each in given]
    batch = first_batch(prompts(rows, options={"shuffle": False}, tokenizer=words, max_length=99))
    assert batch.keys() == expected.keys() and all(batch[key].equal(expected[key]) for key in batch)


@pytest.mark.parametrize("way", [{}, {"streaming": True, "max_samples": 8}, {"on_demand": True}])
def test_groups_of_repeats_keep_their_ground_truth(way):
    rows = [{"question": "?" * (1 + number % 4), "answer": number} for number in range(8)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", 4)
    source = {"path": "a.parquet", "fields": {"prompt": "question"}, **way}
    data, seen = prompts(source, 6, {"repeat_each": 3}, overflow="error", keep="answer"), []
    for batch in data.train_dataloader():
        answers = batch.columns["answer"]
        assert answers.equal(answers[::3].repeat_interleave(3))
        assert batch["attention_mask"].sum(1).equal(1 + answers % 4)
        assert answers.tolist() == data.origin.rows
        seen += answers[::3].tolist()
    assert sorted(seen) == list(range(8))


def test_a_long_prompt_is_an_error_unless_it_is_dropped_or_truncated():
    rows = [{"prompt": "short"}, {"prompt": "0123456789abcdef"}, {"input_ids": [7] * 13}]
    with pytest.raises(
        SamplingError, match="row 1: has 16 tokens.*2 of 3 rows.* to drop, truncate"
    ):
        first_batch(prompts(rows))
    data = prompts(rows, overflow="drop")
    assert len(first_batch(data).input_ids) == 1 and "too long: 2" in str(data.preview())
    batch = first_batch(prompts(rows[1:2], overflow="truncate_left"))
    assert bytes(batch.input_ids[0].tolist()) == b"456789abcdef"


@pytest.mark.parametrize(
    ("row", "lm", "message"),
    [
        ({"prompt": "Q"}, {"packing": "best_fit"}, "lm.packing: 'best_fit' conflicts"),
        ({"prompt": "Q"}, {"overflow": "split"}, "lm.overflow: 'split' conflicts"),
        ({"prompt": "Q"}, {"pad_side": "right"}, "lm.pad_side: 'right' would put padding"),
        ({"prompt": "Q"}, {"train_on": "last"}, "lm.train_on: 'last' conflicts"),
        ({"prompt": [user(), assistant()]}, {}, "row 0: prompt ends with a turn of the assistant"),
        ({"question": "Q"}, {}, "row 0: .*no known form.* a prompt, messages"),
        ({"input_ids": [1, 2, 3], "loss_mask": [0, 0, 1]}, {}, "row 0: has a mask that marks"),
        ({"prompt": "Q", "system": "S"}, {}, "row 0: has a system text"),
    ],
)
def test_what_cannot_be_a_prompt_is_an_error(row, lm, message):
    with pytest.raises(SamplingError, match=message):
        first_batch(module([row], prompts_only=True, **lm))
