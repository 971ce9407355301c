"""Mixtures drawn at random, runs over them, and an oracle that knows only the rows and the docs.

A feature is a function under `@feature` that changes the case. Each has a generator of its own, so
that a new one leaves what the others draw for a seed as it is. `support/resumes.py` goes on from a
case, with quotas, buckets, excluded and bad rows, and resumes under changed configs.
"""

import io
import json
import math
import random
import string
import tarfile
from collections import Counter
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import islice, pairwise, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from lightning_sampling import SamplingDataModule

from support.data import as_saved, flat, write_jsonl
from support.ranks import on_ranks

EPOCHS, EOS, MAX_LENGTH, NOISE_STEP = 3, 256, 16, 1000


class Layout(NamedTuple):
    ranks: int = 1
    batch_size: int = 1
    workers: int = 0


@dataclass
class Source:
    rows: list[dict]
    options: dict
    is_stream: bool
    starts: dict[str, int] = field(default_factory=dict)
    """The number of each file's first row, by the file's name."""
    part: str | None = None
    """A partition's value in the column `part`. It shares all other fields with its parent."""

    def __repr__(self):
        options = {key: value for key, value in self.options.items() if key != "dataset"}
        kind = "stream" if self.is_stream else "sized"
        return f"<{kind}, {len(self.rows)} rows in {len(self.starts)} files, {options}>"

    @property
    def kept(self):
        keeps = is_kept if "filter" in self.options else bool
        own = ((n, row) for n, row in enumerate(self.rows) if self.part in (None, row["part"]))
        return [number for number, row in own if keeps(row)]


@dataclass
class Case:
    seed: int
    folder: Path
    has_real_ranks: bool
    may_stream: bool = True
    sources: dict[str, Source] = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    layouts: list[Layout] = field(default_factory=list)
    stops: list[int] = field(default_factory=list)
    """The number of steps that each layout but the last runs for."""

    @property
    def parents(self):
        """The sources as the config has them."""
        return {
            parent_of(name): replace(source, part=None) for name, source in self.sources.items()
        }

    @property
    def packing(self):
        return self.options.get("lm", {}).get("packing")

    @property
    def is_per_source(self):
        return self.options.get("batching") == "per_source"

    def module(self, layout, **changes):
        sources = {name: source.options for name, source in self.parents.items()}
        options = self.options | {"num_workers": layout.workers} | changes
        return SamplingDataModule(sources, layout.batch_size, **options)

    def smallest_batch(self, layout):
        return layout.ranks * (layout.batch_size if self.options["drop_last"] else 1)

    def with_lanes(self, layout):
        """Return the streams that may have several lanes in a run that starts on this layout."""
        readers = layout.ranks * max(layout.workers, 1)
        return {
            name
            for name, source in self.sources.items()
            if source.is_stream and self.options["shuffle"] and readers > 1
            if self.packing
            or len(source.starts) >= 8
            or "parquet" in str(source.starts)
            or source.options.get("batched")
        }


def parent_of(name):
    return name.partition("/")[0]


# Features, in the order in which they are drawn.

FEATURES, SAMPLING_FEATURES = [], []


def feature(function):
    FEATURES.append(function)
    return function


def sampling_feature(function):
    """Add a feature that the oracle cannot count for, and so only some cases have."""
    SAMPLING_FEATURES.append(function)
    return function


def draw(seed, folder, has_real_ranks=False, may_stream=True, with_sampling=False):
    case = Case(seed, folder, has_real_ranks, may_stream)
    for function in FEATURES + SAMPLING_FEATURES if with_sampling else FEATURES:
        function(case, random.Random(f"{seed} {function.__name__}"))
    return case


def some_sources(case, rng, odds):
    return [source for source in case.sources.values() if rng.random() < odds]


class Stream:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def is_kept(row):
    return row.get("json", row)["id"] % 4 != 1


