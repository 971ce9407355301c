"""Keep excluded, duplicate and bad rows out of a batch without moving any other sample.

A row is barred at a draw if it is excluded, if it is a duplicate of a held-out row, if it is found
to have no label, or if it has failed at that draw. In a packed sample the barred documents become
padding. A sample that has nothing left to train on is lost, and its source offers candidates until
one is not lost. The outcome depends only on which rows are barred, so the rank can work out what a
worker gave, and a lookup what a past step held.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from lightning_sampling.cache.failures import BadRow, Failure, attempt
from lightning_sampling.errors import SamplingError
from lightning_sampling.order.integers import Ints, ints
from lightning_sampling.sources.source import Entries, Flags, RowId, Samples, Source

ROW_BITS = 40
"""An excluded row of a stream is one integer, with its shard above this many bits."""

HasFailed = Callable[[RowId, int], bool]
"""A function that says whether a row has failed at a draw."""


def exclusion_keys(shards: Ints, rows: Ints) -> Ints:
    """Return the integers by which `Source.excluded` lists rows. A sized row's is its number."""
    return ints((np.maximum(shards, 0) << ROW_BITS) + rows)


def avoid_barred_rows(
    source: Source, samples: Samples, failures: Iterable[Failure] | None = ()
) -> Samples:
    """Return the samples with padding and replacements for their barred rows.

    `failures` are those that reading these samples met. If it is None, as in a lookup, the
    source's log of bad rows says which rows failed.
    """
    failures = None if failures is None else list(failures)
    has_failed = _failure_test(source, samples.request.epoch, failures)
    if has_failed is None and not source.has_barred_rows:
        return samples

    def find_padding(candidates: Samples) -> tuple[Flags, dict[int, Entries]]:
        return _find_padding(candidates, source, has_failed)

    lost, padded = find_padding(samples)
    if lost.any():
        found = samples.with_replacements(lost, lambda candidates: ~find_padding(candidates)[0])
        if found is None:
            last_failure = f"\n{failures[-1].message}" if failures else ""
            hint = " If they repeat held-out rows, set duplicates: keep." if source.held_out else ""
            raise SamplingError(
                f"{source.where}: has no row left to replace those that are excluded or bad. Mend "
                f"them, or exclude fewer.{hint}{last_failure}"
            )
        replaced = frozenset(samples.request.draws[lost].tolist())
        return replace(found, replaced=replaced, padded=find_padding(found)[1])
    return replace(samples, padded=padded) if padded else samples


def find_bad_rows(
    sample: Samples, failure: BadRow, load: Callable[[Samples], Any]
) -> dict[RowId, BadRow]:
    """Return the rows that are to blame for a sample's failure, each with its own error.

    Each document of a packed sample is tried alone, with the others as padding. If none of them
    fails alone, all are to blame.
    """
    (draw,) = sample.request.draws.tolist()
    (all_rows,) = sample.row_ids().by_sample()
    suspects = dict.fromkeys(sample.given_row_ids().by_sample()[0], failure)
    if len(suspects) == 1:
        return suspects
    bad_rows = {}
    for suspect in suspects:
        others = frozenset(entry for entry, row in enumerate(all_rows) if row != suspect)
        if isinstance(value := load(replace(sample, padded={draw: others})), BadRow):
            bad_rows[suspect] = value
    return bad_rows or suspects


def _failure_test(source: Source, epoch: int, failures: list[Failure] | None) -> HasFailed | None:
    """Return a test for rows that have failed, or None if no row has."""
    if failures is None:
        if not source.bad_rows.log.failed_draws:
            return None
        return lambda row_id, draw: source.bad_rows.fails_at(row_id, (epoch, draw))
    failed = {((failure.shard, failure.row), failure.draw) for failure in failures}
    return (lambda row_id, draw: (row_id, draw) in failed) if failed else None


def _find_padding(
    samples: Samples, source: Source, has_failed: HasFailed | None
) -> tuple[Flags, dict[int, Entries]]:
    """Return which samples are lost, and by draw the barred documents of the others."""
    shards, rows, counts = samples.row_ids()
    keys, draws = exclusion_keys(ints(shards), ints(rows)), samples.request.draws
    is_barred = source.excluded.searchsorted(keys) < source.excluded.searchsorted(keys, "right")
    if source.held_out:
        is_barred |= samples.find_duplicates(source.held_out)
    if has_failed:
        row_ids = zip(shards, rows, strict=True)
        is_barred |= np.fromiter(map(has_failed, row_ids, draws.repeat(counts).tolist()), bool)
    if source.replaces_unlabelled:
        is_barred |= samples.find_unlabelled().repeat(counts)
    if len(rows) == len(counts):
        return is_barred, {}
    lost, padded = np.zeros(len(counts), bool), dict[int, Entries]()
    for index, (begin, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        entries = frozenset(is_barred[begin:end].nonzero()[0].tolist())
        if len(entries) == end - begin:
            lost[index] = True
        elif entries:
            padded[int(draws[index])] = entries
            # A batch of samples without labels would have a mean loss of NaN. A sample that fails
            # to load is not lost yet, since loading it again will find its bad row.
            rest = replace(samples.only([index]), padded=padded)
            lost[index] = not attempt(type(rest).has_label, rest)
    return lost, padded
