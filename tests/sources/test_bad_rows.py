"""`max_bad_rows`."""

import errno
import json
import random
import re
import shutil
import urllib.error
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files.formats import delimited, text

from support import chats
from support.data import Numbers, flat, ids, numbered, read_all, write_jsonl, write_shards
from support.ranks import on_ranks
from support.replacements import check_packed, documents, entries, steps
from support.training import Evaluator, check_every_resume, trainer

BAD = {0, 7, 8, 21}
TOO_MANY = "(?s){}.*more bad rows than the {} of max_bad_rows"


def picky(row):
    if row["id"] in BAD:
        raise ValueError(f"no good: {row['id']}")
    return row


class Broken(Numbers):
    def __getitem__(self, index):
        return picky(super().__getitem__(index))


def module(limit, batch_size=4, source=None, **options):
    source = {"dataset": Broken(40)} if source is None else source
    return SamplingDataModule({"s": {**source, "max_bad_rows": limit}}, batch_size, **options)


def logged(caplog):
    return [message for message in caplog.messages if "passed over" in message]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "source", [{"dataset": Broken(40)}, {"dataset": Numbers(40), "transform": picky}]
)
def test_a_row_that_fails_when_drawn_is_as_if_excluded(source, workers, caplog):
    def make(source):
        sources = {"s": {**source, "fields": {"id": "id"}}, "t": Numbers(9, 100)}
        return SamplingDataModule(sources, 5, num_workers=workers)

    data = make({**source, "max_bad_rows": 4})
    expected = [steps(make({"dataset": Numbers(40), "exclude": BAD}), e) for e in range(3)]
    assert [steps(data, epoch) for epoch in range(2)] == expected[:2]
    looked_up = [[entries(data.origin_at(e, step)) for step in range(10)] for e in range(3)]
    assert looked_up == expected
    assert [n % 100 for n in ids(data.train_dataloader())] == [r for _, r, _ in flat(expected[0])]
    found = [re.search(r"sources.s, row (\d+): .* no good: \1$", line) for line in logged(caplog)]
    assert sorted(int(match[1]) for match in found) == sorted(BAD)


@pytest.mark.parametrize("batch_size", [1, 40])
def test_one_more_is_the_error(batch_size):
    with pytest.raises(SamplingError, match=TOO_MANY.format("reading it failed.*no good", 3)):
        steps(module(3, batch_size))
    with pytest.raises(SamplingError, match=r"no good: \d+$"):
        steps(module(0, batch_size))


def test_a_source_with_no_good_row_is_an_error():
    with pytest.raises(SamplingError, match=r"(?s)no row left to replace.*no good"):
        steps(module(9, source={"dataset": Broken(2, start=7)}))
    stream = {"path": write_jsonl("a.jsonl", [{"id": 7}]), "streaming": True, "max_samples": 4}
    with pytest.raises(SamplingError, match=r"(?s)no row left to replace.*no good"):
        steps(module(9, source={**stream, "transform": picky}))


def test_the_count_and_the_past_survive_a_resume_on_another_layout(caplog):
    first = module(4, shuffle=False)
    loader = first.train_dataloader()
    assert "bad_rows" not in loader.state_dict()
    trained = [entries(first.origin) for _ in zip(range(4), loader, strict=False)]
    state, met = json.loads(json.dumps(loader.state_dict())), len(logged(caplog))
    assert met in (3, 4)

    resumed = module(4, 2, shuffle=False)
    resumed.load_state_dict(state)
    resumed.train_dataloader(0, 2)
    assert [entries(resumed.origin_at(0, step, 2)) for step in range(4)] == trained
    steps(resumed, 1, 2)
    assert len(logged(caplog)) == 4

    strict = module(3, shuffle=False)
    strict.load_state_dict(state)
    with pytest.raises(SamplingError, match=TOO_MANY.format("row 21", 3)):
        steps(strict)


def test_the_batch_with_one_too_many_is_still_ahead():
    loader = module(1, 1, shuffle=False).train_dataloader()
    with pytest.raises(SamplingError, match="row 7"):
        ids(loader)
    resumed = module(4, 1, shuffle=False)
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == steps(module(4, 1, shuffle=False))[7:]


