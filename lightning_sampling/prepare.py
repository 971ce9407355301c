"""Fill the cache, and train nothing: `python -m lightning_sampling.prepare [overrides]`."""

import time

from omegaconf import DictConfig

from lightning_sampling.cli.command import command, seed_and_create_data
from lightning_sampling.errors import printable
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.mixture.opening import Opened
from lightning_sampling.storage.cache import cache_root
from lightning_sampling.storage.parts import Work


@command("prepare")
def main(config: DictConfig) -> None:
    started = time.monotonic()
    data = seed_and_create_data(config)
    data.prepare_data()
    mixture = core_of(data).mixture
    lines = [
        (work.where.removeprefix("sources."), work.doing, _describe_work(work))
        for work in mixture.work
    ]
    lines += [(name, "samples", _describe_sizes(opened)) for name, opened in mixture.opened.items()]
    lines.sort(key=lambda line: line[0])
    widths = [max(len(line[column]) for line in lines) for column in (0, 1)]
    for name, doing, result in lines:
        print(printable(f"{name:{widths[0]}}  {doing:{widths[1]}}  {result}"))
    parts = _count_parts(sum(work.ran for work in mixture.work))
    seconds = time.monotonic() - started
    print(printable(f"Ran {parts} in {seconds:,.1f} s. The cache is {cache_root()}."))


def _describe_work(work: Work) -> str:
    """Say how much of one preparation step had to run, and how much was in the cache."""
    if not work.ran:
        return "cached"
    text = f"{_count_parts(work.ran)} in {work.seconds:,.1f} s"
    return f"{text}, {work.found:,} cached" if work.found else text


def _describe_sizes(opened: Opened) -> str:
    """List a source's number of samples for each role, as in `train 8, val 2`."""
    sizes = []
    for role in ("train", "val", "test", "predict"):
        if role in opened.sources:
            size = opened.sources[role].size
            sizes.append(f"{role} streamed" if size is None else f"{role} {size:,}")
    return ", ".join(sizes) or "none"


def _count_parts(count: int) -> str:
    return "1 part" if count == 1 else f"{count:,} parts"


if __name__ == "__main__":
    main()
