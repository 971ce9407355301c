"""Find the seed that `seed_everything` has set. Of several ranks, the first one's counts."""

import os

from lightning.pytorch import Trainer

from lightning_sampling.checkpoint.ranks import from_first_rank, gather, is_distributed
from lightning_sampling.errors import SamplingError


class GlobalSeed:
    """The seed of a module whose `seed` is unset, or is `global` and so insists on one."""

    def __init__(self, is_required: bool) -> None:
        self._is_required = is_required
        self._last_seen: str | None = None
        self._is_shared = False

    def of_this_rank(self) -> int:
        return self._number(self._read())

    def of_all_ranks(self, trainer: Trainer) -> int:
        """Return rank 0's seed. Every rank of the Trainer must call this."""
        self._is_shared, own = True, self._read()
        # Our own group waits longer for a rank that prepares data. XLA has no process group.
        return self._number(gather(own)[0] if is_distributed() else trainer.strategy.broadcast(own))

    def if_changed(self) -> int | None:
        """Return this rank's seed if `seed_everything` has set another since the last call."""
        before = self._last_seen
        return None if self._read() in (before, None) else self.of_this_rank()

    def of_first_rank_once(self) -> int | None:
        """Return rank 0's seed at the first call, and None once the ranks have agreed on it.

        In a plain loop, a rank may make further loaders alone, and must not wait for another then.
        """
        if self._is_shared:
            return None
        seed, self._is_shared = self._number(from_first_rank("seed", self._read() or "")), True
        return seed

    def _read(self) -> str | None:
        self._last_seen = os.environ.get("PL_GLOBAL_SEED")
        return self._last_seen

    def _number(self, text: str | None) -> int:
        if not text and self._is_required:
            raise SamplingError(
                "seed: 'global' takes the seed of seed_everything, which has not been called. Call "
                "it before the data is used, or give a number."
            )
        return int(text or 0)
