import json
import random
import sys
from html.parser import HTMLParser

import pytest

from lightning_sampling import SamplingDataModule, SamplingError

from support.data import Numbers, batches, numbered, order, rows_of, write_shards
from support.training import fit

HOSTILE = "<script>$x$\x1b[2J[red]"


def test_the_figures():
    source = {
        "dataset": Numbers(200),
        "limit": 120,
        "filter": lambda row: row["id"] >= 0,
        "val_split": 20,
    }
    sources = {"a": {**source, "fraction": 0.3}, "b": {"dataset": Numbers(4), "fraction": 2.5}}
    preview = SamplingDataModule(sources, 3).preview(world_size=2)
    figures = json.loads(json.dumps(preview.to_dict()))
    keys = "rows", "train_rows", "val_rows", "samples", "share", "repeats", "epochs_to_see_all"
    assert [figures["sources"]["a"][key] for key in keys] == [200, 100, 20, 30, 0.75, 0.3, 4]
    assert [figures["sources"]["b"][key] for key in keys] == [4, 4, 0, 10, 0.25, 2.5, 1]
    assert (preview.counts, preview.steps) == ({"a": 30, "b": 10}, 7)
    assert "Rows beyond limit: 80" in str(preview)


def test_the_table_fits_80_columns_whatever_the_names_and_sizes():
    names = ["x" * 200, "数据" * 30, HOSTILE]
    data = SamplingDataModule(
        {
            name: {"dataset": Numbers(10**12), "val_split": 0.01, "max_samples": 99_999_999}
            for name in names
        }
    )
    text = str(data.preview(world_size=1024))
    assert (
        max(len(line.replace("数", "xx").replace("据", "xx")) for line in text.splitlines()) <= 80
    )
    assert "\x1b" not in text and "1T" in text


def test_the_table_shows_names_that_look_like_numbers_as_they_are():
    names = ["007", "1.50", "1e5", "True"]
    lines = str(numbered(dict.fromkeys(names, 2)).preview()).splitlines()
    assert [line[:6].rstrip() for line in lines[3:7]] == names


def test_html_shows_names_as_text():
    class Page(HTMLParser):
        tags, text = set(), ""

        def handle_starttag(self, tag, attributes):
            self.tags.add(tag)

        def handle_data(self, data):
            self.text += data

    (page := Page()).feed(numbered({HOSTILE: 5}, {HOSTILE: {"limit": 3}}).preview()._repr_html_())
    assert "script" not in page.tags and page.text.count(r"<script>$x$\x1b[2J[red]") == 2


@pytest.mark.slow
@pytest.mark.parametrize("count", [3, 40])
def test_the_plot_has_a_bar_for_each_source_and_follows_the_schedule(count):
    sizes = {f"{HOSTILE}{n}": 10 * (n + 1) for n in range(count)}
    stages = [{"from_epoch": 2, "weights": dict.fromkeys(sizes, 1)}]
    figure = numbered(sizes, schedule=stages).preview().plot()
    figure.savefig("mix.png")
    bars, mix = figure.axes
    assert len(bars.patches) == 2 * count and len(mix.collections) == min(count, 10)
    assert sum(bar.get_width() for bar in bars.patches) == pytest.approx(200)
    assert 2 in mix.collections[0].get_paths()[0].vertices[:, 0]


def test_plotting_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(SamplingError, match=r"\[plot\]"):
        numbered({"a": 3}).preview().plot()


def test_fit_prints_the_table_once(capsys):
    fit(data := numbered({"a": 3, "b": 2}), max_epochs=2)
    assert capsys.readouterr().out.count(str(data.preview())) == 1


def test_origin_at_reads_no_row_and_checks_its_step():
    class Unreadable(Numbers):
        __getitem__ = None

    data = SamplingDataModule({"a": Unreadable(50), "b": Unreadable(9)}, 4)
    origin = data.origin_at(epoch=2, batch_idx=7, world_size=2)
    expected = batches(numbered({"a": 50, "b": 9}, batch_size=8), epoch=2)[7]
    assert list(zip(origin.sources, origin.rows, strict=True)) == expected
    with pytest.raises(SamplingError, match="no step 8 in epoch 2, which has 8"):
        data.origin_at(2, 8, world_size=2)


def all_seen(data, **layout):
    sources = data.preview(**layout).to_dict()["sources"]
    return {name: source["epochs_to_see_all"] for name, source in sources.items()}


def test_a_source_whose_batches_are_all_too_short_is_named():
    data = numbered({"a": 16, "b": 3, "c": 9}, batch_size=4, batching="per_source", drop_last=True)
    with pytest.raises(SamplingError, match="sources.b: is never trained on.* needs 4 of its"):
        batches(data)
    data.load_state_dict(data.state_dict())
    assert all_seen(data) == {"a": 1, "b": None, "c": None}
    lines = str(data.preview()).splitlines()
    assert [line.split()[-1] for line in lines[3:6]] == ["epoch", "never", "-"]
    assert "sources.b: is never trained on" in str(data.preview())


@pytest.mark.mostly_slow
@pytest.mark.parametrize("batching", ["mixed", "per_source"])
@pytest.mark.parametrize("seed", range(15))
def test_all_rows_are_seen_by_the_epoch_that_the_preview_says(seed, batching):
    rng = random.Random(seed)
    sizes = {name: rng.randint(8, 20) for name in "abc"}
    options = {name: {"fraction": rng.choice([0.5, 1, 1, 1.5])} for name in sizes}
    settings = {"batch_size": rng.randint(1, 4), "drop_last": rng.random() < 0.7, "seed": seed}
    data = numbered(sizes, options, batching=batching, **settings)
    for name, epochs in all_seen(data).items():
        seen = {row for epoch in range(epochs or 0) for row in rows_of(order(data, epoch), name)}
        assert len(seen) == sizes[name] or (
            epochs is None and data.preview().to_dict()["left_out_samples"]
        )


def test_lanes_do_not_promise_to_see_all_of_a_stream():
    write_shards("d", [5, 9] * 4, ".parquet")
    data = SamplingDataModule({"a": {"path": "d", "streaming": True}})
    assert all_seen(data) == {"a": 1} and all_seen(data, world_size=2) == {"a": None}


def test_a_long_schedule_prints_a_few_lines():
    stages = [{"from_epoch": n, "weights": {"a": n + 50, "b": 1}} for n in range(300)]
    preview = numbered(
        {"a": 50, "b": 50}, {"a": {"max_samples": 40}}, schedule=stages, epoch_size=60
    ).preview()
    assert len(str(preview).splitlines()) < 45 and "291 more stages" in str(preview)
    assert len(preview.to_dict()["stages"]) == 300


def test_a_filtered_streams_repeats_are_not_known():
    write_shards("d", [10], ".parquet")
    source = {"path": "d", "streaming": True, "filter": lambda row: row["id"] % 2}
    assert SamplingDataModule({"a": source}).preview().to_dict()["sources"]["a"]["repeats"] is None
