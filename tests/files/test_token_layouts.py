"""Megatron's, llm.c's and datatrove's token files, as rows and as documents."""

import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import ROOT, batches, flat, order, read_all
from support.training import check_every_resume

DOCUMENTS = [[*range(10 * n + 1, 10 * n + size), 0] for n, size in enumerate([5, 9, 3, 7, 4, 6])]
TOKENS = flat(DOCUMENTS)


def megatron(name="narrow"):
    Path("corpus").mkdir(exist_ok=True)
    for suffix in ("bin", "idx"):
        shutil.copy(ROOT / f"tests/fixtures/megatron/{name}.{suffix}", "corpus")
    return f"corpus/{name}.bin"


def llm_c(magic=20240520, dtype="<u2", tokens=TOKENS):
    header = struct.pack("<256i", magic, 1, len(tokens), *[0] * 253)
    Path("shard.bin").write_bytes(header + np.array(tokens, dtype).tobytes())
    return "shard.bin"


def datatrove(width=2, mask=None, has_metadata=True):
    Path("trove").mkdir(exist_ok=True)
    np.array(TOKENS, f"<u{width}").tofile("trove/0.ds")
    np.cumsum(list(map(len, DOCUMENTS)), dtype="<u8").tofile("trove/0.ds.index")
    if has_metadata:
        Path("trove/0.ds.metadata").write_text(f"gpt2|{width}\n{len(TOKENS)}\n34 T")
    if mask is not None:
        np.array(mask, bool).tofile("trove/0.ds.loss")
    return "trove/0.ds"


def ids(path, **load):
    return [row["input_ids"].tolist() for row in read_all({"path": path, "load": load})]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "write",
    [
        megatron,
        lambda: megatron() and "corpus",
        lambda: megatron() and "corpus/*",
        datatrove,
        lambda: datatrove(4, has_metadata=False) and "trove",
    ],
)
def test_an_index_gives_the_type_and_the_documents(write):
    assert ids(write(), row_length=17) == [TOKENS[:17], TOKENS[17:]]
    assert ids(write(), documents=True) == DOCUMENTS


def test_documents_of_several_sequences_and_files_and_over_http(server):
    megatron(), megatron("wide")
    expected = DOCUMENTS + [[token + 70_000 for token in each] for each in DOCUMENTS]
    assert ids("corpus", documents=True) == expected
    assert ids(f"{server.url}/corpus/wide.bin", documents=True) == expected[6:]
    assert ids(f"{server.url}/{llm_c()}", row_length=34) == [TOKENS]


@pytest.mark.parametrize(("magic", "dtype"), [(20240520, "<u2"), (20240801, "<u4")])
def test_an_llm_c_header_is_no_tokens_and_its_separator_comes_first(magic, dtype):
    assert ids(llm_c(magic, dtype), row_length=34, dtype=dtype) == [TOKENS]
    documents = [[0, *each[:-1]] for each in DOCUMENTS]
    assert ids(llm_c(magic, dtype, [7, *flat(documents)]), documents=True, eos_id=0) == [
        [7],
        *documents,
    ]


def test_a_separator_ends_a_bare_arrays_document():
    np.array([*TOKENS, 7, 8], np.uint16).tofile("olmo.npy")
    assert ids("olmo.npy", dtype="uint16", documents=True, eos_id=0) == [*DOCUMENTS, [7, 8]]


def packed(path, packing="best_fit", **options):
    source = {"path": path, "load": {"documents": True}, **options}
    return SamplingDataModule({"s": source}, 2, lm={"max_length": 12, "packing": packing})


@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_documents_are_packed_as_listed_ones_are(packing, is_masked, monkeypatch):
    monkeypatch.setattr("lightning_sampling.files.formats.tokens._CHUNK_TOKENS", 7)
    masks = [
        [not is_masked or (n != 2 and (n == 4 or t % 3 > 0)) for t in each]
        for n, each in enumerate(DOCUMENTS)
    ]
    data = packed(datatrove(mask=flat(masks) if is_masked else None), packing, val_split=2)
    rows = [{"input_ids": d, "loss_mask": m} for d, m in zip(DOCUMENTS, masks, strict=True)]
    listed = packed(None, packing, dataset=rows, load=None, val_split=2)
    for ours, theirs in zip(data.train_dataloader(), listed.train_dataloader(), strict=True):
        assert data.origin == listed.origin
        for key in ("input_ids", "labels", "position_ids"):
            assert getattr(ours, key).tolist() == getattr(theirs, key).tolist()
    assert data.preview().to_dict()["sources"] == listed.preview().to_dict()["sources"]
    assert batches(pickle.loads(pickle.dumps(data))) == batches(listed)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint")
def test_every_resume_and_a_new_index():
    path = datatrove()
    check_every_resume(lambda: packed(path, exclude=[1]))
    np.array([5, 34], "<u8").tofile("trove/0.ds.index")
    assert {row for _, row in order(packed(path))} == {0, 1}


