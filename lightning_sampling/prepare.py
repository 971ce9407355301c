"""Fill the cache, and train nothing: `python -m lightning_sampling.prepare [overrides]`."""

from lightning_sampling.cli.prepare import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
