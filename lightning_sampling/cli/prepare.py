"""Fill the cache for a config, and say what that took."""

import time

from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig

from lightning_sampling.cli.command import command
from lightning_sampling.errors import printable
from lightning_sampling.integrations.datamodule import core_of
from lightning_sampling.storage.cache import cache_root
from lightning_sampling.storage.parts import Work


@command("prepare")
def main(config: DictConfig) -> None:
    seed_everything(config.seed, verbose=False)
    began, data = time.monotonic(), instantiate(config.data)
    data.prepare_data()
    mixture = core_of(data).mixture
    lines = [
        (work.where.removeprefix("sources."), work.doing, _parts(work)) for work in mixture.work
    ]
    for name, opened in mixture.opened.items():
        roles = filter(opened.sources.__contains__, ("train", "val", "test", "predict"))
        sizes = (f"{role} {_samples(opened.sources[role].size)}" for role in roles)
        lines.append((name, "samples", ", ".join(sizes) or "none"))
    lines.sort(key=lambda line: line[0])
    widths = [max(len(line[column]) for line in lines) for column in (0, 1)]
    for name, doing, result in lines:
        print(printable(f"{name:{widths[0]}}  {doing:{widths[1]}}  {result}"))
    ran, seconds = sum(work.ran for work in mixture.work), time.monotonic() - began
    print(printable(f"Ran {_count(ran)} in {seconds:,.1f} s. The cache is {cache_root()}."))


def _parts(work: Work) -> str:
    if not work.ran:
        return "cached"
    return f"{_count(work.ran)} in {work.seconds:,.1f} s" + f", {work.found:,} cached" * (
        work.found > 0
    )


def _count(parts: int) -> str:
    return f"{parts:,} part{'s' * (parts != 1)}"


def _samples(size: int | None) -> str:
    return "streamed" if size is None else f"{size:,}"
