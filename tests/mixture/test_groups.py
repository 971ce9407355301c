"""Groups of sources: their counts, their weights during a run, and moving a source into one."""

import json
import random
from collections import Counter
from fractions import Fraction
from itertools import islice
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import instantiate

from lightning_sampling import Origin, SamplingDataModule, SamplingError, SourceMean
from lightning_sampling.integrations.lightning_cli import _set_at_path
from lightning_sampling.integrations.saved_options import select_saved_options

from support.changing import module, read, resume, stop
from support.chats import tokenizer
from support.data import Numbers, drawn, flat, order, write_jsonl, write_shards
from support.ranks import on_ranks
from support.training import check_every_resume, fit


def rows(size, start=0, **options):
    return {"dataset": Numbers(size, start), **options}


def group(members, **options):
    return {"sources": members, **options}


def web_and_code(books=None, news=None, web=None, **module):
    members = {"books": rows(200) | (books or {}), "news": rows(100, 1000) | (news or {})}
    sources = {"web": group(members, weight=6) | (web or {}), "code": rows(300, 2000, weight=4)}
    return SamplingDataModule(sources, **{"batch_size": 5, "epoch_size": 100} | module)


def counted(data, epoch=0):
    """An epoch's counts as it is drawn, which the preview must agree with."""
    counts = Counter(name for name, _ in order(data, epoch))
    assert counts == +Counter(data.preview(epoch).counts)
    return counts


def counts_of(code, books, news):
    return +Counter({"code": code, "web/books": books, "web/news": news})


# Counts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (40, 40, 20)),
        ({"books": {"weight": 1}, "news": {"weight": 3}}, (40, 15, 45)),
        ({"books": {"weight": 0}}, (40, 0, 60)),
        ({"books": {"fraction": 0.25}}, (40, 20, 40)),
        ({"books": {"weight": 9, "max_samples": 10}, "news": {"weight": 1}}, (40, 10, 50)),
        ({"books": {"max_samples": 10}, "news": {"max_samples": 20}}, (70, 10, 20)),
        ({"web": {"max_samples": 30}}, (70, 20, 10)),
        ({"web": {"fraction": 0.05}}, (85, 10, 5)),
        ({"web": {"fraction": 0}}, (100, 0, 0)),
        ({"web": {"temperature": 1000}}, (40, 30, 30)),
    ],
)
def test_a_group_keeps_its_share_while_its_members_can_fill_it(options, expected):
    assert counted(web_and_code(**options)) == counts_of(*expected)


def test_without_weights_a_group_changes_no_count():
    members = {"a": rows(30, fraction=2), "b": rows(50, max_samples=7), "c": rows(9)}
    data = SamplingDataModule({"g": group(members), "d": rows(11)})
    assert counted(data) == {"g/a": 60, "g/b": 7, "g/c": 9, "d": 11}
    assert data.source_names == ["d", "g/a", "g/b", "g/c"]


def test_the_temperature_of_the_module_sees_a_group_as_one_source():
    sources = {"g": group({"a": rows(300), "b": rows(100)}), "c": rows(100)}
    data = SamplingDataModule(sources, temperature=2, epoch_size=120)
    assert counted(data) == {"g/a": 60, "g/b": 20, "c": 40}


def test_groups_nest_and_hold_partitions_and_streams():
    wiki = {"dataset": [{"id": n, "lang": "de" if n < 5 else "en"} for n in range(50)]}
    wiki |= {"partition_by": "lang", "partition_weights": "equal", "fields": {"id": "id"}}
    write_shards("set", [20] * 4)
    crawl = {"path": "set", "streaming": True, "fields": {"id": "id"}, "weight": 3}
    text = group({"wiki": wiki | {"weight": 1}, "crawl": crawl}, weight=2)
    sources = {"all": group({"text": text, "code": rows(9, weight=1)}, weight=3)}
    data = SamplingDataModule(sources | {"math": rows(9, weight=1)}, epoch_size=48)
    assert counted(data) == {
        "all/text/wiki/de": 3, "all/text/wiki/en": 3, "all/text/crawl": 18, "all/code": 12,
        "math": 12,
    }  # fmt: skip
    figures = json.loads(json.dumps(data.preview().to_dict()))["groups"]
    assert {name: each["share"] for name, each in figures.items()} == {"all": 0.75, "all/text": 0.5}
    lines = [line.split() for line in str(data.preview()).splitlines()]
    assert ["all/text", "stream", "0", "24", "50.0%", "-", "-"] in lines
    assert len(data.preview().plot().axes[0].get_yticklabels()) == 5


