"""The mixtures behind tests/fixtures/first_encoding.json, which holds what f215b77 made of them."""

import copy

from lightning_sampling import SamplingDataModule

from support.chats import assistant, call, chat, result, template, tokenizer, user
from support.data import write_jsonl

ROWS = {
    "plain": lambda n: chat(user("Q" * n), call(), result(), assistant(weight=n % 5)),
    "completions": lambda n: {"prompt": "Q" * n, "chosen": "yes", "rejected": "no"},
    "text arguments": lambda n: chat(user("Q" * n), call('{"x": 1}')),
    "no stop": lambda n: chat(user("Q" * n), assistant()),
    "date": lambda n: chat(user("Q" * n), assistant()),
    "marks": lambda n: chat(user("Q" * n), assistant(train=n != 2)),
    "prompt inside": lambda n: {
        "prompt": "Q" * n,
        "chosen": "Q" * n + "a",
        "rejected": "Q" * n + "b",
    },
}
UNCHANGED = ["plain", "completions"]


def make(case, streaming, lm=None, **options):
    words = copy.deepcopy(tokenizer())
    words.chat_template = template(end="" if case == "no stop" else "<end>")
    words.chat_template += "{{ strftime_now('%B') }}" * (case == "date")
    path = write_jsonl("rows.jsonl", map(ROWS[case], range(1, 25)))
    source = {"path": path, "streaming": streaming, "max_samples": 8 if streaming else None}
    lm = {"tokenizer": words, "max_length": 70, "packing": "best_fit", **(lm or {})}
    return SamplingDataModule({"s": source}, lm=lm, **options)


def rest(data, loader):
    return [[data.origin.rows, int(batch.labels.sum())] for batch in loader]
