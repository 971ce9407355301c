"""Arrow reads a block of JSON Lines just as Python does, or declines it."""

import json
import random
from pathlib import Path

import pytest

from lightning_sampling.files.formats import json_batches, json_rows, text
from lightning_sampling.files.formats.json_batches import json_batch
from lightning_sampling.storage.columns import to_arrow

from support.readers import outcome

KEYS = ["a", "b", "text", "é", "", 'q"', "a.b", "n\0"]
PLAIN = {
    "int": ["0", "-0", "7", "-12", "9223372036854775807", "-9223372036854775808"],
    "float": ["0.1", "-0.0", "7.0", "1e5", "2.5E-3", "5e-324", "0.30000000000000004", "1e-400"],
    "bool": ["true", "false"],
    "null": ["null"],
    "text": [
        '""', '"NA"', '"007"', '"2024-01-02"', '"2024-01-02T03:04:05"', '"é\u2028😀"',
        r'"\ud83d\ude00\u0000\/"', r'"}\n{\"a\": 1\\"',
    ],
}  # fmt: skip
ODD = [
    "9223372036854775808", "1" + "0" * 30, "1e400", "NaN", "-NaN", "Infinity", "-Inf", "01", "1.",
    "+1", ".5", "tru", "nulll", "True", r'"\ud800"', r'"\udc00x"', r'"\x"', '"\t"', "{}", "[]",
    "[null, null]", "[1, 2.5]", "[1,]", '{"a": 1, "a": 2}', "[" * 120 + "]" * 120,
    *(value for values in PLAIN.values() for value in values),
]  # fmt: skip
BREAKS = ["\n", "\r", "\r\n", " ", ",", "}", "{", "}{", "} null {", '"', "\\", "\0", "\ufeff", ""]


def shape(rng, depth=0):
    kind = rng.choice([*PLAIN, *(["list", "mapping"] * 2 if depth < 3 else [])])
    if not depth or kind == "mapping":
        return {key: shape(rng, depth + 1) for key in rng.sample(KEYS, rng.randint(1, 3))}
    return [shape(rng, depth + 1)] if kind == "list" else kind


def written(rng, kind, oddness, is_row=False):
    if not is_row and rng.random() < 0.05 + oddness:
        return rng.choice(ODD) if rng.random() < 10 * oddness else "null"
    comma = rng.choice([",", ", ", " ,\t"])
    if isinstance(kind, list):
        return f"[{comma.join(written(rng, kind[0], oddness) for _ in range(rng.randrange(4)))}]"
    if isinstance(kind, str):
        return rng.choice(PLAIN[kind])
    keys = list(kind)
    if rng.random() < (0.1 if is_row else 2 * oddness):
        keys = rng.sample(keys, rng.randint(0, len(keys))) + keys[: rng.random() < 5 * oddness]
    spelled = (json.dumps(key, ensure_ascii=rng.random() < 0.5) for key in keys)
    values = (written(rng, kind[key], oddness) for key in keys)
    return "{" + comma.join(map(": ".join, zip(spelled, values, strict=True))) + "}"


def generated(seed):
    rng = random.Random(seed)
    kind, oddness, end = shape(rng), rng.choice([0, 0.003, 0.02]), rng.choice(["\n", "\r\n"])
    lines = end.join(written(rng, kind, oddness, True) for _ in range(rng.randint(1, 30)))
    if rng.random() < 0.3:
        at = rng.randrange(len(lines))
        lines = lines[:at] + rng.choice(BREAKS) + lines[at + rng.randrange(2) :]
    data = (lines + rng.choice([end, ""])).encode()
    return data.replace(b"\xa9", b"", rng.random() < 0.05)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(json_batches, "_SAMPLE_BYTES", (1, 200))


def test_a_batch_is_the_one_that_python_makes(seeds=range(800)):
    taken = 0
    for data in map(generated, seeds):
        if (batch := json_batch(data)) is not None:
            expected = to_arrow([json.loads(line.decode()) for line in data.splitlines()])
            assert batch.schema.equals(expected.schema, check_metadata=True), data
            assert repr(batch.to_pylist()) == repr(expected.to_pylist()), data
            taken += 1
    assert taken > len(seeds) / 4


@pytest.mark.parametrize(
    "later",
    [
        '{"x": 7}',
        '{"x": Inf}',
        '{"xs": [1.5, 2]}',
        '{"xs": [1.5, -2, 1e3]}',
        '{"xs": [1.5, 2, 31.5]}',
        '{"m": {"b": 2, "a": 1}}',
        '{"m": {"a": 1}}',
        '{"x": 1.5}{"x": 1.5}',
        '{"x": 1.5}{"m":\n{"a": 1, "b": 2}}',
        '{"x":\r1.5}',
        '{"deep": ' + "[" * 50_000 + "]" * 50_000 + "}",
    ],
    ids=lambda later: later[:30],
)
def test_what_arrow_would_alter_or_let_through_is_declined(later):
    first = b'{"x": 1.0, "xs": [0.5], "m": {"a": 1, "b": 2}}\n' * 9
    assert len(json_batch(first)) == 9
    assert json_batch(first + later.encode()) is None


def test_rows_with_keys_of_their_own_are_declined(monkeypatch):
    monkeypatch.setattr(json_batches, "_SAMPLE_BYTES", (1,))
    first = json.dumps(dict.fromkeys(map(str, range(300)), 1)).encode() + b"\n"
    assert len(json_batch(first * 2)) == 2 and json_batch(first + b'{"1": 1}\n' * 20) is None


def test_a_file_gives_the_same_rows_and_messages(monkeypatch, seeds=range(60)):
    for seed in seeds:
        rng = random.Random(seed)
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.choice([30, 200, 1 << 20]))
        Path("a.jsonl").write_bytes(generated(seed))
        options = {
            "load": rng.choice([{}, {}, {"max_row_bytes": 150}, {"encoding": "latin-1"}]),
            "max_bad_rows": rng.choice([0, 2]),
            "partition": rng.choice([{}, {"a": 1, "lang": "en"}]),
        }
        quick = outcome(["a.jsonl"], **options)
        with monkeypatch.context() as slow:
            slow.setattr(json_rows, "json_batch", lambda data: None)
            assert outcome(["a.jsonl"], **options) == quick, seed