def draw_tree(rng, depth=0):
    """Sources of 1,000 rows under random weights and ceilings."""
    members = {}
    for name in "abc"[: rng.randint(2, 3)]:
        is_group = depth < 2 and rng.random() < 0.5
        members[name] = group(draw_tree(rng, depth + 1)) if is_group else rows(1000)
        members[name]["weight"] = rng.choice([0, 1, 1, 2, 7]) if members.keys() - {"a"} else 3
        members[name]["max_samples"] = (
            rng.choice([None, None, None, 15, 60]) if name > "a" else None
        )
    return members


def fill(members, total, prefix=""):
    """The counts that come of raising all members together until each is full."""

    def room(member):
        inner = [room(each) for each in member.get("sources", {}).values() if each["weight"]]
        return min(member["max_samples"] or 10**9, sum(inner) if inner else 10**9)

    shares, free = {}, {name: each for name, each in members.items() if each["weight"]}
    while free:
        rate = Fraction(total - sum(shares.values()), sum(e["weight"] for e in free.values()))
        full = {
            name: room(each) for name, each in free.items() if rate * each["weight"] > room(each)
        }
        shares |= full or {name: rate * each["weight"] for name, each in free.items()}
        free = {name: each for name, each in free.items() if name not in shares}
    counts = {}
    for name, share in shares.items():
        inner = members[name].get("sources")
        counts |= fill(inner, share, f"{prefix}{name}/") if inner else {prefix + name: share}
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_random_trees_have_the_counts_of_a_plain_reference(seed):
    sources = draw_tree(random.Random(seed))
    data, expected = SamplingDataModule(sources, 50, epoch_size=5000), fill(sources, 5000)
    assert {n: share for n, share in data.weights.items() if share} == pytest.approx(
        {name: float(count / 5000) for name, count in expected.items()}
    )
    counts = counted(data)
    assert all(abs(counts[name] - count) < 2 for name, count in expected.items())


def texts(letter, tokens, **options):
    lines = [{"text": f"{n:03}".ljust(tokens - 1, letter)} for n in range(400)]
    return {"path": write_jsonl(f"{letter}.jsonl", lines), **options}


@pytest.mark.parametrize(("cap", "expected"), [(None, (200, 25, 100)), (10, (180, 10, 140))])
def test_a_group_keeps_its_share_of_tokens_when_a_ceiling_changes_its_mean_sample(cap, expected):
    members = {"books": texts("b", 20, weight=1, max_samples=cap), "news": texts("n", 5, weight=1)}
    sources = {"web": group(members, weight=1), "code": texts("c", 5, weight=1)}
    lm = {"tokenizer": tokenizer(), "max_length": 20, "packing": "none"}
    data = SamplingDataModule(sources, 50, lm=lm, weigh_by="tokens", epoch_size=sum(expected))
    assert counted(data) == counts_of(*expected)
    assert data.preview().to_dict()["groups"]["web"]["token_share"] == pytest.approx(0.5)
    data.reweight({"web/books": 0})
    assert data.weights == {"code": 0.5, "web/books": 0, "web/news": 0.5}
    fresh = SamplingDataModule(sources, 50, lm=lm, weigh_by="tokens", epoch_size=sum(expected))
    fresh.load_state_dict(json.loads(json.dumps(data.state_dict())))
    assert fresh.weights == data.weights


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"books": {"weight": 1}}, r"sources\.web\.sources\.news\.weight: is missing"),
        ({"web": {"weight": None}}, r"sources\.web\.weight: is missing"),
        ({"books": {"wieght": 1}}, r"sources\.web\.sources\.books\.wieght: .*weight"),
        ({"web": {"val_split": 5}}, r"sources\.web\.val_split: .*on the group's sources"),
        ({"web": {"sources": {}}}, r"sources\.web\.sources: .*has no source"),
        ({"web": {"sources": ["a.jsonl", {}]}}, r"sources\.web\.sources: .*is not a mapping"),
        ({"web": {"max_samples": "5k tokens"}}, "Cap its members"),
        ({"books": {"weight": 1e-9}, "news": {"weight": 1}}, r"sources\.books: its share rounds"),
        (
            {"web": {"temperature": 2}, "books": {"weight": 1}, "news": {"weight": 1}},
            r"sources\.web\.temperature: 2 conflicts with the weights of web/books",
        ),
        (
            {"books": {"weight": 1, "max_samples": 30}, "news": {"weight": 9, "max_samples": 30}},
            "the weights of web/books, web/news have no effect",
        ),
        ({"schedule": [{"from_epoch": 1, "weights": {"web/books": 2}}]}, "leaves out web/news"),
        ({"schedule": [{"from_epoch": 1, "weights": {"books": 2}}]}, "names books, no training"),
    ],
)
def test_bad_groups(options, message):
    with pytest.raises(SamplingError, match=message):
        counted(web_and_code(**options))