def test_lookups_follow_a_row_that_fails_only_now_and_then():
    def moody(row):
        return row if random.random() < 0.7 else None

    source = {"dataset": Numbers(12), "transform": moody}
    data = module(12, source=source)
    trained = [steps(data, epoch) for epoch in range(4)]
    assert 5 < sum(is_filler for *_, is_filler in flat(flat(trained))) < 30
    mended = module(0, source={"dataset": Numbers(12)})
    mended.load_state_dict(data.state_dict())
    assert steps(mended, 4) == steps(numbered({"s": 12}, batch_size=4), 4)
    for asked in (data, mended):
        assert [[entries(asked.origin_at(e, n)) for n in range(3)] for e in range(4)] == trained


def _wrapped(error):
    try:
        raise RuntimeError("the download failed") from error
    except RuntimeError as outer:
        return outer


def _status(code):
    return urllib.error.HTTPError("", code, "", {}, None)


@pytest.mark.parametrize(
    ("error", "is_passed"),
    [
        (FileNotFoundError(errno.ENOENT, "a.png"), True),
        (OSError("image file is truncated"), True),
        (_status(404), True),
        (_status(503), False),
        (MemoryError(), False),
        (KeyboardInterrupt(), False),
        (ImportError("soundfile"), False),
        (OSError(errno.EIO, "disk"), False),
        (TimeoutError(), False),
        (_wrapped(ConnectionResetError()), False),
    ],
    ids=repr,
)
@pytest.mark.parametrize("option", ["transform", "map"])
def test_only_a_rows_own_faults_are_passed_over(option, error, is_passed):
    class Failing:
        def __call__(self, row):
            if row["id"] == 2:
                raise error
            return row

        def __reduce__(self):
            return str, ()

    data = module(5, source={"dataset": Numbers(4), option: Failing()})
    if is_passed:
        assert set(ids(data.train_dataloader())) == {0, 1, 3}
    else:
        with pytest.raises(SamplingError if isinstance(error, Exception) else KeyboardInterrupt):
            steps(data)


def test_a_changed_file_is_no_bad_row():
    source = {"path": write_shards("d", [9]), "streaming": True, "max_samples": 9}
    loader = module(99, source=source).train_dataloader()
    write_shards("d", [5])
    with pytest.raises(SamplingError, match="has changed since setup"):
        ids(loader)


def test_in_evaluation_a_bad_row_counts_and_is_left_out_of_the_mean():
    source = {"dataset": {"train": Broken(3), "val": Broken(10)}, "val_split": "val"}
    model, data = Evaluator(["s"]), module(3, source=source)
    trainer().validate(model, datamodule=data, verbose=False)
    assert model.means["s"] == pytest.approx(sum(set(range(10)) - BAD) / 7)
    with pytest.raises(SamplingError, match=TOO_MANY.format("row 0", 3)):
        steps(data)


def _lines(good, bad, header=b""):
    """Rows 0, 1, 17, 18 and 29 of 30 are bad."""
    lines = [(good % n).encode() for n in range(30)]
    for number, line in zip((0, 1, 17, 18, 29), bad * 5, strict=False):
        lines[number] = line
    return header + b"\n".join(lines)


FILES = {
    "a.jsonl": _lines('{"id": %d, "s": "é"}', [b'{"id": 3, "s', b"7", b'{"s": "\xff"}', b"oops"]),
    "a.csv": _lines("%d,é", [b"1,2,3", b"x,y", b"4,\xff", b"5"], b"id,s\n"),
    "a.txt": _lines("%d é", [b"\xc3"]),
    "a.json": b"[" + _lines('{"id": %d}', [b"null"]).replace(b"\n", b",\n") + b"]",
}


@pytest.mark.parametrize("chunk", [2, 4096])
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_malformed_lines_are_left_out_and_keep_their_numbers(
    name, streams, chunk, monkeypatch, caplog
):
    monkeypatch.setattr(delimited, "_CHUNK_ROWS", chunk)
    monkeypatch.setattr(text, "CHUNK_BYTES", 16 * chunk)
    Path(name).write_bytes(FILES[name])
    load = {"encoding": "utf-8"} | ({"dtype": {"id": "int"}} if name == "a.csv" else {})
    source = {"path": name, "load": load} | (
        {"streaming": True, "max_samples": 50} if streams else {}
    )
    data, good = module(5, 50, source, shuffle=False), sorted(set(range(30)) - {0, 1, 17, 18, 29})
    (batch,) = data.train_dataloader()
    values = [int(line.split()[0]) for line in batch["text"]] if name == "a.txt" else batch["id"]
    assert list(map(int, values)) == data.origin.rows == good * (1 + streams)
    assert not any(data.origin.is_filler)
    lines = [int(re.search(rf"{name}, line (\d+): ", line)[1]) for line in logged(caplog)]
    assert lines == [row + 1 + (name == "a.csv") for row in (0, 1, 17, 18, 29)]
    with pytest.raises(SamplingError, match=TOO_MANY.format(f"{name}, line 3[01]", 4)):
        steps(module(4, 50, source, shuffle=False))


