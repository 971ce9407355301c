import inspect
from dataclasses import fields

import pytest
from hydra.utils import instantiate
from omegaconf import OmegaConf

from lightning_sampling import SamplingDataModule, SamplingError
from lightning_sampling.config import Config

from support.data import ROOT, Numbers, order, write_jsonl

FILE = {"path": "missing.jsonl"}
STREAM = {**FILE, "streaming": True}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({**FILE, "size": 5}, "sources.a.size: 5 .*max_samples"),
        ({**FILE, "max_val_set": 5}, "sources.a.max_val_set: 5 .*max_val_samples"),
        ({**FILE, "fracton": 0.5}, "sources.a.fracton: 0.5 .*Did you mean fraction"),
        ({**FILE, "max_samples": 0.5}, "sources.a.max_samples: 0.5 .*fraction: 0.5"),
        ({**FILE, "max_samples": -2}, "sources.a.max_samples: -2 is too small"),
        ({**FILE, "max_samples": True}, "sources.a.max_samples: True is not a number"),
        ({**FILE, "fraction": "half"}, "sources.a.fraction: 'half'"),
        ({**FILE, "weight": float("nan")}, "sources.a.weight: nan"),
        ({**FILE, "weight": -1}, "sources.a.weight: -1"),
        ({**FILE, "resample": "rotat"}, "sources.a.resample: 'rotat' .*rotate, random, never"),
        ({**FILE, "val_split": 1.5}, "sources.a.val_split: 1.5"),
        ({**FILE, "val_split": 1.0}, "sources.a.val_split: 1.0 could mean"),
        ({**FILE, "val_split": "train"}, "sources.a.val_split: 'train' is also the training"),
        ({**FILE, "val_split": 0.5, "test_split": 0.5}, "leave no rows"),
        ({**FILE, "max_val_samples": 5}, "sources.a.max_val_samples: 5 .*val_split"),
        ({**FILE, "split": None, "fraction": 0.5}, "sources.a.fraction: 0.5 conflicts"),
        ({**FILE, "dataset": range(3)}, "sources.a.dataset: .*conflicts with path"),
        ({**FILE, "fields": ["text"]}, "sources.a.fields"),
        ({**FILE, "filter": 3}, "sources.a.filter: 3 is not callable"),
        ({"dataset": range(3), "num_proc": 2}, "sources.a.num_proc: 2"),
        ({**FILE, "collate_fn": list}, "sources.a.collate_fn: .*batching: per_source"),
        ({**FILE, "shuffle_buffer": 9}, "sources.a.shuffle_buffer: 9 only applies to a stream"),
        ({**STREAM, "resample": "never"}, "sources.a.resample: 'never' .*limit"),
        ({**STREAM, "val_split": 0.1}, "sources.a.val_split: 0.1 .*whole number"),
        ({"fraction": 0.5}, "sources.a: has no data"),
        ({"dataset": 7}, "sources.a.dataset: 7 is not a dataset"),
        ({"dataset": iter([1])}, "sources.a.dataset: .*only once"),
        ({"dataset": range(3), "load": {"name": "x"}}, "sources.a.load"),
        ({"path": 3}, "sources.a.path: 3"),
    ],
)
def test_a_bad_source_option_fails_in_the_constructor(source, message):
    with pytest.raises(SamplingError, match=message):
        SamplingDataModule({"a": source})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sources": {}}, "sources: .*no source"),
        ({"executor": "dask"}, "executor: 'dask' is not an executor"),
        ({"sources": [FILE]}, "sources: .*not a mapping"),
        ({"batchsize": 3}, "batchsize: 3 .*Did you mean batch_size"),
        ({"fraction": 0.5}, "fraction: 0.5 .*on a source"),
        ({"batch_size": 0}, "batch_size: 0 is too small"),
        ({"shuffle": "no"}, "shuffle: 'no' is not a boolean"),
        ({"temperature": 0}, "temperature: 0"),
        ({"persistent_workers": True}, "persistent_workers: True needs workers"),
        ({"sources": {"a": {**FILE, "weight": 1}, "b": FILE}}, "weight on a but not on b"),
        (
            {"sources": {"a": {**FILE, "weight": 1}}, "temperature": 2},
            "temperature: 2 .*weights of a",
        ),
        ({"schedule": [{"weights": {"a": 1}}]}, "schedule.0: .*from_epoch or from_sample"),
        ({"schedule": [{"from_epoch": 1, "weights": {"z": 1}}]}, "schedule.0.weights: .*names z"),
        ({"schedule": [{"from_epoch": 1, "weights": {"a": 1}}] * 2}, "schedule.1.from_epoch: 1"),
        ({"lm": {"tokenizer": "bytes"}}, "lm.max_length"),
        ({"lm": {"max_length": 8, "packing": "bfd"}}, "lm.packing: 'bfd'"),
    ],
)
def test_a_bad_module_option_fails_in_the_constructor(options, message):
    with pytest.raises(SamplingError, match=message):
        SamplingDataModule(**{"sources": {"a": FILE}} | options)


def test_the_constructor_and_the_config_group_have_each_option_with_its_default():
    parameters = inspect.signature(SamplingDataModule).parameters.values()
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.name != "unknown"
    }
    group = OmegaConf.to_container(OmegaConf.load(ROOT / "conf/data/sampling.yaml"))
    declared = {field.name: field.metadata["default"] for field in fields(Config) if field.metadata}
    # An unset seed is 0 only if neither a checkpoint nor `seed_everything` gives one.
    assert defaults == declared | {"seed": None}
    assert defaults | {"sources": {}} == {key: group[key] for key in defaults}


def test_the_constructor_reads_nothing_and_null_removes_a_source():
    sources = {"a": "missing.jsonl", "b": {"dataset": {"_target_": "no.such.Class"}}, "c": None}
    assert SamplingDataModule(sources).source_names == ["a", "b"]


def test_an_error_cannot_steer_the_terminal():
    with pytest.raises(SamplingError) as caught:
        SamplingDataModule({"a\x1b[2J": {}})
    assert "\x1b" not in str(caught.value) and r"a\x1b[2J" in str(caught.value)


@pytest.mark.parametrize("recursive", [True, False])
def test_hydra_builds_the_same_module_as_python(recursive):
    write_jsonl("b.jsonl", [{"id": n} for n in range(9)])
    config = OmegaConf.create(
        """
        _target_: lightning_sampling.SamplingDataModule
        batch_size: 4
        sources:
          a: {dataset: {_target_: support.data.Numbers, size: 50}, fraction: 0.5}
          b: {path: b.jsonl, max_samples: "${...batch_size}"}
        """
    )
    sources = {
        "a": {"dataset": Numbers(50), "fraction": 0.5},
        "b": {"path": "b.jsonl", "max_samples": 4},
    }
    assert order(instantiate(config, _recursive_=recursive)) == order(
        SamplingDataModule(sources, 4)
    )
