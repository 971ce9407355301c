"""Chains of resumes over a random mixture, with a changed config at each.

An edit is a function under `@edit` that changes a config in place and leaves it valid. The first
config of a chain has been edited too, so a run may begin with quotas, buckets or bad rows.
"""

import json
import random
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple

from lightning_sampling import SamplingDataModule

from support.data import flat
from support.mixtures import Case, Layout, draw

BAD_EVERY = 9


@dataclass
class Config:
    case: Case
    sources: dict[str, dict]
    """The options of every source of the case, including those that are `removed`."""
    options: dict
    layout: Layout
    removed: frozenset[str] = frozenset()
    may_fail: bool = False
    """Whether rows may be bad. That needs one rank, as ranks share them through a process group."""
    step: int = 0
    """The step at which the run goes on under this config."""

    def __repr__(self):
        sources = {
            name: {key: value for key, value in options.items() if key != "dataset"}
            for name, options in self.present.items()
        }
        return f"from step {self.step}: {self.layout} {self.options} {sources}"

    @property
    def present(self):
        return {name: each for name, each in self.sources.items() if name not in self.removed}

    @property
    def sized(self):
        parents = self.case.parents
        return {name: each for name, each in self.sources.items() if not parents[name].is_stream}

    @property
    def has_quotas(self):
        return self.options["batching"] == "quota"

    @property
    def has_weights(self):
        return all("weight" in options for options in self.sources.values())

    def copy(self):
        sources = {name: dict(options) for name, options in self.sources.items()}
        return replace(self, sources=sources, options=dict(self.options))

    def module(self):
        return SamplingDataModule(self.present, self.layout.batch_size, **self.options)


EDITS = []


def edit(odds):
    def register(function):
        EDITS.append((function, odds))
        return function

    return register


def _drop(options, *keys):
    for key in keys:
        options.pop(key, None)


@edit(0.3)
def seed(config, rng):
    config.options["seed"] = rng.randrange(3)


@edit(0.1)
def shuffle(config, rng):
    if config.sized == config.sources:
        config.options["shuffle"] = not config.options["shuffle"]
        for options in config.sources.values():
            _drop(options, "shuffle_blocks")


@edit(0.2)
def weights(config, rng):
    config.options["epoch_size"] = rng.choice([48, 48, 61, 90])
    for options in config.sources.values():
        _drop(options, "fraction", "max_samples")
        if not config.has_quotas:
            options["weight"] = rng.randint(1, 5)


@edit(0.3)
def batching(config, rng):
    had_quotas = config.has_quotas
    config.options["batching"] = rng.choice(["mixed", "per_source"])
    for options in config.sources.values():
        _drop(options, "batch_size")
    if had_quotas:
        weights(config, rng)


@edit(0.15)
def quotas(config, rng):
    if any("partition_by" in options for options in config.sources.values()):
        return
    config.options["batching"] = "quota"
    _drop(config.options, "bucketing", "schedule")
    weights(config, rng)
    for options in config.sources.values():
        _drop(options, "weight")
        options["batch_size"] = rng.randint(1, 3)


@edit(0.2)
def own_batch_sizes(config, rng):
    has_budget = config.options.get("bucketing", {}).get("max_total")
    if config.options["batching"] == "per_source" and not has_budget:
        rng.choice(list(config.sources.values()))["batch_size"] = rng.randint(1, 2)


@edit(0.5)
def bucketing(config, rng):
    sources = config.sources.values()
    has_lengths = config.sized == config.sources and not any("on_demand" in s for s in sources)
    can_sort = has_lengths and config.case.packing in (None, "none") and not config.has_quotas
    if not can_sort or ("bucketing" in config.options and rng.random() < 0.6):
        _drop(config.options, "bucketing")
        return
    is_fixed = config.options["drop_last"] or any("batch_size" in s for s in sources)
    config.options["bucketing"] = {
        "by": None if config.case.packing else "text",
        "window": rng.choice([7, 20, 20, 999]),
        "max_total": None if is_fixed else rng.choice([None, 60]),
    }


@edit(0.2)
def removal(config, rng):
    """Remove some sources, and bring the others back."""
    names = sorted(config.sources)
    config.removed = frozenset(rng.sample(names, rng.randrange(len(names))))
    _drop(config.options, "schedule")


@edit(0.15)
def other_rows(config, rng):
    for options in config.sized.values():
        if rng.random() < 0.5 and "split" not in options:
            options["limit"] = rng.randint(25, 27)


@edit(0.1)
def resampling(config, rng):
    for options in config.sized.values():
        options["resample"] = rng.choice(["rotate", "random", "never"])