def test_a_cache_entry_names_the_file_and_source_that_use_it():
    Path("a.jsonl").write_bytes(FILES["a.jsonl"])
    figures = module(5, source={"path": "a.jsonl"}).preview().to_dict()["sources"]["s"]
    assert (figures["rows"], figures["train_rows"], figures["unused"]) == (30, 25, {"bad rows": 5})
    shutil.move("a.jsonl", "b.jsonl")
    with pytest.raises(SamplingError, match=r"^sources.t: \S*b.jsonl, line 1: is not valid.*t\.$"):
        SamplingDataModule({"t": "b.jsonl"}).setup()
    assert len(list(Path(".cache").glob("*/files-*/"))) == 1


def test_a_file_of_nothing_but_bad_lines_is_an_error():
    Path("a.jsonl").write_text("oops\noops\n")
    for more in ({}, {"streaming": True, "max_samples": 2}):
        with pytest.raises(SamplingError, match=r"sources.s"):
            steps(module(5, source={"path": "a.jsonl", **more}))


@pytest.mark.parametrize("streams", [False, True])
def test_a_cell_that_cannot_be_decoded_is_a_bad_row(streams):
    texts = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    pq.write_table(pa.table({"text": texts}), "a.parquet")
    data = module(1, 3, {"path": "a.parquet", "streaming": streams})
    assert set(next(iter(data.train_dataloader()))["text"]) == {"a", "c"}


@pytest.mark.parametrize(
    "source",
    [
        {"dataset": Numbers(300), "map": picky},
        {"dataset": Numbers(300), "filter": picky, "num_proc": 2},
        {"dataset": Broken(300), "map": dict},
    ],
)
def test_a_row_that_fails_in_preparation_is_left_out(source, caplog):
    for start in (1, 2):
        rows = read_all({**source, "max_bad_rows": 4})
        assert [row["id"] for row in rows] == sorted(set(range(300)) - BAD)
        assert len(logged(caplog)) == 4 * start
    assert module(4, source=source).preview().to_dict()["sources"]["s"]["unused"] == {"bad rows": 4}
    with pytest.raises(SamplingError, match=TOO_MANY.format("sources.s, row 21: ", 3)):
        module(3, source=source).setup()


def test_rows_of_setup_and_of_draws_share_the_limit():
    Path("a.jsonl").write_bytes(FILES["a.jsonl"])
    source = {"path": "a.jsonl", "transform": picky}
    assert len(flat(steps(module(8, source=source)))) == 25
    with pytest.raises(SamplingError, match=TOO_MANY.format("transform", 7)):
        steps(module(7, source=source))


@pytest.mark.parametrize("more", [{}, {"streaming": True, "max_samples": 12}])
def test_a_chat_that_cannot_be_rendered_is_left_out(more, caplog):
    body = "{{ raise_exception('rude') if m.content == 'no' else m.content }}"
    turns = [[("user", "no" if n in BAD else "hi"), ("assistant", "yes")] for n in range(12)]
    rows = [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns]

    def make(limit):
        source = {"path": write_jsonl("chats.jsonl", rows), "max_bad_rows": limit, **more}
        return chats.module(source, chats.template(body), max_length=32)

    data = make(3)
    assert {row for _, row, _ in flat(steps(data))} == set(range(12)) - BAD
    assert len(logged(caplog)) == 3 and all("rude" in line for line in logged(caplog))
    shown = " ".join(str(data.preview()).split()).lower()
    assert "rows that could not be encoded" in shown and "empty" not in shown
    with pytest.raises(SamplingError, match=TOO_MANY.format("row 8.*rude", 2)):
        steps(make(2))


def picky_of_tokens(sample):
    if BAD & set(sample.tokens.tolist()):
        raise ValueError("no good")
    return sample


