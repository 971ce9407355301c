"""No token, password or signature is shown, logged or saved."""

import logging
import os
import sys
import traceback
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from lightning_sampling import SamplingDataModule, SamplingError, redaction, train
from lightning_sampling.config.source import read_source
from lightning_sampling.errors import safe_cause, short_repr, warn
from lightning_sampling.files import remote
from lightning_sampling.files.data_file import DataFile, redact_path

from support.data import ids, read_all, write_jsonl, write_shards
from support.hub import serve_hub
from support.ranks import free_port

SECRET = "Open5esame"


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(redaction, "_known_secrets", set())
    monkeypatch.setattr(remote, "_FIRST_WAIT", 0.001)


def failure(action, caplog, match=None):
    with pytest.raises(SamplingError, match=match) as caught:
        action()
    assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text


def signed(server, path):
    return f"{server.url}/{path}?id=3&Signature={SECRET}".replace("//", f"//me:{SECRET}@", 1)


@pytest.mark.parametrize(
    "text",
    [
        "sftp://me:{}@host/a",
        "sftp://me:a@b#{}@host:22/a",
        "s3://id:a/{}@bucket/a",
        "https://{}@host/a",
        "zip://a::ftp://me:{}@host/a.zip",
        "url='https://host/a?f='x'&odd={}'",
        "az://box/a?sv=1&odd={}",
        "Max retries exceeded with url: /a?X-Amz-Signature={}",
        "{{'token': '{}'}}",
        '{{"client_secret": "{}"}}',
        "{{'storage_options': {{'odd': '{}'}}}}",
        "{{'storage_options': {{'headers': {{'X-Odd': '{}'}}}}}}",
        "{{'auth': ('me', '{}')}}",
        "partial(load, token='{}')",
        "+data.sources.a.load.storage_options.key={}",
        "hf_{0}{0}",
    ],
)
def test_a_message_hides(text):
    text = text.format(SECRET)
    with pytest.warns() as warned:
        warn(text)
    assert SECRET not in f"{SamplingError(text)} {warned[0].message}"
    assert not any(SECRET[:3] in short_repr(text, width) for width in range(9, 70))


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/lab/corpus@v2/a",
        "http://host:80/a@b",
        "abfs://box@account.example/a",
        "s3://bucket/part-?.parquet",
        "zip://a.csv::hf://datasets/lab/corpus@v2/a.zip",
        "/data/key=7/a.parquet",
        "sources.secret: 'x' is wrong. Write key: value pairs.",
        "{'stop_token': 'END'}, or pass token=True",
    ],
)
def test_a_message_keeps(text):
    assert str(SamplingError(text)) == redact_path(text) == text


@pytest.mark.parametrize(
    "source",
    [
        {"path": "a.jsonl", "load": {"token": SECRET}},
        {"path": "a.jsonl", "load": {"storage_option": {"password": SECRET}}},
        {"path": "a.jsonl", "load": {"storage_options": SECRET}},
        {"path": "a.jsonl", "load": [{"token": SECRET}]},
        {"path": "a.jsonl", "token": SECRET},
        {"path": "a.jsonl", "storage_options": {"s3": {"odd": SECRET}}},
        {"path": "lab/corpus", "load": {"token": SECRET, "split": "train"}},
        {"path": [f"sftp://me:{SECRET}@127.0.0.1/a.jsonl", 7]},
        {"path": f"odd://me:{SECRET}@127.0.0.1/a.jsonl"},
        {"dataset": [1], "load": {"token": SECRET}},
        OmegaConf.create({"path": "a.jsonl", "load": {"token": SECRET, "name": "${gone}"}}),
    ],
)
def test_a_wrong_config(source, caplog):
    write_jsonl("a.jsonl", [{"id": 1}])
    failure(lambda: read_all(source), caplog)


@pytest.mark.parametrize("scheme", ["http", "ftp"])
@pytest.mark.parametrize("mark", "/?#")
def test_a_password_that_breaks_its_url(scheme, mark, caplog):
    url = f"{scheme}://me:{SECRET}{mark}{SECRET}@127.0.0.1/a.jsonl"
    failure(lambda: read_all(url), caplog, f"{scheme}://127.0.0.1/a.jsonl has /, . or # in its")


