"""A resume under another `max_length` or packing goes on with the tokens that it has not given.

REPACKING_SEEDS=500 runs that many random cases, and REPACKING_SEEDS=120:121 one of them.
"""

import os
import random
from collections import Counter
from itertools import chain, count, islice, product

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import as_saved, flat, write_jsonl
from support.lanes import finish_passes
from support.ranks import on_ranks
from support.training import Recorder, fit

SEEDS = range(*map(int, os.environ.get("REPACKING_SEEDS", "8").split(":")))

pytestmark = pytest.mark.filterwarnings("ignore:The mixture changed")


def documents(rng, rows, longest):
    """Rows in which no token comes twice, and none is 0."""
    ids = count(1)
    return [{"input_ids": list(islice(ids, rng.randint(2, longest)))} for _ in range(rows)]


def module(source, max_length, packing, batch_size=1, **options):
    lm = {"max_length": max_length, "packing": packing, "pad_id": 0}
    options = {"on_mismatch": "continue"} | options
    return SamplingDataModule({"s": source}, batch_size, lm=lm, **options)


def samples(data, state=None):
    """Return a loader that goes on from a state, and its samples' tokens for ever."""
    loader = data.train_dataloader()
    if state:
        loader.load_state_dict(as_saved(state))
    batches = chain.from_iterable(loader for _ in count())
    return loader, ([n for n in batch["input_ids"].ravel().tolist() if n] for batch in batches)


def until_a_repeat(later, given):
    """Return the tokens of the samples before the first that repeats one."""
    seen = set(given)
    for tokens in later:
        if not seen.isdisjoint(tokens):
            return seen - set(given)
        seen.update(tokens)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_repackings_give_each_token_once_before_any_again(seed):
    rng = random.Random(seed)
    is_stream, shuffle = seed % 2 == 1, rng.random() < 0.8
    packings = ["concat", "best_fit"] if seed % 4 < 2 else ["best_fit", "none"]
    # An unpacked sample is given whole, so those documents are kept from being split.
    rows = documents(rng, 400, 8 if "none" in packings else 40)
    source = {"path": write_jsonl("a.jsonl", rows), "streaming": is_stream}
    source |= {"max_samples": rng.choice([15, 40, 500])} if is_stream or rng.random() < 0.5 else {}
    source |= {"shuffle_buffer": 50} if is_stream and shuffle else {}
    given, state, choices = [], None, list(product([8, 16, 24], packings))
    for settings in rng.sample(choices, 2) + rng.choices(choices, k=rng.randint(0, 2)):
        options = {"shuffle": shuffle, "seed": 0 if is_stream else rng.randrange(2)}
        loader, later = samples(module(source, *settings, **options), state)
        given += flat(islice(later, rng.randint(1, 20)))
        state = loader.state_dict()
    assert len(given) == len(set(given))
    rest = list(islice(later, 2000))
    again = samples(module(source, *settings, **options, on_mismatch="error"), state)[1]
    assert list(islice(again, 30)) == rest[:30]
    missing = set(flat(row["input_ids"] for row in rows)) - set(given) - until_a_repeat(rest, given)
    # Only a token that is cut off alone is left out, since it has nothing to predict.
    starts = {row["input_ids"][0] for row in rows}
    assert all(token + 1 not in missing or token + 1 in starts for token in missing)
    assert not missing or "concat" in packings or len(missing) < 20


@pytest.mark.parametrize("seed", range(SEEDS.start * 3, SEEDS.stop * 3))
def test_random_repackings_in_any_pass_leave_all_tokens_given_equally_often(seed):
    rng, given, state = random.Random(seed), Counter(), None
    rows = [{"input_ids": list(range(start, start + 8))} for start in range(1, 321, 8)]
    source = {"dataset": rows, "fraction": rng.choice([0.3, 0.7, 0.9, 1.3, 2.6])}
    options = {"shuffle": rng.random() < 0.8, "on_mismatch": rng.choice(["continue", "next_epoch"])}
    packings = [(8, "none"), (16, "none"), *product([8, 16, 32], ["concat", "best_fit"])]
    *earlier, last = rng.sample(packings, rng.randint(2, 5))
    # Another seed alone repacks no unpacked source.
    for max_length, packing in sorted(earlier * rng.randint(1, 2), key=earlier.index):
        options["seed"] = rng.randrange(9)
        window = {"bucketing": {"window": 6}} if packing == "none" and seed % 2 else {}
        loader, later = samples(module(source, max_length, packing, **options, **window), state)
        given.update(flat(islice(later, rng.randint(1, rng.choice([8, 30, 150])))))
        state = loader.state_dict()
    loader, later = samples(module(source, *last, **options), state)
    given.update(flat(islice(later, 300)))
    counts = [given[token] for token in range(1, 321)]
    assert max(counts) - min(counts) <= 1