def are_kept(columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    return list(map(is_kept, rows))


def unpacked(row):
    return row["json"]


def all_unpacked(columns):
    return {key: [row[key] for row in columns["json"]] for key in columns["json"][0]}


def noisy(sample):
    """Add a random number to a sample, which `samples_of` takes out again."""
    noise = random.randrange(1, 10**6) + int(torch.randint(10**6, ()))
    if isinstance(sample, dict):
        return sample | {"noise": noise}
    return replace(sample, tokens=sample.tokens + NOISE_STEP * noise)


def new_rows(case, rng, count):
    """Return rows whose texts repeat no letter, so that a row and a token name one place."""
    texts = ("".join(rng.sample(string.ascii_letters, rng.randint(2, 30))) for _ in range(count))
    first = 1000 * len(case.sources)
    return [
        {"id": first + n, "text": text, "noise": 0, "group": n // 3, "part": "xyy"[n % 3]}
        for n, text in enumerate(texts)
    ]


def in_files(case, rng, sizes, is_stream):
    folder = case.folder / f"source{len(case.sources)}"
    folder.mkdir()
    options = {"path": str(folder), "streaming": is_stream}
    source = Source(new_rows(case, rng, sum(sizes)), options, is_stream)
    suffix = rng.choice([".jsonl", ".jsonl.gz", ".parquet"])
    for number, size in enumerate(sizes):
        path, start = folder / f"{number:02}{suffix}", sum(sizes[:number])
        source.starts[path.name], rows = start, source.rows[start : start + size]
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=3)
        else:
            write_jsonl(path, rows)
    return source


def new_source(case, rng, kind):
    if kind in ("list", "iterable"):
        rows, is_stream = new_rows(case, rng, rng.randint(28, 48)), kind == "iterable"
        return Source(rows, {"dataset": Stream(rows) if is_stream else rows}, is_stream)
    if kind == "lanes":
        sizes = [rng.randint(1, 5) for _ in range(rng.choice([9, 13, 17, 25, 64]))]
    else:
        sizes = [rng.randint(10, 16) for _ in range(3)]
    return in_files(case, rng, sizes, is_stream=kind != "files")


@feature
def sources(case, rng):
    odds = [3, 3, 1, 2, 3] if case.may_stream else [3, 3, 0, 0, 0]
    kinds = rng.choices(["list", "files", "iterable", "one lane", "lanes"], odds, k=3)
    kinds[0] = "lanes" if case.has_real_ranks else kinds[0]
    for name, kind in zip(rng.sample("abc", rng.choice([1, 2, 2, 3, 3])), kinds, strict=False):
        case.sources[name] = new_source(case, rng, kind)


@feature
def order(case, rng):
    case.options |= {"seed": rng.randrange(100), "shuffle": rng.random() < 0.85}
    for source in case.sources.values():
        if not source.is_stream:
            source.options["resample"] = rng.choice(["rotate", "rotate", "random", "never"])
        elif case.options["shuffle"]:
            source.options["shuffle_buffer"] = rng.choice([1, 4, 7, 20, 1000])


@feature
def filters(case, rng):
    for source in some_sources(case, rng, 0.4):
        source.options["filter"] = is_kept


@feature
def hold_outs(case, rng):
    for option in ("val_split", "test_split"):
        for source in some_sources(case, rng, 0.35):
            source.options[option] = rng.choice([1, 2, 4] if source.is_stream else [1, 4, 0.1])


@feature
def transforms(case, rng):
    for source in some_sources(case, rng, 0.5):
        source.options["transform"] = noisy


@feature
def packing(case, rng):
    if rng.random() < 0.45:
        kind = rng.choice(["none", "concat", "best_fit"])
        case.options["lm"] = {"tokenizer": "bytes", "max_length": MAX_LENGTH, "packing": kind}


@feature
def amounts(case, rng):
    """Give every source a weight, or else a budget."""
    if is_weighted := rng.random() < 0.5:
        case.options["epoch_size"] = rng.randint(36, 70)
    for source in case.sources.values():
        if is_weighted:
            source.options["weight"] = rng.randint(1, 5)
        elif source.is_stream or rng.random() < 0.3:
            source.options["max_samples"] = rng.randint(6, 40)
        else:
            source.options["fraction"] = rng.choice([0.58, 1, 1.5, 2])


@feature
def schedule(case, rng):
    """Add stages that start in different epochs. The last one draws on every source."""
    if not (size := case.options.get("epoch_size")) or rng.random() < 0.4:
        return
    names, stages = list(case.sources), []
    for epoch in sorted(rng.sample(range(EPOCHS), rng.randint(1, 2))):
        starts = {"from_epoch": epoch}, {"from_sample": epoch * size + rng.randrange(1, size)}
        stages.append(rng.choice(starts) | {"weights": {rng.choice(names): rng.randint(1, 9)}})
    if len(stages) > 1 and len(names) > 1:
        paused = rng.choice(names)
        stages[0]["weights"][paused], stages[1]["weights"][paused] = 0, rng.randint(1, 9)
    case.options["schedule"] = stages


@feature
def batching(case, rng):
    case.options["batching"] = rng.choice(["mixed", "mixed", "per_source"])
    case.options["drop_last"] = rng.random() < 0.3


@feature
def layouts(case, rng):
    """Choose layouts. Under `drop_last` a step has at most 6 samples, which any epoch can fill."""
    workers = [0, 1, 2, 2] if rng.random() < 0.35 else [0]
    for number in range(rng.randint(3, 4)):
        ranks = 2 - number % 2 if case.has_real_ranks else rng.randint(1, 3)
        batch_size = rng.randint(1, 6 // ranks if case.options["drop_last"] else 5)
        case.layouts.append(Layout(ranks, batch_size, rng.choice(workers)))
    case.stops = [rng.choice([0, 1, 2, 3, 4, 5, 7, 11]) for _ in case.layouts[1:]]


def some_sized(case, rng, odds):
    return [source for source in some_sources(case, rng, odds) if not source.is_stream]


@feature
def tables(case, rng):
    makers = pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, _as_columns
    for source in some_sized(case, rng, 0.5):
        if "dataset" in source.options:
            source.options["dataset"] = rng.choice(makers)(source.rows)


def _as_columns(rows):
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


@feature
def one_sided_transforms(case, rng):
    for source in some_sources(case, rng, 0.4):
        if "transform" in source.options:
            holds_out = source.options.keys() & {"val_split", "test_split"}
            side = rng.choice(["train", "eval"]) if holds_out else "train"
            source.options[f"{side}_transform"] = source.options.pop("transform")


@feature
def hold_outs_by_column(case, rng):
    for options in (source.options for source in some_sized(case, rng, 0.6)):
        if rng.random() < 0.4:
            options.pop("val_split", None)
            options |= {"folds": 4, "fold": rng.randrange(4)}
        if options.keys() & {"val_split", "test_split", "folds"}:
            options |= {"stratify_by": "part"} if rng.random() < 0.5 else {}
            # A hash of so few groups may leave a small share empty, which is an error.
            if 0.1 not in map(options.get, ("val_split", "test_split")) and rng.random() < 0.5:
                options["hold_out_by"] = "group"
        if options.keys() >= {"stratify_by", "hold_out_by"}:
            # A share of one row is too small for any group of three, which is an error too.
            options |= {key: 4 for key in ("val_split", "test_split") if key in options}


@feature
def slices(case, rng):
    for options in (source.options for source in some_sized(case, rng, 0.6)):
        if not options.keys() & {"val_split", "test_split", "folds"}:
            options |= {"split": "train[:-5]", "val_split": "train[-5:]"}


@feature
def tar_shards(case, rng):
    for source in (source for source in some_sources(case, rng, 0.25) if source.starts):
        folder, bounds = Path(f"{source.options['path']}-tars"), [*source.starts.values(), None]
        folder.mkdir()
        source.starts = {f"{number:02}.tar": start for number, start in enumerate(bounds[:-1])}
        for name, (start, end) in zip(source.starts, pairwise(bounds), strict=True):
            with tarfile.open(folder / name, "w") as tar:
                for row in source.rows[start:end]:
                    member, content = tarfile.TarInfo(f"{row['id']}.json"), json.dumps(row).encode()
                    member.size = len(content)
                    tar.addfile(member, io.BytesIO(content))
        path = f"{folder}/{{00..{len(source.starts) - 1:02}}}.tar"
        source.options |= {"path": path, "map": unpacked}


@feature
def batched(case, rng):
    for options in (source.options for source in some_sources(case, rng, 0.4)):
        for key in options.keys() & {"filter", "map"}:
            options |= {"batched": True, key: are_kept if key == "filter" else all_unpacked}


@feature
def partitions(case, rng):
    for name, source in list(case.sources.items()):
        if not source.is_stream and rng.random() < 0.3:
            weights = {"x": rng.randint(1, 3), "y": rng.randint(1, 3)}
            source.options |= {"partition_by": "part", "partition_weights": {"weights": weights}}
            del case.sources[name]
            case.sources |= {f"{name}/{part}": replace(source, part=part) for part in weights}


@feature
def on_demand(case, rng):
    """Read some sources from Parquet on demand, unless an option needs a pass over all rows."""
    needs_a_pass = {"filter", "hold_out_by", "stratify_by", "partition_by"}
    for number, source in enumerate(some_sized(case, rng, 0.6)):
        if case.packing or source.options.keys() & needs_a_pass:
            continue
        path = case.folder / f"blocks{number}.parquet"
        pq.write_table(pa.Table.from_pylist(source.rows), path, row_group_size=rng.randint(2, 9))
        for key in ("dataset", "streaming", "map", "batched"):
            source.options.pop(key, None)
        source.starts = {path.name: 0}
        source.options |= {"path": str(path), "on_demand": True}
        if case.options["shuffle"]:
            source.options["shuffle_blocks"] = rng.choice([1, 3, 16])


@sampling_feature
def batch_rules(case, rng):
    """Add a rule. A step then has at most 4 rows, which any source has the values for."""
    if any(source.is_stream for source in case.sources.values()):
        return
    if case.packing:
        case.options["lm"]["packing"] = "none"
    is_on_demand = any("on_demand" in source.options for source in case.sources.values())
    if rng.random() < 0.6 or is_on_demand:
        case.options["distinct_by"] = rng.choice(["row", "group", ["id", "group"]])
        sizes = [rng.randint(1, 4 // layout.ranks) for layout in case.layouts]
    else:
        case.options["class_batches"] = {"by": "group", "rows": 2}
        case.options["batching"] = "mixed"
        sizes = [rng.choice([2, 4]) for _ in case.layouts]
    case.layouts = [
        each._replace(batch_size=n) for each, n in zip(case.layouts, sizes, strict=True)
    ]


@sampling_feature
def row_weights(case, rng):
    if case.packing in (None, "none") and "class_batches" not in case.options:
        for source in some_sized(case, rng, 0.6):
            source.options["row_weights"] = [rng.choice([0, 2, 2, 3, 3, 3]) for _ in source.rows]


@sampling_feature
def stage_sizes(case, rng):
    """Add stages with a batch size that is no larger than any layout's may be."""
    if rng.random() < 0.6:
        sizes = (
            [2, 4]
            if "class_batches" in case.options
            else [1]
            if "distinct_by" in case.options
            else [1, 2]
        )
        stages = case.options.setdefault("schedule", [])
        for stage in stages:
            stage |= {"batch_size": rng.choice(sizes)} if rng.random() < 0.5 else {}
        if not stages:
            stages.append({"from_sample": rng.randint(1, 60), "batch_size": rng.choice(sizes)})
        stages.append({"from_step": rng.randint(1, 20), "batch_size": rng.choice(sizes)})


# Running a case.


class Sample(NamedTuple):
    source: str
    pieces: tuple[tuple[int, tuple], ...]
    """The row that `origin` names, and what the batch holds for it: an id and a text, or tokens."""
    noise: int

    @property
    def units(self):
        return [(row, value) for row, values in self.pieces for value in values]


class Step(NamedTuple):
    epoch: int
    by_rank: list[list[Sample]]

    @property
    def samples(self):
        return flat(self.by_rank)


class Run(NamedTuple):
    layouts: list[Layout]
    steps: list[Step]
    states: list[dict]
    """Each rank's state at the end."""

    def samples(self, epoch=None, source=None):
        chosen = flat(step.samples for step in self.steps if epoch in (None, step.epoch))
        return [sample for sample in chosen if source in (None, sample.source)]


def samples_of(case, batch, origin):
    """Return the samples of a batch, or none if the batch is an evaluation's filler."""
    if any(origin.is_filler):
        return []
    rows = [
        row + case.sources[name].starts.get(Path(file or "").name, 0)
        for name, file, row in zip(origin.sources, origin.files, origin.rows, strict=True)
    ]
    if not case.packing:
        columns = origin.sources, rows, batch["id"].tolist(), batch["text"], batch["noise"].tolist()
        return [
            Sample(name, ((row, ((id_, text),)),), noise)
            for name, row, id_, text, noise in zip(*columns, strict=True)
        ]
    samples = []
    for tokens, entries in zip(batch.input_ids, batch.origin_index, strict=True):
        held = entries[entries >= 0].unique().tolist()
        (name,) = {origin.sources[entry] for entry in held}
        pieces = [(rows[n], tuple((tokens[entries == n] % NOISE_STEP).tolist())) for n in held]
        samples.append(Sample(name, tuple(pieces), int(tokens[0]) // NOISE_STEP))
    return samples


def resumed(case, layout, rank, state, epochs=EPOCHS, **changes):
    """Return the loader of a new module that goes on from a state, and its (epoch, samples)."""
    data = case.module(layout, **changes)
    if state and case.seed % 2:
        data.load_state_dict(state)
    loader = data.train_dataloader(rank, layout.ranks)
    if state and not case.seed % 2:
        loader.load_state_dict(state)

    def batches():
        for epoch in range(loader.sampler.epoch, epochs):
            loader.sampler.set_epoch(epoch)
            steps = 0
            for batch in loader:
                steps += 1
                yield epoch, samples_of(case, batch, data.origin)
            assert steps <= len(loader) if state else steps == len(loader)

    return loader, batches()


def _on_rank(case, layout, rank, state, stop, changes):
    loader, batches = resumed(case, layout, rank, state, **changes)
    return list(islice(batches, stop)), as_saved(loader.state_dict())


def _on_real_rank(case, layout, *arguments):
    torch.distributed.init_process_group("gloo")
    return _on_rank(case, layout, torch.distributed.get_rank(), *arguments)


def run(case, layouts, stops=(), **changes):
    """Run a case on each layout in turn, from the state that the one before has left."""
    steps, states = [], [None]
    for number, (layout, stop) in enumerate(zip(layouts, [*stops, None], strict=True)):
        states = [states[(case.seed + number) % len(states)]] * layout.ranks
        if case.has_real_ranks and layout.ranks > 1:
            arguments = case, layout, states[0], stop, changes
            results = on_ranks(layout.ranks, _on_real_rank, *arguments, timeout=60)
        else:
            results = [_on_rank(case, layout, *own, stop, changes) for own in enumerate(states)]
        by_rank, states = zip(*results, strict=True)
        epochs = [[epoch for epoch, _ in batches] for batches in by_rank]
        assert epochs == epochs[:1] * layout.ranks, "the ranks ran unequal steps"
        for batches in zip(*by_rank, strict=True):
            steps.append(Step(batches[0][0], [samples for _, samples in batches]))
    return Run(layouts, steps, states)


class Runs:
    """The runs of a case that the properties compare, each made when it is first asked for."""

    def __init__(self, case):
        self.case, self.layout = case, case.layouts[0]

    def __iter__(self):
        return iter([self.plain, self.unbroken, self.chained, self.moved])

    @cached_property
    def plain(self):
        """A run with one reader, which leaves nothing out."""
        return run(self.case, [Layout(batch_size=5)], drop_last=False)

    @cached_property
    def unbroken(self):
        return run(self.case, [self.layout])

    @cached_property
    def chained(self):
        """A run that is resumed on the layout of the unbroken one."""
        return run(self.case, [self.layout] * len(self.case.layouts), self.case.stops)

    @cached_property
    def moved(self):
        """A run that is resumed on other layouts."""
        return run(self.case, self.case.layouts, self.case.stops)

    @cached_property
    def held_out(self):
        """The samples that all ranks evaluate, under `val_split` and under `test_split`."""
        data, ranks = self.case.module(self.layout, num_workers=0), self.layout.ranks
        makers, result = {"val_split": data.val_dataloader, "test_split": data.test_dataloader}, {}
        for option, make in makers.items():
            loaders = [make(rank, ranks) for rank in range(ranks)]
            by_rank = [[samples_of(self.case, b, data.origin) for b in each] for each in loaders]
            assert len(set(map(len, by_rank))) == 1, "the ranks evaluated unequal steps"
            result[option] = flat(flat(by_rank))
        return result


# The oracle.


def rows_in(samples, name):
    return {row for sample in samples if sample.source == name for row, _ in sample.pieces}


def units_in(samples):
    return Counter(unit for sample in samples for unit in sample.units)


def shared_out(total, weights):
    """Share a total out by largest remainder. A tie goes to the name that sorts first."""
    exact = {name: Fraction(total * w, sum(weights.values())) for name, w in weights.items()}
    counts = Counter({name: math.floor(share) for name, share in exact.items()})
    by_remainder = sorted(exact, key=lambda name: (-(exact[name] % 1), name))
    return counts + Counter(by_remainder[: total - counts.total()])


class Oracle:
    """What the docs promise of a case.

    It takes two things from the library: the held-out rows, and the samples that `best_fit` makes.
    """

    def __init__(self, case, held_out):
        self.case, self._held_out = case, flat(held_out.values())

    def values(self, name, row):
        row = self.case.sources[name].rows[row]
        return (*row["text"].encode(), EOS) if self.case.packing else ((row["id"], row["text"]),)

    def units(self, name, rows):
        return Counter((row, value) for row in rows for value in self.values(name, row))

    def held_out_counts(self, source, option, left):
        """Return the sizes that a source's hold-out may have, when this many rows are `left`."""
        is_fold = option == "val_split" and "folds" in source.options
        asked = source.options.get(option, 0)
        if isinstance(asked, str):
            return [sum(row >= len(source.rows) - 5 for row in source.kept)]
        if "hold_out_by" in source.options and (asked or is_fold):
            return range(1, left)
        if is_fold:
            return left // 4, -(-left // 4)
        return [asked if asked >= 1 else math.ceil(Fraction(str(asked)) * len(source.kept))]

    def training_rows(self, name):
        return set(self.case.sources[name].kept) - rows_in(self._held_out, name)

    def size(self, name):
        """Return the number of samples in one pass over a sized source."""
        if self.case.packing == "best_fit":
            return self._figures["sources"][name]["available_samples"]
        lengths = [len(self.values(name, row)) for row in self.training_rows(name)]
        if self.case.packing == "concat":
            return sum(lengths) // MAX_LENGTH
        return sum(math.ceil(length / MAX_LENGTH) for length in lengths)

    def budget(self, name):
        source = self.case.parents[name]
        most = source.options.get("max_samples", math.inf)
        fraction = Fraction(str(source.options.get("fraction", 1)))
        sizes = (self.size(own) for own in self.case.sources if parent_of(own) == name)
        return most if source.is_stream else min(math.floor(sum(sizes) * fraction), most)

    def stages(self, epoch):
        """Return the counts by source in each stage that an epoch touches."""
        stages = self._stages_of_parents(epoch)
        for counts, (name, source) in product(stages, self.case.parents.items()):
            for weights in source.options.get("partition_weights", {}).values():
                parts = {f"{name}/{part}": weight for part, weight in weights.items()}
                counts += shared_out(counts.pop(name, 0), parts)
        return stages

    def _stages_of_parents(self, epoch):
        case = self.case
        if not (size := case.options.get("epoch_size")):
            return [Counter({name: self.budget(name) for name in case.parents})]
        weights = {name: source.options["weight"] for name, source in case.parents.items()}
        by_start = {epoch * size: weights}
        for stage in case.options.get("schedule", []):
            start = stage.get("from_sample") or stage["from_epoch"] * size
            if start < (epoch + 1) * size:
                by_start[max(start, epoch * size)] = weights = weights | stage["weights"]
        bounds = pairwise([*by_start, (epoch + 1) * size])
        return [shared_out(end - begin, by_start[begin]) for begin, end in bounds]

    def counts(self, epoch):
        return sum(self.stages(epoch), Counter())

    def lengths_to_cut(self, epoch):
        """Return the lengths that are cut into global batches, each with a short last one."""
        if self.case.is_per_source:
            return flat(stage.values() for stage in self.stages(epoch))
        return [self.counts(epoch).total()]

    def batch_sizes(self, epoch, layout):
        """Return the sizes of an epoch's global batches, sorted."""
        whole = layout.ranks * layout.batch_size
        sizes = flat([whole] * (n // whole) + [n % whole] for n in self.lengths_to_cut(epoch))
        return sorted(size for size in sizes if size >= self.case.smallest_batch(layout))

    @cached_property
    def _figures(self):
        return self.case.module(Layout()).preview().to_dict()
