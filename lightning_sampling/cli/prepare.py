"""Fill the cache for a config."""

from hydra.utils import instantiate
from lightning.pytorch import seed_everything
from omegaconf import DictConfig

from lightning_sampling.cli.command import command


@command("prepare")
def main(config: DictConfig) -> None:
    seed_everything(config.seed, verbose=False)
    instantiate(config.data).prepare_data()