@pytest.mark.parametrize("packing", ["best_fit", "concat", "none"])
@pytest.mark.parametrize("more", [{}, {"streaming": True, "max_samples": 40}])
def test_a_document_that_fails_a_packed_sample_becomes_padding(more, packing, caplog):
    source = {"path": write_jsonl("ids.jsonl", documents(30)), **more}
    lm = {"max_length": 14, "packing": packing, "pad_id": 999}
    data = module(4, 3, {**source, "transform": picky_of_tokens}, lm=lm)
    for epoch in (0, 1):
        kinds = check_packed(module(0, 3, source, lm=lm), data, BAD, epoch)
        assert kinds["stand-in" if packing == "none" else "padded"]
    assert len(logged(caplog)) == 4


@pytest.mark.mostly_slow
@pytest.mark.parametrize("buffer", [1, 10])
@pytest.mark.parametrize("option", ["transform", "map"])
def test_a_streams_row_gets_a_stand_in_on_any_layout(option, buffer, caplog):
    source = {"path": write_shards("d", [30]), "streaming": True, "max_samples": 60}
    source |= {"shuffle_buffer": buffer, "fields": {"id": "id"}}
    data = module(4, 6, {**source, option: picky})
    trained = steps(data)
    for before, now in zip(flat(steps(module(0, 6, source))), flat(trained), strict=True):
        assert now[2] and now[1] not in BAD if before[1] in BAD else now == before
    assert ids(data.train_dataloader()) == [row for _, row, _ in flat(trained)]
    assert len(logged(caplog)) == 4
    assert steps(module(4, 3, {**source, option: picky}, num_workers=1), 0, 2) == trained


def test_a_streams_held_out_rows_are_good_ones_and_each_bad_one_counts_once():
    paths = write_shards("d", [3, 20])
    for path in paths:
        Path(path).write_text("oops\n" + Path(path).read_text())
    source = {"path": paths, "streaming": True, "max_samples": 40, "filter": picky}
    data = module(6, source={**source, "val_split": 4})
    assert ids(data.val_dataloader()) == [1, 2, 3, 4]
    assert set(ids(data.train_dataloader())) == set(range(5, 23)) - BAD
    assert len(steps(module(6, source={**source, "fields": {"id": "id"}}))) == 10
    with pytest.raises(SamplingError, match=r"000.jsonl, line 1: is not valid"):
        module(0, source={**source, "val_split": 4}).setup()


@pytest.mark.slow
def test_every_resume_with_bad_and_excluded_rows():
    (path,) = write_shards("d", [12])
    Path(path).write_text(Path(path).read_text() + "oops\n")
    stream = {"path": path, "streaming": True, "max_samples": 8, "shuffle_buffer": 4}
    sources = {
        "sized": {"dataset": Broken(10), "exclude": [2], "max_bad_rows": 3},
        "stream": {**stream, "transform": picky, "max_bad_rows": 4},
    }
    check_every_resume(lambda: SamplingDataModule(sources, 6))


def _on_a_rank():
    dist.init_process_group("gloo")
    data = module(4, 2, num_workers=1)
    loader = data.train_dataloader()
    trained = [entries(data.origin) for _ in loader]
    dist.barrier()
    looked_up = [entries(data.origin_at(0, step, 2)) for step in range(10)]
    state = loader.state_dict()

    # Each rank meets one bad row of its own, and both stand-ins are good.
    def fails(row):
        return None if row["id"] < 2 else row

    data, outcome = module(1, 1, {"dataset": Numbers(900), "transform": fails}, shuffle=False), ""
    try:
        next(iter(data.train_dataloader()))
    except SamplingError as error:
        outcome = str(error)
    return trained, looked_up, state, outcome


@pytest.mark.slow
def test_ranks_share_one_count():
    trained, looked_up, states, outcomes = zip(*on_ranks(2, _on_a_rank), strict=True)
    whole = steps(module(4))
    assert [flat(step) for step in zip(*trained, strict=True)] == whole
    assert list(looked_up) == [whole, whole]
    for state in states:
        resumed = module(4)
        resumed.load_state_dict(state)
        resumed.train_dataloader()
        assert [entries(resumed.origin_at(0, step)) for step in range(10)] == whole
    assert sorted("than the 1 of max_bad_rows" in outcome for outcome in outcomes) == [False, True]
