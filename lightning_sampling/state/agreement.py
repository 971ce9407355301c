"""Check that every rank makes the same call, such as `reweight`, at the same batch.

A collective will not do. A rank that has not made the call may only be late. Or it may have gone on
without it, and be waiting for this rank in the model's next collective. So after a timeout this
rank goes on too, and checks again some batches later. By then a late rank has made its call.
"""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch.distributed as dist

from lightning_sampling.errors import SamplingError, describe_cause
from lightning_sampling.order.integers import make_key
from lightning_sampling.rank_store import RankStore, is_distributed

T = TypeVar("T")

_VOTE_TIMEOUT = 30.0
"""The seconds to wait for the other ranks, at the call and again at the later check."""
_NO_CONFLICT = "-"


@dataclass
class _Vote:
    """One call, for which each rank says what it is about to do."""

    store: RankStore
    method: str
    batches_until_recheck: int

    def cast(self, description: str) -> None:
        digest = f"{make_key(description):x}"
        statement = f"{dist.get_rank()} has {textwrap.shorten(description, 300)}"
        if (first := self.store.set_default("first", f"{digest} {statement}")) is None:
            return  # A vote that could not be compared must not count.
        first_digest, first_statement = first.split(" ", 1)
        conflict = f"Rank {first_statement}, and rank {statement}"
        if digest == first_digest or self.store.set_default("conflict", conflict):
            self.store.arrive()

    def confirm(self) -> bool:
        """Wait for the other ranks, and return whether all have voted. Raise if they differ."""
        if not self.store.wait_for_all(_VOTE_TIMEOUT):
            return False
        conflict = self.store.set_default("conflict", _NO_CONFLICT)
        if conflict not in (_NO_CONFLICT, None):
            raise SamplingError(
                f"{self.method}: the ranks disagree. {conflict}. Make the same call at the same "
                "batch on every rank: reduce or broadcast what the weights are made from."
            )
        return conflict is not None


unconfirmed_votes: list[_Vote] = []
"""The votes that a rank was missing from, oldest first."""


def agree_on_change(method: str, work: Callable[[], tuple[T, str]], batches: int) -> T:
    """Prepare a change, check that all ranks have prepared the same one, and return it.

    Args:
        method: The name of the method that the user has called.
        work: Returns the change, and a description that must be equal on all ranks.
        batches: A number of batches within which all ranks are sure to pass a collective.
    """
    if not is_distributed():
        return work()[0]
    vote = _Vote(RankStore.open("changes", _VOTE_TIMEOUT), method, batches)
    try:
        change, description = work()
    except Exception as error:
        vote.cast(f"an error ({describe_cause(error)})")
        raise
    vote.cast(description)
    if not vote.confirm():
        unconfirmed_votes.append(vote)
    return change


def count_unconfirmed_batch() -> None:
    """Count a batch that is yielded while a vote is unconfirmed, and recheck the vote when due."""
    vote = unconfirmed_votes[0]
    vote.batches_until_recheck -= 1
    if vote.batches_until_recheck < 0:
        _recheck(vote)


def confirm_votes_of(method: str) -> None:
    """Recheck a method's votes before a collective, which would hang unless all have called."""
    for vote in [vote for vote in unconfirmed_votes if vote.method == method]:
        _recheck(vote)


def _recheck(vote: _Vote) -> None:
    unconfirmed_votes.remove(vote)
    if not vote.confirm():
        raise SamplingError(
            f"{vote.method}: was called on rank {dist.get_rank()} but not on all, so the ranks "
            "have different orders. Call it on every rank, and resume from before the call."
        )
