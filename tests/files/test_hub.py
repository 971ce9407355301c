"""The Hub's quota, a server that stalls, offline runs and proxies."""

import io
import json
import os
import time

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch.distributed as dist

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.files import remote

from support.data import flat, read_all
from support.hub import serve_hub
from support.ranks import on_ranks

ROOT = "hf://datasets/lab/corpus"


@pytest.fixture
def hub():
    with serve_hub() as server:
        yield server


def lines(number):
    return json.dumps({"id": number}).encode() + b"\n"


def api_calls(hub):
    calls = [path for _, path, _ in hub.asked if path.startswith("/api/")]
    hub.asked.clear()
    return len(calls)


@pytest.mark.parametrize("path", ["d/{00..39}/a.jsonl", "d/*/a.jsonl", "d"])
def test_calls_do_not_grow_with_files(hub, path):
    hub.push({f"d/{number:02}/a.jsonl": lines(number) for number in range(40)})
    source = {"path": f"{ROOT}/{path}", "load": hub.load}
    for most in (3, 1):
        assert read_all(source) == [{"id": number} for number in range(40)]
        assert api_calls(hub) <= most


def test_a_listing_is_read_page_by_page(hub):
    hub.page_size = 3
    hub.push({f"{number}.jsonl": lines(number) for number in range(8)})
    assert len(read_all({"path": f"{ROOT}/*.jsonl", "load": hub.load})) == 8 and api_calls(hub) == 4


def count_batches(source, cache):
    dist.init_process_group("gloo")
    os.environ["LIGHTNING_SAMPLING_CACHE"] = f"{cache}/{dist.get_rank()}"
    return len(list(SamplingDataModule({"s": source}, 10, num_workers=2).train_dataloader()))


@pytest.mark.slow
def test_calls_do_not_grow_with_ranks_or_workers_even_without_a_shared_cache(hub, tmp_path):
    pq.write_table(pa.table({"id": range(40)}), buffer := io.BytesIO(), row_group_size=10)
    hub.push({f"{number}.parquet": buffer.getvalue() for number in range(4)})
    source = {"path": f"{ROOT}/*.parquet", "on_demand": True, "load": hub.load}
    assert on_ranks(2, count_batches, source, str(tmp_path)) == [8, 8] and api_calls(hub) == 2


def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(hub, monkeypatch, caplog):
    waits = []
    monkeypatch.setattr(remote.time, "sleep", waits.append)
    hub.push({"a.jsonl": lines(1)})
    hub.fault = lambda path, number: 429 if number <= 6 else None
    assert read_all({"path": f"{ROOT}/a.jsonl", "load": hub.load}) == [{"id": 1}]
    assert waits == [200] * 6 and "429, too many requests. Trying again in 200 s" in caplog.text


def test_a_request_that_stalls_is_logged_and_then_tried_again(hub, monkeypatch, caplog):
    monkeypatch.setattr(remote, "_STALL_SECONDS", 0.05)
    monkeypatch.setattr("lightning_sampling.files.hub.READ_TIMEOUT", 0.5)
    hub.push({"a.jsonl": lines(1)})
    hub.fault = lambda path, number: time.sleep(1.5 if number == 1 else 0)
    assert read_all({"path": f"{ROOT}/a.jsonl", "load": hub.load}) == [{"id": 1}]
    assert "has not answered" in caplog.text and "Trying again" in caplog.text


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_full_cache_works_offline(hub, monkeypatch, on_demand):
    pq.write_table(pa.table({"id": range(4)}), buffer := io.BytesIO())
    hub.push({"a/0.parquet": buffer.getvalue(), "b/0.parquet": buffer.getvalue()})
    source = {"path": f"{ROOT}/a", "on_demand": on_demand, "load": hub.load}
    rows = read_all(source)
    hub.asked.clear(), monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read_all(source) == rows and not hub.asked
    with pytest.raises(SamplingError, match="HF_HUB_OFFLINE is set.*prepare_data"):
        read_all(source | {"path": f"{ROOT}/b"})


@pytest.mark.parametrize("is_exempt", [False, True])
def test_proxies_are_obeyed(hub, monkeypatch, is_exempt):
    hub.push({"a.jsonl": lines(1)})
    with serve_hub() as proxy:
        proxy.push({"a.jsonl": lines(2)})
        for name in ("http_proxy", "HTTP_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "127.0.0.1" if is_exempt else "")
        rows = read_all(f"{hub.url}/datasets/lab/corpus/resolve/main/a.jsonl")
    assert rows == [{"id": 1 if is_exempt else 2}]


@pytest.mark.parametrize("way", [{}, {"on_demand": True}, {"streaming": True, "max_samples": 40}])
def test_a_hub_name_is_not_resolved_again_by_workers_or_a_second_start(hub, monkeypatch, way):
    monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", hub.url)
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    pq.write_table(pa.table({"id": range(40)}), buffer := io.BytesIO())
    hub.push({"data/train-00000-of-00001.parquet": buffer.getvalue()})
    sources = {"s": {"path": "lab/corpus", **way}}
    loader = SamplingDataModule(sources, 8, num_workers=2).train_dataloader()
    assert api_calls(hub)
    assert sorted(flat(b["id"].tolist() for b in loader)) == list(range(40)) and not api_calls(hub)
    if "streaming" not in way:
        assert len(read_all(sources["s"])) == 40 and api_calls(hub) == 1
