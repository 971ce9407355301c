"""Fill the cache, and train nothing: `python -m lightning_sampling.prepare [overrides]`."""

import time

from omegaconf import DictConfig

from lightning_sampling.cache.folders import cache_root
from lightning_sampling.cache.shards import PreparationStep
from lightning_sampling.command import command, seed_and_create_data
from lightning_sampling.errors import escape_controls
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.mixture.opening import OpenSource


@command("prepare")
def main(config: DictConfig) -> None:
    started = time.monotonic()
    data = seed_and_create_data(config)
    data.prepare_data()
    mixture = core_of(data).mixture
    names = {source.where: name for name, source in mixture.config.sources.items()}
    lines = [
        (names.get(work.where, work.where), work.name, _describe_work(work))
        for work in mixture.work
    ]
    lines += [(name, "samples", _describe_sizes(opened)) for name, opened in mixture.opened.items()]
    lines.sort(key=lambda line: line[0])
    widths = [max(len(line[column]) for line in lines) for column in (0, 1)]
    for name, doing, result in lines:
        print(escape_controls(f"{name:{widths[0]}}  {doing:{widths[1]}}  {result}"))
    shards = _count_shards(sum(work.ran for work in mixture.work))
    seconds = time.monotonic() - started
    print(escape_controls(f"Ran {shards} in {seconds:,.1f} s. The cache is {cache_root()}."))


def _describe_work(work: PreparationStep) -> str:
    """Say how much of one preparation step had to run, and how much was in the cache."""
    if not work.ran:
        return "cached"
    text = f"{_count_shards(work.ran)} in {work.seconds:,.1f} s"
    return f"{text}, {work.found:,} cached" if work.found else text


def _describe_sizes(opened: OpenSource) -> str:
    """List a source's number of samples for each role, as in `train 8, val 2`."""
    sizes = []
    for role in ("train", "val", "test", "predict"):
        if role in opened.sources:
            size = opened.sources[role].size
            sizes.append(f"{role} streamed" if size is None else f"{role} {size:,}")
    return ", ".join(sizes) or "none"


def _count_shards(count: int) -> str:
    return "1 shard" if count == 1 else f"{count:,} shards"


if __name__ == "__main__":
    main()