@pytest.mark.parametrize("scheme", ["http", "ftp"])
def test_a_server_that_is_down(scheme, caplog):
    url = f"{scheme}://me:{SECRET}@127.0.0.1:{free_port()}/a.jsonl?sig={SECRET}"
    failure(lambda: read_all(url), caplog, "cannot be reached")
    assert "Trying again" in caplog.text


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("status", [403, 503])
def test_a_server_that_refuses(server, status, workers, caplog):
    caplog.set_level(logging.INFO)
    url = signed(server, write_shards("set", [9], ".parquet")[0])
    source = {"path": url, "streaming": True, "max_samples": 9, "load": {"retries": 1}}
    loader = SamplingDataModule({"s": source}, num_workers=workers).train_dataloader()
    server.fault, server.head_fault = lambda *_: status, lambda _: status
    failure(lambda: ids(loader), caplog, f"answered {status}")
    failure(lambda: read_all(source), caplog, f"answered {status}")


def test_a_client_that_quotes_a_token_without_its_name(caplog):
    with serve_hub() as hub:
        options = {"endpoint": hub.url, "token": f"{SECRET}\n"}
        source = {"path": "hf://datasets/lab/corpus/a.txt", "load": {"storage_options": options}}
        failure(lambda: read_all(source), caplog, "cannot be reached")


def refusing(*_, token=None, **__):
    raise ConnectionError(f"cannot reach sftp://me:{SECRET}@host with {token}")


@pytest.mark.parametrize(
    "source",
    [
        {"path": "lab/corpus", "load": {"token": SECRET}},
        {"dataset": {"_target_": f"{__name__}.refusing", "token": SECRET}},
        *({"dataset": [1], option: refusing} for option in ("filter", "map", "transform")),
    ],
)
def test_an_error_from_other_code(source, caplog, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", refusing)
    failure(lambda: read_all(source), caplog, "cannot reach sftp://host")


def test_a_cause_is_replaced_only_if_it_holds_a_secret():
    plain, outer = KeyError("id"), RuntimeError("it failed")
    outer.__context__ = OSError(2, "gone", f"https://host/a?odd={SECRET}")
    assert safe_cause(plain) is plain
    assert (
        "it failed" in (text := str(safe_cause(outer))) and "host/a" in text and SECRET not in text
    )


def test_a_functions_column_is_no_secret():
    config = {"_target_": "f", "text_key": "question", "mask_token": "<mask>", "api_key": SECRET}
    read_source("s", {"path": "a.jsonl", "map": config})
    assert str(SamplingError(f"question <mask> {SECRET}")) == "question <mask> <hidden>"


def test_reprs():
    url, load = f"https://host/a.csv?sig={SECRET}", {"storage_options": {"key": SECRET}}
    held = read_source("s", {"path": url, "load": load}), DataFile("s", load, url, url, 1, "")
    assert SECRET not in repr(held)


def test_origins_previews_and_states(server):
    url = signed(server, write_shards("set", [9])[0])
    data = SamplingDataModule(
        {"a": {"path": url, "streaming": True, "max_samples": 9}, "b": url}, 18
    )
    loader = data.train_dataloader()
    next(iter(loader))
    assert f"{server.url}/set/000.jsonl" in data.origin.files
    told = data.origin, data.preview().to_dict(), str(data.preview()), loader.state_dict()
    assert SECRET not in repr(told)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--multirun"], ["trainer.devices=-7"]])
def test_the_training_command(server, flags, monkeypatch, capfd):
    url = signed(server, write_jsonl("rows.jsonl", [{"text": "x" * 127}] * 50))
    mine = "+data.sources.mine"
    arguments = [f"{mine}.path='{url}'", f"{mine}.load.storage_options.headers.X-Key=key{SECRET}"]
    arguments += [f"{mine}.streaming=true", f"{mine}.max_samples=20"]
    arguments += ["trainer.max_epochs=1", "trainer.limit_train_batches=1"]
    arguments += ["trainer.limit_val_batches=0", "data/sources=[digits]"]
    monkeypatch.setattr(sys, "argv", ["command", *arguments, *flags])
    monkeypatch.setattr(sys, "path", list(sys.path))
    if flags == ["trainer.devices=-7"]:
        with pytest.raises(SystemExit, match="Traceback") as caught:
            train.main()
        assert SECRET not in str(caught.value)
    else:
        train.main()
        assert list(Path().rglob("*.ckpt"))
    assert SECRET not in "".join(capfd.readouterr())
    saved = [Path(top, name) for top, _, names in os.walk(".") for name in names]
    assert [path for path in saved if SECRET.encode() in path.read_bytes()] == []
    config = OmegaConf.load(next(Path().rglob("config.yaml")))
    assert config.data.sources.mine.path == f"{server.url}/rows.jsonl?id=3"
