"""Token files and text on demand, under `lm`."""

import shutil
import struct
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.on_demand import documents

from support.blocks import cached_blocks, on_demand
from support.data import ROOT, flat, order, read_all
from support.training import check_every_resume

pytestmark = pytest.mark.filterwarnings("ignore:.*too few (blocks|row groups)")

CONCAT = {"max_length": 64, "packing": "concat"}
# Sorted in part, so that interpolating in the index guesses badly.
SIZES = np.append(np.ones(3000, int), np.random.default_rng(0).geometric(0.02, 800))
ENDS = np.cumsum(SIZES)
IDS = np.where(np.isin(np.arange(ENDS[-1]) + 1, ENDS), 0, np.arange(ENDS[-1]) % 60000 + 1)


def bare():
    IDS.astype("<u2").tofile("bare.bin")
    return {"path": "bare.bin", "load": {"documents": True, "dtype": "uint16", "eos_id": 0}}


def llm_c():
    header = struct.pack("<256i", 20240801, 7, len(IDS), *[0] * 253)
    Path("llm.bin").write_bytes(header + np.roll(IDS, 1).astype("<u4").tobytes())
    return {"path": "llm.bin", "load": {"documents": True, "eos_id": 0}}


def datatrove():
    IDS.astype("<u2").tofile("0.ds"), ENDS.astype("<u8").tofile("0.ds.index")
    (IDS % 7 > 1).tofile("0.ds.loss")
    return {"path": "0.ds", "load": {"documents": True}, "lm": {"packing": "concat"}}


