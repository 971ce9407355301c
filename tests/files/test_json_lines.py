"""A block of JSON Lines is parsed in one go only where that gives what each line would."""

import random
from pathlib import Path

from test_json_batches import generated

from lightning_sampling.files.formats import json_rows, text

from support.readers import outcome

SPANNING = [b'{"a":\n1}\n{"a": 2}', b'{"a":\r1}\n', b'{"a": 1}{"a":\n2}\n', b'{"a":\n1}\r\n{}\r\n']


def test_a_stream_gives_the_rows_and_messages_of_its_single_lines(monkeypatch, seeds=range(200)):
    clean_rows, taken = json_rows._clean_rows, []
    for seed, data in enumerate([*SPANNING, *map(generated, seeds)]):
        rng = random.Random(seed)
        monkeypatch.setattr(text, "CHUNK_BYTES", rng.choice([200, 1 << 20]))
        Path("a.jsonl").write_bytes(b"{}\r\n{}\n"[: rng.choice([0, 4, 7])] + data)
        options = {"load": {}, "streams": True, "max_bad_rows": rng.choice([0, 2])}
        monkeypatch.setattr(json_rows, "_clean_rows", lambda *_: [])
        slow = outcome(["a.jsonl"], **options)
        monkeypatch.setattr(
            json_rows, "_clean_rows", lambda *given: taken.append(clean_rows(*given)) or taken[-1]
        )
        assert outcome(["a.jsonl"], **options) == slow, seed
    assert sum(map(bool, taken)) > len(seeds)
