"""Show what a config would train on: `python -m lightning_sampling.preview [overrides]`."""

from lightning_sampling.cli.preview import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
