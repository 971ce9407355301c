"""Keep a checkpoint's held-out rows out of training when they turn up in another split."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from lightning_sampling.mixture.matching import MOST_SEARCHED_ROWS, find_rows
from lightning_sampling.mixture.record import DataRecord, DigestRule
from lightning_sampling.mixture.training_split import TrainingSplit
from lightning_sampling.mixture.training_stream import TrainingStream
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.order.integers import Keys, ints


def withhold_moved_rows(saved: DataRecord, uses: Sequence[UsedSplit]) -> None:
    """Keep out of training what the checkpoint kept out, and held-out rows that have moved in."""
    changed = []
    for use in uses:
        if isinstance(use, TrainingSplit | TrainingStream) and use.is_trained:
            if use.match and not use.match.change:
                # Both number those rows alike, unless one is a stream and the other is not.
                if (use.match.saved.size is None) == (use.split.size is None):
                    use.withhold(use.match.saved.withheld)
            elif isinstance(use, TrainingSplit) and not use.builder.keeps_release_rules:
                changed.append(use)
    if not (changed and saved.sources):
        return
    lost = list(_list_lost_rows(saved, uses))
    for use in (use for use in changed if use.split.size <= MOST_SEARCHED_ROWS):
        by_rule = defaultdict(list)
        for owner, rule, digests in lost:
            if owner is not use and len(digests) and (adapted := use.content.adapt(rule)):
                by_rule[adapted].append(digests)
        for rule, parts in by_rule.items():
            numbers = find_rows(use.content, rule, np.concatenate(parts), use.split.size, ints([]))
            use.withhold(np.unique(numbers[numbers >= 0]))


def _list_lost_rows(
    saved: DataRecord, uses: Sequence[UsedSplit]
) -> Iterator[tuple[UsedSplit | None, DigestRule, Keys]]:
    """Yield each split, its digest rule, and the digests of the held-out rows that it has lost."""
    for use in uses:
        for role in use.held_out:
            if use.match and role in use.match.saved.roles:
                found, rows = use.match.find(role), use.match.saved.roles[role]
                digests = found.lost if found else np.append(rows.digests, rows.lost)
                yield use, use.match.saved.digest_rule, digests
    present = {use.recall.saved_name for use in uses}
    for source in (source for name, source in saved.sources.items() if name not in present):
        for split in source.splits.values():
            yield None, split.digest_rule, split.held_out_digests