ROWS = documents(random.Random(0), 300, 12)
TOKENS = set(flat(row["input_ids"] for row in ROWS))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("on_mismatch", ["continue", "next_epoch"])
def test_a_longer_context_goes_on_with_the_other_documents(streaming, on_mismatch):
    source = {"path": write_jsonl("a.jsonl", ROWS), "streaming": streaming, "max_samples": 1000}
    loader, later = samples(module(source, 16, "best_fit"))
    given, state = flat(islice(later, 50)), loader.state_dict()
    with pytest.raises(SamplingError, match=r"lm.max_length was 16, now 64"):
        samples(module(source, 64, "best_fit", on_mismatch="error"), state)
    with pytest.warns(UserWarning, match=r"first give what they have not: sources.s"):
        later = samples(module(source, 64, "best_fit", on_mismatch=on_mismatch), state)[1]
    assert until_a_repeat(later, given) == TOKENS - set(given)


def test_documents_that_were_too_long_are_given_too_and_past_steps_are_named():
    source = {"dataset": ROWS, "lm": {"overflow": "drop"}}
    loader, later = samples(module(source, 8, "best_fit"))
    given = flat(islice(later, 20))
    data = module(source, 16, "best_fit")
    loader, later = samples(data, loader.state_dict())
    rows = []
    for tokens in islice(later, 5):
        given += tokens
        rows.append(data.origin.rows)
    (fresh := module(source, 16, "best_fit")).load_state_dict(loader.state_dict())
    assert [fresh.origin_at_step(step).rows for step in range(20, 25)] == rows
    assert until_a_repeat(later, given) == TOKENS - set(given)


def test_a_stream_gives_the_rows_of_its_window_that_were_too_long():
    source = {"path": write_jsonl("a.jsonl", ROWS), "streaming": True, "max_samples": 999}
    source["lm"] = {"overflow": "drop"}
    loader, later = samples(module(source, 8, "best_fit"))
    given = flat(islice(later, 20))
    later = samples(module(source, 16, "best_fit"), loader.state_dict())[1]
    assert until_a_repeat(later, given) == TOKENS - set(given)


def test_samples_that_wait_in_a_window_are_not_lost():
    options = {"bucketing": {"window": 60}, "batch_size": 4}
    loader, later = samples(module({"dataset": ROWS}, 16, "none", **options))
    given = flat(islice(later, 20))
    later = samples(module({"dataset": ROWS}, 32, "best_fit"), loader.state_dict())[1]
    assert until_a_repeat(later, given) == TOKENS - set(given)


def test_a_source_that_a_stage_has_turned_on_goes_on_too():
    def annealed(max_length):
        sources = {"old": {"dataset": [{"input_ids": [9999] * 8}] * 99, "weight": 1}}
        sources["s"] = {"dataset": ROWS, "weight": 0}
        schedule = [{"from_step": 2, "weights": {"old": 0, "s": 1}}]
        lm = {"max_length": max_length, "packing": "best_fit", "pad_id": 0}
        return SamplingDataModule(sources, lm=lm, schedule=schedule, on_mismatch="continue")

    loader, later = samples(annealed(16))
    given = flat(islice(later, 2, 30))
    later = samples(annealed(32), loader.state_dict())[1]
    assert until_a_repeat(later, given) == TOKENS - set(given)


@pytest.mark.parametrize("load", [{"documents": True, "eos_id": 60000}, {"row_length": 16}])
def test_token_files_go_on_with_their_documents_or_rows(load):
    tokens = flat([*row["input_ids"], 60000] for row in ROWS)[:1600]
    np.save("tokens.npy", np.array(tokens, np.uint16))
    source = {"path": "tokens.npy", "load": load}
    loader, later = samples(module(source, 16, "best_fit"))
    given = {*flat(islice(later, 30)), 60000}
    later = samples(module(source, 64, "best_fit"), loader.state_dict())[1]
    assert until_a_repeat((set(each) - {60000} for each in later), given) == set(tokens) - given


def token_file(**options):
    np.save("tokens.npy", np.arange(1, 1601, dtype=np.uint16))
    return {"path": "tokens.npy", **options}


def stop_after(steps, data):
    loader, later = samples(data)
    return set(flat(islice(later, steps))), loader.state_dict()


@pytest.mark.filterwarnings("ignore:.*too few blocks")
@pytest.mark.parametrize("on_demand", [False, True])
def test_token_files_are_not_cut_anew_in_the_middle_of_a_pass(on_demand):
    source = token_file(on_demand=on_demand)
    given, state = stop_after(30, module(source, 16, "none"))
    with pytest.raises(
        SamplingError, match=r"keep their 16 tokens, set sources.s.load.row_length: 16"
    ):
        samples(module(source, 64, "none"), state)
    later = samples(module(source | {"load": {"row_length": 16}}, 64, "none"), state)[1]
    assert until_a_repeat(later, given) == set(range(1, 1601)) - given

    lm = {"max_length": 64, "packing": "none"}
    renamed = SamplingDataModule({"long": source}, lm=lm, on_mismatch="continue")
    assert len(next(samples(renamed, state)[1])) == 64
    state = stop_after(100, module(source, 16, "none"))[1]
    assert len(next(samples(module(source, 64, "none"), state)[1])) == 64


