"""Train a model on a mixture: `python -m lightning_sampling.train [overrides]`."""

from lightning_sampling.cli.train import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
