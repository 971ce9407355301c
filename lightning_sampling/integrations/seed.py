"""Reads the seed that `seed_everything` has set. With several ranks, rank 0's seed counts."""

import os

from lightning.pytorch import Trainer

from lightning_sampling.errors import SamplingError
from lightning_sampling.rank_store import is_distributed
from lightning_sampling.state.ranks import gather, share_from_first_rank


class GlobalSeed:
    """Finds the seed for a module whose `seed` option is unset or `global`.

    Args:
        is_required: Whether it is an error that no seed was set. Otherwise the seed is then 0.
    """

    def __init__(self, is_required: bool) -> None:
        self._is_required = is_required
        self._last_seen: str | None = None
        self._is_shared = False

    def read_own(self) -> int:
        """Return this rank's seed."""
        return self._parse(self._read())

    def read_shared(self, trainer: Trainer) -> int:
        """Return rank 0's seed. Every rank of the Trainer must call this."""
        self._is_shared, own = True, self._read()
        # Our own group waits longer for a rank that prepares data. XLA has no process group.
        return self._parse(gather(own)[0] if is_distributed() else trainer.strategy.broadcast(own))

    def read_if_changed(self) -> int | None:
        """Return this rank's seed if `seed_everything` has set another since the last call."""
        before = self._last_seen
        return None if self._read() in (before, None) else self.read_own()

    def read_shared_once(self) -> int | None:
        """Return rank 0's seed at the first call, and None once the ranks have agreed on it.

        In a plain loop, a rank may make further loaders alone, and must not wait for another then.
        """
        if self._is_shared:
            return None
        seed = self._parse(share_from_first_rank("seed", self._read() or ""))
        self._is_shared = True
        return seed

    def _read(self) -> str | None:
        self._last_seen = os.environ.get("PL_GLOBAL_SEED")
        return self._last_seen

    def _parse(self, text: str | None) -> int:
        if not text and self._is_required:
            raise SamplingError(
                "seed: 'global' takes the seed of seed_everything, which has not been called. Call "
                "it before the data is used, or give a number."
            )
        return int(text or 0)