def test_the_preview_says_that_rows_run_across_documents():
    data = SamplingDataModule({"s": datatrove(mask=[1] * 34)}, lm={"max_length": 8})
    assert "Rows run across documents" in str(data.preview())
    assert "across" not in str(packed(megatron()).preview())


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_mask_is_applied_without_documents(on_demand):
    mask = [number % 8 > 3 for number in range(34)]
    source = {"path": datatrove(mask=mask), "on_demand": on_demand}
    data = SamplingDataModule({"s": source}, 4, shuffle=False, lm={"max_length": 8})
    expected = np.where(mask, TOKENS, -100)[:32].reshape(4, 8)
    assert next(iter(data.train_dataloader()))["labels"].tolist() == expected.tolist()
    assert read_all(source | {"load": {"row_length": 8}})[0]["loss_mask"].tolist() == mask[:8]


def test_a_row_that_its_mask_leaves_no_label_is_left_out():
    source = datatrove(mask=[number >= 8 for number in range(34)])
    assert SamplingDataModule({"s": source}, lm={"max_length": 8}).preview().counts == {"s": 3}


@pytest.mark.parametrize("on_demand", [False, True])
@pytest.mark.parametrize("documents", [False, True])
def test_an_empty_datatrove_file_has_no_rows(documents, on_demand):
    def count():
        source = {"path": "trove", "load": {"documents": documents}, "on_demand": on_demand}
        lm = {"max_length": 8, "packing": "concat"}
        return len(list(SamplingDataModule({"s": source}, lm=lm).train_dataloader()))

    before = datatrove() and count()
    Path("trove/1.ds").touch(), Path("trove/1.ds.index").touch()
    assert count() == before


def test_a_megatron_prefix_finds_its_bin():
    path = megatron()
    assert ids(path.removesuffix(".bin"), row_length=17) == ids(path, row_length=17)


@pytest.mark.parametrize(
    ("written", "given", "start"),
    [("uint32", "uint16", 1000), ("uint32", "uint16", 130_000), ("int64", "uint32", 1)],
)
def test_ids_that_are_read_in_halves_are_an_error(written, given, start):
    np.arange(start, start + 64, dtype=written).tofile("t.bin")
    for load in ({"dtype": given}, {}):
        with pytest.raises(SamplingError, match=f"looks like {written}"):
            ids("t.bin", row_length=8, **load)
    assert ids("t.bin", row_length=8, dtype=written)[0][0] == start


def edited(path, at, content, returns=None):
    data = Path(path).read_bytes()
    Path(path).write_bytes(data[:at] + (content + data[at + len(content) :] if content else b""))
    return returns or path


def index(at, content):
    return edited("corpus/narrow.idx", at, content, megatron())


def bare():
    np.arange(50_000, 50_040, dtype=np.uint16).tofile("bare.bin")
    return "bare.bin"


@pytest.mark.parametrize(
    ("write", "load", "message"),
    [
        (lambda: edited(megatron(), 60, b""), {}, "is cut short: it has 60 bytes, and by .*idx 68"),
        (lambda: edited(llm_c(), 1090, b""), {}, "is cut short: .* by its header 1,092"),
        (lambda: edited(datatrove(), 68, b"ab"), {}, "is too long"),
        (lambda: index(40, b""), {}, "narrow.idx: is cut short"),
        (lambda: index(9, b"\2"), {}, "narrow.idx: has the index version 2"),
        (lambda: index(17, b"\6"), {}, "has the type code 6"),
        (lambda: index(34, b"\6"), {"documents": True}, "do not follow one another"),
        (lambda: datatrove(mask=[1]), {}, "has 1 flags for 34 tokens"),
        (llm_c, {"documents": True}, "has no index beside it .* Set load.eos_id"),
        (llm_c, {"documents": True, "eos_id": 99}, "has no token 99"),
        (megatron, {"eos_id": 0}, "eos_id: 0 is for finding documents"),
        (megatron, {"documents": True, "row_length": 4}, "row_length: 4 conflicts"),
        (bare, {"dtype": "uint32"}, "holds the id 3,276,915,536 .* no vocabulary has that"),
        (bare, {"dtype": "int16"}, "holds the id -15,536 when it is read as int16"),
    ],
)
def test_bad_files_are_named(write, load, message):
    with pytest.raises(SamplingError, match=message):
        SamplingDataModule({"s": {"path": write(), "load": load}}, lm={"max_length": 4}).setup()


def test_ids_are_checked_against_the_tokenizer():
    with pytest.raises(SamplingError, match="id 70,001 .* lm.tokenizer has 257"):
        SamplingDataModule(
            {"s": megatron("wide")}, lm={"max_length": 4, "tokenizer": "bytes"}
        ).setup()