@pytest.mark.filterwarnings("ignore:.*too few blocks")
def test_the_advice_for_packed_token_files_on_demand_works():
    source = token_file(on_demand=True)
    given, state = stop_after(30, module(source, 16, "concat"))
    with pytest.raises(SamplingError, match=r"restore lm.max_length: 16. For rows of 8"):
        samples(module(source, 8, "concat"), state)
    with pytest.raises(SamplingError, match=r"row_length: 16 and sources.s.lm.packing: none"):
        samples(module(source, 64, "concat"), state)
    source |= {"load": {"row_length": 16}, "lm": {"packing": "none"}}
    later = samples(module(source, 64, "concat"), state)[1]
    assert until_a_repeat(later, given) == set(range(1, 1601)) - given


def test_the_advice_for_token_files_with_held_out_rows_works():
    source = token_file(val_split=10)
    given, state = stop_after(30, module(source, 16, "none"))
    with pytest.raises(SamplingError, match=r"row_length: 16. For rows of 32, give the source a"):
        samples(module(source, 32, "none"), state)
    later = samples(module(source | {"load": {"row_length": 16}}, 32, "none"), state)[1]
    assert len(until_a_repeat(later, given)) == 60 * 16

    np.save("other.npy", np.arange(2000, 2100, dtype=np.uint16))
    sources = {"long": "tokens.npy", "held": {"path": "other.npy", "split": None}}
    data = SamplingDataModule(sources, lm={"max_length": 32}, on_mismatch="continue")
    assert len(next(samples(data, state)[1])) == 32 and len(data.val_dataloader()) == 3


def test_rows_of_token_files_go_on_when_they_are_packed_no_longer():
    source = token_file(load={"row_length": 16})
    given, state = stop_after(10, module(source, 64, "best_fit"))
    loader, later = samples(module(source, 16, "best_fit"), state)
    given |= set(flat(islice(later, 10)))
    later = samples(module(source, 32, "none"), loader.state_dict())[1]
    assert len(given) == 800 and until_a_repeat(later, given) == set(range(1, 1601)) - given


@pytest.mark.parametrize("options", [{"on_demand": True}, {"row_weights": [1, 2, 3] * 100}])
def test_a_source_whose_samples_are_the_same_rows_keeps_its_place(options):
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet", row_group_size=10)
    source = {"path": "rows.parquet", "lm": {"overflow": "truncate"}, **options}
    loader, later = samples(module(source, 16, "none"))
    list(islice(later, 50))
    resumed = samples(module(source, 32, "none"), loader.state_dict())[1]
    assert list(islice(resumed, 250)) == list(islice(later, 250))


class OwnShards(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_a_stream_that_shards_itself_is_not_started_again_unasked():
    source = {"dataset": OwnShards(), "self_sharding": True, "max_samples": 50}
    state = stop_after(5, module(source, 16, "best_fit"))[1]
    with pytest.raises(SamplingError, match=r"sources.s: cannot go on .* it has self_sharding"):
        samples(module(source, 32, "best_fit"), state)


def test_other_data_starts_afresh():
    loader, later = samples(module({"dataset": ROWS}, 16, "best_fit"))
    next(later)
    with pytest.warns(UserWarning, match=r"start afresh: sources.s"):
        samples(module({"dataset": ROWS[1:]}, 32, "best_fit"), loader.state_dict())


class OnTokens(Recorder):
    def forward(self, batch):
        return super().forward({"ids": batch["input_ids"]})


def in_shards(streaming, max_length, workers=1):
    source = {"path": "shards", "streaming": streaming, "max_samples": 1000}
    return module(source, max_length, "best_fit", num_workers=workers)


def train_on_a_rank(streaming, max_length, steps, ckpt_path):
    options = {"max_steps": steps, "devices": 2, "strategy": "ddp"}
    model = fit(in_shards(streaming, max_length), OnTokens(), ckpt_path, **options)
    model.trainer.save_checkpoint(f"{max_length}.ckpt")
    return flat(flat(step["values"] for step in model.steps))


@pytest.mark.parametrize("streaming", [False, True])
def test_two_ranks_with_workers_lengthen_the_context_and_one_goes_on(streaming):
    os.mkdir("shards")
    for number in range(10):
        write_jsonl(f"shards/{number}.jsonl", ROWS[number::10])
    given = flat(on_ranks(2, train_on_a_rank, streaming, 16, 15, None))
    given += flat(on_ranks(2, train_on_a_rank, streaming, 32, 20, "16.ckpt"))
    given = [token for token in given if token]
    assert max(Counter(given).values()) == 1
    if streaming:
        data, state = in_shards(True, 32, 0), torch.load("32.ckpt")["SamplingDataModule"]
        rest, passes = finish_passes(samples(data, state)[1], state, "s")
        assert passes == 1 and sorted(given + flat(rest)) == sorted(TOKENS)
        return
    steps = fit(in_shards(streaming, 32), OnTokens(), "32.ckpt", max_steps=90).steps
    later = ([token for token in flat(step["values"]) if token] for step in steps)
    assert until_a_repeat(later, given) == TOKENS - set(given)