def megatron():
    """A document of over 20 tokens is two sequences."""
    starts = ENDS - SIZES
    offsets = np.sort(np.append(starts, starts[SIZES > 20] + 20))
    documents = np.append(offsets.searchsorted(starts), len(offsets))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(offsets), len(documents))
    arrays = np.diff(offsets, append=len(IDS)).astype("<i4"), 2 * offsets, documents
    Path("m.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    IDS.astype("<u2").tofile("m.bin")
    return {"path": "m.bin", "load": {"documents": True}}


def samples(source, **module):
    data = SamplingDataModule({"s": source}, 64, shuffle=False, **module)
    keys = "input_ids", "labels", "position_ids"
    return [[batch[key].tolist() for key in keys] for batch in data.train_dataloader()]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("write", [bare, llm_c, datatrove, megatron])
def test_documents_are_kept_apart_as_concat_does_with_a_plan(write, server):
    source = write()
    remote = {**source, "path": f"{server.url}/{source['path']}", "on_demand": True}
    found = samples(remote, lm=CONCAT)
    # Each byte once, and for each block two searches of some five pages, whatever its size.
    size = sum(path.stat().st_size for path in Path().glob("[!.]*.*"))
    assert server.sent < size + 2 * 5 * 512 * len(cached_blocks())
    if write is not datatrove:
        assert found == samples(source, lm=CONCAT)
        return
    # A plan leaves out documents with nothing to train on.
    ids, labels, positions = (
        np.concatenate(batches).ravel() for batches in zip(*found, strict=True)
    )
    whole, first = (
        IDS[: len(ids)],
        np.isin(np.arange(len(ids)), ENDS) | (np.arange(len(ids)) % 64 == 0),
    )
    stays = ((whole % 7 > 1) & ~first).reshape(-1, 64).any(1).repeat(64)
    begins = positions == 0
    assert len(ids) == len(IDS) // 64 * 64 and stays.any()
    assert (ids == whole)[stays].all() and (begins == first)[stays].all()
    assert (labels == np.where((ids % 7 > 1) & ~begins, ids, -100)).all()


def test_a_store_is_listed_for_indexes_and_masks_and_not_asked_for_each(monkeypatch):
    source, store = datatrove(), fsspec.filesystem("memory")
    for name in ("0.ds", "0.ds.index", "0.ds.loss"):
        for copy in range(3):
            store.put(name, f"/bucket/set [1]/{copy}{name}")
    asked, isfile = [], type(store).isfile
    monkeypatch.setattr(type(store), "isfile", lambda s, at: asked.append(at) or isfile(s, at))
    remote = {**source, "path": "memory://bucket/set [1]", "on_demand": True, "split": "train[:64]"}
    assert samples(remote, lm=CONCAT) == samples({**remote, "path": "0.ds"}, lm=CONCAT)
    assert not [path for path in asked if ".ds." in path]
    store.rm("/bucket", recursive=True)


def test_the_files_of_megatrons_own_writer():
    shutil.copytree(ROOT / "tests/fixtures/megatron", "corpus")
    source, lm = (
        {"path": "corpus/wide.bin", "load": {"documents": True}},
        {**CONCAT, "max_length": 8},
    )
    assert samples({**source, "on_demand": True}, lm=lm) == samples(source, lm=lm)


@pytest.mark.slow
def test_an_origin_has_the_row_once_for_each_of_its_documents():
    data = on_demand(**megatron(), batch_size=4, module={"lm": CONCAT, "num_workers": 2})
    for batch in data.train_dataloader():
        rows = np.array(data.origin.rows)[batch.origin_index]
        assert (batch.input_ids.numpy() == IDS[64 * rows + np.arange(64)]).all()
    assert data.origin_at(0, len(data.train_dataloader()) - 1) == data.origin
    assert "row 0" in data.show("s", 1)


def test_every_resume_beside_a_packed_source():
    source = {**datatrove(), "on_demand": True, "max_samples": 7, "val_split": 2}
    other = {"dataset": [{"input_ids": list(range(1, 50))}] * 4}
    check_every_resume(lambda: SamplingDataModule({"a": source, "b": other}, 5, lm=CONCAT))


def test_rows_without_documents_are_those_of_the_mapped_file():
    np.save("rows.npy", IDS[:40_000].astype(">i4").reshape(-1, 100))
    np.save("tail.npy", IDS[:150].astype("<u2"))
    source = {"path": "*.npy", "load": {"row_length": 100}}
    mapped, fetched = (read_all({**source, "on_demand": on}) for on in (False, True))
    assert np.array_equal(*([row["input_ids"] for row in rows] for rows in (mapped, fetched)))
    lm = {"max_length": 100, "packing": "best_fit"}
    assert samples({**source, "on_demand": True}, lm=lm) == samples(source, lm=lm)
    previews = (
        on_demand(**source, on_demand=on, module={"lm": lm}).preview() for on in (False, True)
    )
    assert len({str(preview.to_dict()["sources"]) for preview in previews}) == 1


def test_damaged_files_and_wrong_options_are_named():
    source = megatron()
    with pytest.raises(SamplingError, match="never lists the documents. Set lm.packing: concat"):
        samples({**source, "on_demand": True}, lm={"max_length": 64})
    with pytest.raises(SamplingError, match="needs the documents' numbers to form batches"):
        samples({**source, "on_demand": True, "map": dict, "batched": True}, lm=CONCAT)
    with pytest.raises(SamplingError, match="holds the id .* but lm.tokenizer has"):
        samples({**source, "on_demand": True}, lm={**CONCAT, "tokenizer": "bytes"})
    Path("m.bin").write_bytes(Path("m.bin").read_bytes()[:-2])
    with pytest.raises(SamplingError, match="m.bin: is cut short"):
        samples({**source, "on_demand": True}, lm=CONCAT)
    with pytest.raises(SamplingError, match="may part a masked prompt.*s.lm.packing: concat"):
        samples({**datatrove(), "on_demand": True, "lm": None}, lm=CONCAT)
    source, ends = datatrove(), ENDS.copy()
    ends[[3400, 3401]] = ends[[3401, 3400]]
    ends.tofile("0.ds.index")
    with pytest.raises(SamplingError, match="0.ds.index: has documents that do not follow"):
        samples({**source, "on_demand": True}, lm=CONCAT)
    source = bare()
    with pytest.raises(SamplingError, match="has no token 65000. Check"):
        samples(
            {**source, "on_demand": True, "load": {**source["load"], "eos_id": 65000}}, lm=CONCAT
        )


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_stretch_anywhere_in_an_index_is_found(seed):
    source, ends, random = datatrove(), ENDS.copy(), np.random.default_rng(seed)
    begin = random.integers(2900, 3700)
    ends[begin : begin + random.integers(1, 90)] = [10**9, 1][seed % 2]
    ends.tofile("0.ds.index")
    with pytest.raises(SamplingError, match="0.ds.index: has documents that do not follow"):
        samples({**source, "on_demand": True}, lm=CONCAT)


def test_a_separator_that_is_not_there():
    IDS[3000:4000].astype("<u2").tofile("small.bin")
    source = {**bare(), "path": "small.bin", "on_demand": True}
    with pytest.raises(SamplingError, match="small.bin: has no token 9"):
        samples({**source, "load": {**source["load"], "eos_id": 9}}, lm=CONCAT)
    with pytest.raises(SamplingError, match="holds uint16, and so no token 70000"):
        samples({**source, "load": {**source["load"], "eos_id": 70000}}, lm=CONCAT)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_sample_that_its_mask_leaves_no_label_is_replaced(workers):
    source = {**datatrove(), "on_demand": True}
    data = SamplingDataModule({"s": source}, 1, lm=CONCAT, num_workers=workers)
    length, rows = CONCAT["max_length"], []
    for batch in data.train_dataloader():
        rows.append(row := data.origin.rows[0])
        assert batch.input_ids[0].tolist() == IDS[row * length : (row + 1) * length].tolist()
        assert (batch.labels[0, 1:] != -100).any()
    assert len(set(rows)) < len(rows) == len(IDS) // length


def write_texts(path, texts):
    pq.write_table(pa.table({"prompt": ["q: "] * len(texts), "completion": texts}), path, 4)
    return {"path": path, "on_demand": True}


def test_text_is_tokenized_as_it_is_drawn():
    source = write_texts("a.parquet", ["word " * (1 + n % 9) for n in range(40)])
    lm = {"tokenizer": "bytes", "max_length": 32, "overflow": "truncate_middle"}
    assert samples(source, lm=lm) == samples({"path": "a.parquet"}, lm=lm)
    with pytest.raises(SamplingError, match="is not read at setup.*set lm.overflow"):
        samples(source, lm={**lm, "overflow": None})
    with pytest.raises(SamplingError, match="s, row 5: has 34 tokens, more than lm.max_length 32"):
        samples(source, lm={**lm, "overflow": "error"})


def test_a_row_with_nothing_to_train_on_is_a_bad_row():
    pq.write_table(pa.table({"text": ["some", "", "more"]}), "a.parquet")
    module = {"lm": {"tokenizer": "bytes", "max_length": 32, "overflow": "error"}}
    with pytest.raises(SamplingError, match="s, row 1: has no token to train on.*max_bad_rows"):
        order(on_demand("a.parquet", module=module))
    pairs = order(on_demand("a.parquet", module=module, max_bad_rows=1))
    assert len(pairs) == 3 and {row for _, row in pairs} == {0, 2}


def test_parquet_of_full_rows_stands_beside_packed_sources():
    rows = IDS[: 64 * 30].reshape(30, 64).tolist()
    pq.write_table(pa.table({"input_ids": rows}), "a.parquet", 4)
    found = samples({"path": "a.parquet", "on_demand": True}, lm=CONCAT)
    assert flat(ids for ids, *_ in found) == rows


def test_weights_of_tokens_read_some_blocks_and_those_of_samples_none():
    sources = {
        "a": {**write_texts("a.parquet", ["x" * 6] * 200), "weight": 1},
        "b": {**write_texts("b.parquet", ["x" * 26] * 200), "weight": 1},
    }
    module = {
        "lm": {"tokenizer": "bytes", "max_length": 32, "overflow": "error"},
        "epoch_size": 200,
    }
    assert "on demand" in str(SamplingDataModule(sources, **module).preview())
    assert not cached_blocks()
    preview = SamplingDataModule(sources, **module, weigh_by="tokens").preview()
    assert preview.counts == {"a": 150, "b": 50} and "of tokens" in str(preview)


def train_on_second_half(row):
    """What this gives depends on the whole document."""
    ids = row["input_ids"]
    mask = np.arange(len(ids)) >= min(len(ids) // 2, 20)
    return {"input_ids": ids[::-1].copy(), "loss_mask": mask | (len(ids) < 2)}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("write", [bare, llm_c, datatrove, megatron])
def test_map_gets_each_whole_document_as_in_a_cached_source(write, monkeypatch):
    monkeypatch.setattr(documents, "_FIRST_MARGIN", 8)
    # The first 3,000 documents have one token each, and so nothing to train on.
    source = {**write(), "map": train_on_second_half, "lm": None}
    with pytest.raises(SamplingError, match="may part a masked prompt"):
        samples({**source, "on_demand": True, "split": "train[48:]"}, lm=CONCAT)
    source["lm"] = {"packing": "concat"}
    data = SamplingDataModule(
        {"s": {**source, "on_demand": True, "split": "train[48:]"}}, 64, shuffle=False, lm=CONCAT
    )
    found = [(batch, data.origin) for batch in data.train_dataloader()]
    cached = read_all(source | {"lm": None})
    expected = np.concatenate([row["input_ids"] for row in cached])[48 * 64 :]
    is_trained = np.concatenate([row["loss_mask"] for row in cached])[48 * 64 :]
    ids, labels, positions = (
        np.concatenate([batch[key].flatten() for batch, _ in found])
        for key in ("input_ids", "labels", "position_ids")
    )
    assert len(expected) - 64 < len(ids) and (ids == expected[: len(ids)]).all()
    assert ((labels != -100) == is_trained[: len(ids)] & (positions > 0)).all()
    assert sum(len(origin) for _, origin in found) == (positions == 0).sum()


@pytest.mark.slow
def test_fields_can_leave_out_a_documents_mask():
    source = {**datatrove(), "on_demand": True, "split": "train[48:]"}
    masked = samples(source, lm=CONCAT)
    unmasked = samples({**source, "fields": {"input_ids": "input_ids"}}, lm=CONCAT)
    Path("0.ds.loss").unlink()
    assert masked != unmasked == samples(source, lm=CONCAT)


def test_a_map_that_changes_a_documents_length_is_an_error():
    source = {**bare(), "on_demand": True, "map": lambda row: {"input_ids": [1, *row["input_ids"]]}}
    with pytest.raises(SamplingError, match="made 2 tokens of a document of 1.*remove on_demand"):
        samples(source, lm=CONCAT)


def test_a_megatron_document_may_span_whole_blocks():
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 2, 3)
    arrays = np.array([20_000, 480], "<i4"), np.array([0, 40_000]), np.arange(3)
    Path("m.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    np.arange(20_480, dtype="<u2").tofile("m.bin")
    source = {"path": "m.bin", "load": {"documents": True}}
    assert samples({**source, "on_demand": True}, lm=CONCAT) == samples(source, lm=CONCAT)
