"""A stream's `filter` and `map` against those of a checkpoint."""

from itertools import islice

import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import ids, write_shards
from support.training import Recorder, trainer

pytestmark = pytest.mark.filterwarnings("error:sources.s")


def odd(row):
    return row["id"] % 2


def even(row):
    return row["id"] % 2 == 0


def module(source, **options):
    stream = {"path": "set", "streaming": True, "max_samples": 20, "shuffle_buffer": 10}
    return SamplingDataModule({"s": stream | source}, 2, **options)


def stopped(source, rank=0, ranks=1, steps=3):
    loader = module(source).train_dataloader(rank, ranks)
    return ids(islice(loader, steps)), loader.state_dict()


def resumed(source, state, rank=0, ranks=1, **options):
    loader = module(source, **options).train_dataloader(rank, ranks)
    loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("sizes", [[100], [1, 0, 99]], ids=str)
@pytest.mark.parametrize(("before", "now"), [(odd, even), (None, odd), (odd, None)])
def test_a_filter_that_keeps_other_rows_is_a_mismatch(before, now, sizes):
    write_shards("set", sizes)
    with pytest.raises(SamplingError, match="sources.s.filter keeps other rows.*next_epoch"):
        resumed({"filter": now}, stopped({"filter": before})[1])


def test_a_filter_is_judged_by_what_it_does_though_its_code_is_the_same(tmp_path):
    write_shards("set", [100])
    source = {"filter": lambda row: str(row["id"]) not in (tmp_path / "banned").read_text().split()}
    (tmp_path / "banned").write_text("7")
    state = stopped(source)[1]
    (tmp_path / "banned").write_text("8")
    with pytest.raises(SamplingError, match="sources.s.filter keeps other rows"):
        resumed(source, state)


def test_under_next_epoch_the_stream_goes_on_after_its_shuffle_buffer():
    write_shards("set", [100])
    with pytest.warns(UserWarning, match="epoch 1.*rest of their shuffle buffers: sources.s"):
        loader = resumed({"filter": even}, stopped({"filter": odd})[1], on_mismatch="next_epoch")
    assert sorted(ids(loader)) == list(range(20, 60, 2))


def test_under_next_epoch_a_lane_that_was_saved_by_another_rank_does_not_start_again():
    write_shards("set", [40] * 8)
    source = {"max_samples": 100, "shuffle_buffer": 4}
    seen = stopped(source | {"filter": odd}, 1, 2, steps=20)[0]
    state = stopped(source | {"filter": odd}, 0, 2, steps=20)[1]
    with pytest.warns(UserWarning, match="shuffle buffers"):
        loader = resumed(source | {"filter": even}, state, 1, 2, on_mismatch="next_epoch")
    pairs = [row // 2 for row in seen + ids(islice(loader, 20))]
    assert len(set(pairs)) >= len(pairs) - source["shuffle_buffer"]


@pytest.mark.parametrize("change", [{"filter": lambda row: row["id"] & 1}, {"map": dict}])
def test_other_code_with_the_same_results_is_no_change(change):
    write_shards("set", [100])
    seen, state = stopped({"filter": odd})
    loader = resumed({"filter": odd} | change, state)
    assert seen + ids(loader) == stopped({"filter": odd}, steps=10)[0]


def test_a_state_without_a_probe_loads():
    write_shards("set", [100])
    seen, state = stopped({"filter": odd})
    del state["streams"]["s"]["probe"]
    assert seen + ids(resumed({"filter": odd}, state)) == stopped({"filter": odd}, steps=10)[0]


def test_a_save_reads_nothing_and_calls_no_filter(server):
    calls, url = [], f"{server.url}/{write_shards('set', [100])[0]}"
    loader = module({"path": url, "filter": lambda row: not calls.append(row)}).train_dataloader()
    calls.clear(), server.requests.clear()
    assert loader.state_dict()["streams"]["s"]["probe"] and not calls and not server.requests


def test_a_filter_that_leaves_out_what_it_has_seen_loses_nothing_to_the_probe():
    write_shards("set", [300])
    seen = set()
    source = {"filter": lambda row: not (row["id"] in seen or seen.add(row["id"]))}
    loader = module(source | {"max_samples": 300}).train_dataloader()
    assert sorted(ids(loader)) == list(range(300))
    loader.sampler.set_epoch(1)
    with pytest.raises(SamplingError, match="gives nothing"):
        ids(loader)


class Rows:
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return ({"id": row} for row in range(self.start, 100))


class Drifting(Rows):
    def __iter__(self):
        self.start += 1
        return super().__iter__()


def iterable(dataset, keeps):
    return {"path": None, "streaming": None, "dataset": dataset, "filter": keeps}


def test_an_iterable_is_probed_only_if_it_repeats_itself():
    with pytest.raises(SamplingError, match="sources.s.filter keeps other rows"):
        resumed(iterable(Rows(0), even), stopped(iterable(Rows(0), odd))[1])
    seen, state = stopped(iterable(Drifting(0), odd))
    assert all(row % 2 for row in seen)
    resumed(iterable(Drifting(1), odd), state)


def test_ranks_that_shard_a_stream_themselves_compare_only_the_digest():
    def source(rank, keeps):
        return iterable(Rows(rank), keeps) | {"self_sharding": True}

    state = stopped(source(0, odd), 0, 2)[1]
    resumed(source(1, odd), state, 1, 2)
    with pytest.warns(UserWarning, match="its filter or map"):
        resumed(source(1, even), state, 1, 2)


def test_a_second_fit_does_not_take_over_the_position_under_another_filter():
    write_shards("set", [100])
    runner, model = trainer(max_steps=3), Recorder()
    runner.fit(model, datamodule=module({"filter": odd}))
    runner.fit_loop.epoch_loop.max_steps = 6
    runner.fit(model, datamodule=module({"filter": even}))
    rows = [row for step in model.steps[3:] for row in step["values"]]
    assert rows == stopped({"filter": even})[0]