@edit(0.25)
def exclusions(config, rng):
    for name, options in config.sources.items():
        rows, source = rng.sample(range(20), rng.choice([0, 2, 5])), config.case.parents[name]
        if source.is_stream and source.starts:
            rows = [[file, 0] for file in rng.sample(list(source.starts), min(len(rows), 2))]
        options["exclude"] = rows


def fails_if(remainder, sample):
    number = sample["id"] if isinstance(sample, dict) else int(sample.tokens[0])
    if number % BAD_EVERY == remainder:
        raise ValueError("a bad row")
    return sample


@edit(0.4)
def bad_rows(config, rng):
    """Other rows fail each time, so a row that is bad now may have been trained on before."""
    for options in config.sources.values() if config.may_fail else ():
        _drop(options, "train_transform", "eval_transform")
        options["transform"] = partial(fails_if, rng.randrange(BAD_EVERY))
        options["max_bad_rows"] = 1000


@edit(0.15)
def stage(config, rng):
    if config.has_weights:
        starts = {"from_sample": 1 + 4 * config.step}, {"from_step": 1 + config.step}
        start = {key: at + rng.randrange(9) for key, at in rng.choice(starts).items()}
        weights = {rng.choice(sorted(config.present)): rng.randint(1, 9)}
        config.options["schedule"] = [start | {"weights": weights}]


@edit(0.15)
def skip(config, rng):
    config.options["skip"] = [{"at_step": config.step + rng.randrange(4), "steps": 2}]


@edit(0.4)
def layout(config, rng):
    ranks = 1 if config.may_fail else rng.randint(1, 3)
    config.layout = Layout(ranks, rng.randint(1, 6 // ranks))


class Session(NamedTuple):
    """What one process does between loading a state and saving one."""

    config: Config
    steps: int
    reweights: dict[int, dict]
    """The weights that are set before some steps, which count from the start of the run."""


def draw_chain(seed, folder):
    """Return a few sessions. Most are short, so that several fall into one bucketing window."""
    rng = random.Random(f"{seed} chain")
    # A stream's steps cannot be looked up, so few chains have one.
    case = draw(seed, folder, may_stream=rng.random() < 0.15)
    sources = {name: dict(source.options) for name, source in case.parents.items()}
    config = Config(case, sources, case.options, Layout(1, 4), may_fail=rng.random() < 0.3)
    chain = []
    for steps in [*rng.choices([0, 0, 1, 2, 3, 5, 9], k=rng.randint(2, 6)), 12]:
        config = config.copy()
        config.options["on_mismatch"] = "continue" if rng.random() < 0.85 else "next_epoch"
        for function, odds in EDITS:
            if rng.random() < odds:
                function(config, rng)
        reweights = {
            step: _some_weights(config, rng)
            for step in range(config.step, config.step + steps)
            if config.has_weights and rng.random() < 0.15
        }
        chain.append(Session(config, steps, reweights))
        config = replace(config, step=config.step + steps)
    return chain


def _some_weights(config, rng):
    # A stage may turn off the only source that a reweight has left on.
    names, least = sorted(config.present), int("schedule" in config.case.options)
    return {name: rng.randint(least, 4) for name in names} | {rng.choice(names): 2}


class Batch(NamedTuple):
    """One rank's batch, and its origin."""

    values: object
    entries: list[tuple[str, int, bool]]
    files: list[str | None]


class Step(NamedTuple):
    config: Config
    by_rank: list[Batch]

    @property
    def entries(self):
        return flat(batch.entries for batch in self.by_rank)


def entries_of(origin):
    return list(zip(origin.sources, origin.rows, origin.is_filler, strict=True))


def _batches(data, loader):
    for epoch in count(loader.sampler.epoch):
        loader.sampler.set_epoch(epoch)
        for values in loader:
            yield Batch(values, entries_of(data.origin), data.origin.files)


def play(chain):
    """Run a chain, and yield all steps so far and rank 0's module at the end of each session."""
    steps, state = [], {}
    for config, length, reweights in chain:
        modules, batches = [config.module() for _ in range(config.layout.ranks)], []
        for rank, data in enumerate(modules):
            data.load_state_dict(state)
            batches.append(_batches(data, data.train_dataloader(rank, len(modules))))
        for _ in range(length):
            for data in modules if len(steps) in reweights else ():
                data.reweight(reweights[len(steps)])
            steps.append(Step(config, [next(of_rank) for of_rank in batches]))
        state = json.loads(json.dumps(modules[0].state_dict()))
        yield steps, modules[0]