def test_names_that_collide_quotas_and_a_group_of_no_known_share_are_refused():
    cases = [
        ({"g": group({"a": rows(5)}), "g/a": rows(5)}, {}, "is called g/a, and so is"),
        ({"g": group({"a": rows(5, batch_size=1)})}, {"batching": "quota"}, "out of the group"),
        ({"g": group({"a": rows(5, weight=0)}), "b": rows(5)}, {}, "Give it a weight"),
    ]
    for sources, options, message in cases:
        with pytest.raises(SamplingError, match=message):
            SamplingDataModule(sources, **options).preview()


def test_a_column_called_sources_makes_no_group():
    table = {"sources": torch.arange(4), "id": torch.arange(4)}
    assert counted(SamplingDataModule({"t": table})) == {"t": 4}


# Weights during a run


def test_a_stage_weighs_a_group_among_its_siblings_and_a_member_within_its_group():
    schedule = [
        {"from_epoch": 1, "weights": {"web": 1}},
        {"from_epoch": 2, "weights": {"web/books": 0, "web/news": 1}},
        {"from_step": 60, "weights": {"web/books": 3, "web/news": 1}},
    ]
    data = web_and_code(schedule=schedule)
    loader = data.train_dataloader()
    epochs = [Counter(name for name, _ in flat(drawn(data, loader))) for _ in range(4)]
    expected = (40, 40, 20), (80, 13, 7), (80, 0, 20), (80, 15, 5)
    assert epochs == [counts_of(*each) for each in expected]


def test_reweight_takes_groups_and_members_and_refuses_flat_shares():
    data = web_and_code()
    data.reweight({"web": 12})
    assert data.weights == {"code": 0.25, "web/books": 0.5, "web/news": 0.25}
    with pytest.raises(SamplingError, match="leaves out web/news"):
        data.reweight({"web/books": 1})
    with pytest.raises(SamplingError, match="names every source and no group.*Name web too"):
        data.reweight(data.weights)
    data.reweight({"web/books": 1, "web/news": 2})
    assert counted(data) == counts_of(25, 25, 50)
    data.reweight({"web/books": 0, "web/news": 0})
    assert counted(data) == counts_of(100, 0, 0)


def test_a_ceiling_of_a_group_holds_over_an_epoch_with_a_reweight():
    data = web_and_code(web={"max_samples": 70})
    names = []
    for step, _ in enumerate(data.train_dataloader()):
        names += data.origin.sources
        if step == 9:
            data.reweight({"web": 1000})
    assert len(names) == 100 and 60 < 100 - names.count("code") <= 70


def steered(**module):
    schedule = [
        {"from_sample": 9, "weights": {"web/books": 1, "web/news": 4}},
        {"from_step": 5, "weights": {"web": 1}},
    ]
    return web_and_code(**{"epoch_size": 16, "batch_size": 4, "schedule": schedule} | module)


@pytest.mark.parametrize("batching", ["mixed", "per_source"])
def test_a_run_with_groups_resumes_exactly(batching):
    check_every_resume(lambda: steered(batching=batching))


def steer_on_a_rank():
    data = steered(batch_size=2, num_workers=1)
    model = fit(data, max_steps=6, devices=2, strategy="ddp")
    model.trainer.save_checkpoint("a.ckpt")
    return [step["values"] for step in model.steps]


