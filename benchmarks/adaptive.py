"""The validation loss of `experiment=adaptive`, beside the same run with fixed weights."""

import contextlib
import io
import statistics

from hydra import compose, initialize_config_dir
from hydra.utils import instantiate
from lightning.pytorch import seed_everything

from lightning_sampling.command import CONF

SEEDS = 0, 1, 2
MIXINGS = {"fixed": ["~trainer.callbacks"], "adaptive": []}
LOSSES = "code", "prose", "noise", "overall"


def trained(seed: int, overrides: list[str]) -> tuple[list[float], dict[str, float]]:
    """The last validation losses, and the last shares."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        config = compose("config", ["experiment=adaptive", f"data.seed={seed}", *overrides])
    seed_everything(seed, verbose=False)
    data, model = instantiate(config.data), instantiate(config.model)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = instantiate(config.trainer, default_root_dir=None, **quiet)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.fit(model, datamodule=data)
    return [float(trainer.callback_metrics[f"val_loss/{name}"]) for name in LOSSES], data.weights


def main() -> None:
    rows = [["weights", "seed", *LOSSES, "last shares of code, prose, noise"]]
    for mixing, overrides in MIXINGS.items():
        runs = [trained(seed, overrides) for seed in SEEDS]
        for seed, (losses, shares) in zip(SEEDS, runs, strict=True):
            last = ", ".join(f"{shares[name]:.0%}" for name in LOSSES[:-1])
            rows.append([mixing, str(seed), *(f"{loss:.3f}" for loss in losses), last])
        means = map(statistics.mean, zip(*(losses for losses, _ in runs), strict=True))
        rows.append([mixing, "mean", *(f"**{mean:.3f}**" for mean in means), ""])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    print(lines[0], "|---" * len(rows[0]) + "|", *lines[1:], sep="\n")


if __name__ == "__main__":
    main()
