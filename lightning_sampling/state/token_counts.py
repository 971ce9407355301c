"""Refuse a resume under another packing where a count in tokens would silently go wrong.

Such a count becomes one of samples by the samples' present length. That is right only for a part of
the run that has no samples of another length. To convert the rest anew would change the run's
steps, on which its learning rate and its `from_step` stages are planned, so the user has to choose.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lightning_sampling.errors import SamplingError
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.state.position import Position


def check_token_counts(
    state: Mapping[str, Any], plan: TrainingPlan, position: Position
) -> Position:
    """Check the counts at the position where a run goes on, and note there if it is repacked."""
    mixture, cursor, timeline = plan.mixture, position.cursor, position.timeline
    given = plan.order_since_change(cursor).schedule.first_sample(cursor.epoch) + cursor.position
    if given and _has_other_lengths(state, mixture):
        timeline = replace(timeline, is_repacked=True)
        counts = mixture.given_config.counts_in_tokens
        for where in counts if cursor.position else ():
            if not where.endswith("from_sample"):
                raise SamplingError(
                    f"{where}: is in tokens, but the epoch under way would keep its number of "
                    "samples, which now have another length. Set on_mismatch: next_epoch to start "
                    "an epoch with that many tokens, or give the count in samples."
                )
    saved_starts = dict(state.get("token_stages", ()))
    for where, (tokens, start) in mixture.token_stages.items() if timeline.is_repacked else ():
        if max(start, saved_starts.get(tokens, 0)) > given:
            raise SamplingError(
                f"{where}.from_sample: {tokens:,} tokens cannot be placed in a run that has had "
                "samples of another length. Give it as from_step, or in samples, of which the run "
                f"has had {given:,}."
            )
    return replace(position, timeline=timeline)


def _has_other_lengths(state: Mapping[str, Any], mixture: Mixture) -> bool:
    before, now = state["mixture"]["lm"], mixture.settings["lm"]
    return bool(before and now) and any(before[k] != now[k] for k in ("max_length", "packing"))