def test_two_ranks_with_workers_give_the_steps_of_one_which_goes_on():
    whole = [step["values"] for step in fit(steered(), max_steps=10).steps]
    steps = list(map(flat, zip(*on_ranks(2, steer_on_a_rank), strict=True)))
    rest = fit(steered(), None, "a.ckpt", max_steps=10).steps
    assert steps + [step["values"] for step in rest] == whole


def test_a_resume_notices_a_change_to_a_member_whose_group_was_turned_on():
    data = web_and_code(web={"weight": 0})
    data.reweight({"web": 1})
    changed = web_and_code(books={"dataset": Numbers(201)}, web={"weight": 0})
    with pytest.raises(SamplingError, match="web/books, which a stage or reweight turned on"):
        changed.load_state_dict(data.state_dict())
        changed.train_dataloader()


def test_a_new_member_gets_its_budgets_share_of_a_reweighted_group():
    data = web_and_code()
    data.reweight({"web": 4, "web/books": 1, "web/news": 1})
    members = {"books": rows(200), "news": rows(100, 1000), "wiki": rows(300, 3000)}
    grown = web_and_code(web={"sources": members}, on_mismatch="continue")
    grown.load_state_dict(data.state_dict())
    with pytest.warns(UserWarning, match="web/wiki"):
        assert grown.weights == {
            "code": 0.5,
            "web/books": 0.125,
            "web/news": 0.125,
            "web/wiki": 0.25,
        }


# Moving a source into a group


def moved_source(kind):
    if kind == "packed":
        lines = [{"input_ids": [n] * (1 + n % 3)} for n in range(1, 121)]
        return {"path": write_jsonl("ids.jsonl", lines), "val_split": 6}
    write_shards("set", [15] * 4, ".parquet")
    options = {
        "stream": {"streaming": True, "shuffle_buffer": 8},
        "on_demand": {"on_demand": True},
        "never": {"resample": "never"},
        "partitions": {"partition_by": "text_length", "map": add_text_length},
    }
    return {"path": "set", "val_split": 6, **options.get(kind, {})}


def add_text_length(row):
    return {**row, "text_length": row["id"] % 2}


@pytest.mark.parametrize("kind", ["cached", "stream", "on_demand", "never", "partitions", "packed"])
def test_a_source_that_is_moved_into_a_group_keeps_its_place_and_its_hold_out(kind):
    source = moved_source(kind) | {"max_samples": 16}
    options = (
        {"lm": {"max_length": 4, "packing": "concat", "pad_id": 0}} if kind == "packed" else {}
    )
    unbroken = module({"books": source}, **options).train_dataloader()
    whole = read(unbroken) + read(unbroken) + read(unbroken)
    first, held, state = stop({"books": source}, 2, **options)
    data, loader = resume({"web": group({"books": source})}, state, **options)
    assert sorted(read(data.val_dataloader())) == sorted(held)
    rest = read(loader) + read(loader, 2)
    _, loader = resume({"web": group({"books": source})}, loader.state_dict(), "error", **options)
    trained = first + rest + read(loader) + read(loader)
    assert sorted(trained[:16]) == sorted(whole[:16])
    if kind == "never":
        assert set(trained) == set(whole) and len(trained) == 48
    else:
        assert len(set(trained)) == len(trained) == 48
        assert set(trained) <= set(whole + read(unbroken))


def test_the_steps_before_a_move_are_looked_up_and_counted_once():
    data = SamplingDataModule({"a": rows(20), "z": rows(20, 100)}, 4)
    loader = data.train_dataloader()
    before = drawn(data, islice(loader, 2))
    sources = {"g": group({"a": rows(20)}), "z": rows(20, 100)}
    data, moved = resume(sources, loader.state_dict())
    read(moved, 2)
    for batch_idx, pairs in enumerate(before):
        origin = data.origin_at(0, batch_idx)
        assert list(zip(origin.sources, origin.rows, strict=True)) == pairs
    assert +Counter(data.preview().counts) == {"g/a": 20, "z": 20}


def test_a_renamed_source_keeps_its_place_when_other_data_takes_its_old_name():
    old, new = ([{"id": start + n} for n in range(40)] for start in (0, 100))
    first, _, state = stop({"web": old}, 5)
    _, loader = resume({"old": old, "web": new}, state)
    rest = read(loader)
    assert len(set(first + rest)) == 40 and min(rest) < 100 <= max(rest)


