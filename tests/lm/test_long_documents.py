"""A batch costs what its own tokens do, however long their documents are."""

import random
import tracemalloc

import datasets
import numpy as np
import pytest

from lightning_sampling import LanguageModelSample, SamplingDataModule
from lightning_sampling.lm.documents import DocumentView

from support.data import write_jsonl

TOKENS = 200_000
TEXT = "ab c" * (TOKENS // 4)


def source_of(kind, count):
    if kind == "ids":
        return {"dataset": datasets.Dataset.from_dict({"input_ids": [np.arange(TOKENS)] * count})}
    if kind == "stream":
        path = write_jsonl("a.jsonl", [{"text": TEXT}] * count)
        return {"path": path, "streaming": True, "max_samples": 32}
    rows = {
        "text": {"text": TEXT},
        "masked": {"input_ids": np.arange(TOKENS), "loss_mask": np.arange(TOKENS) % 100 > 9},
        "pair": {"prompt": "Q", "chosen": f"a{TEXT}", "rejected": f"b{TEXT}"},
    }
    return {"dataset": [rows[kind]] * count}


def second_batch_peak(source, **lm):
    lm = {"tokenizer": "bytes", "max_length": 256, **lm}
    batches = iter(SamplingDataModule({"s": source}, 2, lm=lm).train_dataloader())
    next(batches)
    tracemalloc.start()
    try:
        assert next(batches)["input_ids"].shape == (2, 256)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("packing", ["none", "concat", "best_fit"])
@pytest.mark.parametrize("kind", ["text", "ids", "masked", "stream"])
def test_a_piece_does_not_copy_its_document(kind, packing):
    assert second_batch_peak(source_of(kind, 1), packing=packing, overflow="split") < TOKENS


@pytest.mark.parametrize("overflow", ["truncate", "truncate_left", "truncate_middle"])
@pytest.mark.parametrize("kind", ["text", "ids", "pair"])
def test_truncating_does_not_copy_what_it_leaves_out(kind, overflow):
    assert second_batch_peak(source_of(kind, 4), overflow=overflow) < TOKENS


def test_long_rows_of_a_token_file_are_not_held_together():
    np.save("a.npy", np.zeros((16, 1 << 20), np.uint8))
    data = SamplingDataModule({"s": "a.npy"}, 16, lm={"max_length": 256, "overflow": "truncate"})
    loader = data.train_dataloader()
    tracemalloc.start()
    next(iter(loader))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 32 << 20


@pytest.mark.parametrize("count", [0, 3, 200])
def test_a_crop_in_place_is_that_of_the_whole_sample(count):
    rng = random.Random(count)
    spans = [(begin, begin + rng.randint(1, 30)) for begin in rng.choices(range(970), k=count)]
    for given in (spans, sorted(spans)):
        whole = LanguageModelSample(range(1000), loss_spans=given)
        document = DocumentView(np.arange(1000, dtype=np.uint32), np.array(given, np.uint32))
        for _ in range(50):
            begin, end = sorted(rng.sample(range(1001), 2))
            assert document.crop(begin, end) == whole.crop(begin, end)