def test_repeats_within_a_group_do_not_lengthen_a_shared_epoch():
    sources = {"g": group({"a": rows(33, fraction=3), "b": rows(50)}), "c": rows(21)}
    assert counted(SamplingDataModule(sources, temperature=2)).total() == 104


# As users' code meets groups


def test_source_mean_reports_groups_and_counts_each_value_once_overall():
    data = web_and_code()
    metric, values = SourceMean([*data.source_names, "web"]), {}
    for batch in data.train_dataloader():
        metric.update(batch["id"].float(), data.origin)
        for name, value in zip(data.origin.sources, batch["id"].tolist(), strict=True):
            for key in {name, name.partition("/")[0], "overall"}:
                values.setdefault(key, []).append(value)
    means = {name: mean.item() for name, mean in metric.compute().items()}
    assert means == pytest.approx({name: sum(own) / len(own) for name, own in values.items()})
    nested = SourceMean(["a", "a/b", "a/b/c", "d"])
    nested.update(torch.tensor([1.0, 3.0]), Origin(["a/b/c", "d"], [0, 0], [False, False]))
    assert nested.compute() == {"a": 1, "a/b": 1, "a/b/c": 1, "d": 3, "overall": 2}


def test_a_checkpoint_holds_no_rows_or_secrets_of_a_member():
    member = {
        "path": write_jsonl("a.jsonl", [{"id": 1}]),
        "load": {"storage_options": {"key": "x"}},
    }
    for members in ({"a": [{"id": 7}]}, {"a": {"dataset": [{"id": 7}]}}, {"a": member}):
        given = {"sources": {"g": group(members)}}
        assert "sources" not in select_saved_options(given)
    given = {"sources": {"g": group({"a": ["a.jsonl"]})}}
    assert select_saved_options(given) == given


def test_a_group_is_composed_from_hydra_config_groups():
    files = {
        "app.yaml": "defaults:\n- data: sampling\n- _self_\n"
        "- data/sources@data.sources.web.sources: [books, news]\n"
        "data: {epoch_size: 20, sources: {web: {weight: 3}, code: {path: a.jsonl, weight: 1}},\n"
        "  schedule: [{from_epoch: 1, weights: {web/books: 1, web/news: 2}}]}",
        "data/sources/books.yaml": "books: {path: b.jsonl, max_samples: null}",
        "data/sources/news.yaml": "news: {path: n.jsonl}",
    }
    Path("app/data/sources").mkdir(parents=True)
    for name, text in files.items():
        Path("app", name).write_text(text)
    for start, letter in enumerate("abn"):
        write_jsonl(f"{letter}.jsonl", [{"id": 100 * start + n} for n in range(12)])

    def composed(*overrides):
        with initialize_config_dir(str(Path("app").resolve()), version_base=None):
            return instantiate(compose("app", list(overrides)).data)

    assert counted(composed(), 1) == counts_of(5, 5, 10)
    assert counted(composed("data.sources.web.sources.books.max_samples=3")) == counts_of(5, 3, 12)
    assert counted(composed("data.sources.web.sources.books=null"), 1) == counts_of(5, 0, 15)


def test_lightning_cli_keeps_the_bare_path_of_a_member():
    options = _set_at_path(group({"a": "a.jsonl"}), ["sources", "a", "fraction"], 0.5, True)
    assert options == group({"a": {"path": "a.jsonl", "fraction": 0.5}})


@pytest.mark.filterwarnings("ignore:The mixture changed")
def test_a_moved_source_keeps_the_samples_of_an_open_window():
    rows, options = [{"id": n} for n in range(60)], {"bucketing": {"by": "id", "window": 40}}
    before = SamplingDataModule({"a": rows[:30], "b": rows[30:]}, 4, **options).train_dataloader()
    given = [batch["id"].tolist() for batch in islice(before, 3)]
    sources = {"a": rows[:30], "web": {"sources": {"b": rows[30:]}}}
    data = SamplingDataModule(sources, 4, on_mismatch="continue", **options)
    data.load_state_dict(before.state_dict())
    origins = []
    for batch in data.train_dataloader():
        given.append(batch["id"].tolist())
        origins.append(data.origin)
    assert sorted(flat(given)) == list(range(60))
    assert [data.origin_at_step(3 + n) for n in range(len(origins))] == origins
