"""The shares that a run has had and will have, stage by stage."""

from typing import Any

from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.plan.history import History


def stages_of(
    plan: TrainingPlan, history: History, most: int
) -> tuple[list[dict[str, Any]], list[str]]:
    """And notes. Of more than `most` changes, that many are taken, evenly up to the last."""
    changes, stages = len(history.changes), []
    taken = sorted({0, *(-(-changes * number // most) for number in range(1, most + 1))})
    for count in taken:
        course = plan.course_after(history, count)
        schedule, end = course.schedule, history.changes[count].point if count < changes else None
        for number, (epoch, position) in enumerate(schedule.starts):
            if end is None or (epoch, position) < end:
                counts = dict(zip(course.terms.sources, schedule.counts(number), strict=True))
                stages.append({
                    "from_sample": schedule.first_sample(epoch) + position,
                    "epoch": epoch,
                    "position": position,
                    "counts": dict.fromkeys(plan.mixture.names, 0) | counts,
                })  # fmt: skip
    note = (
        f"The run has had {changes:,} changes. The stages are those of {len(taken) - 1:,} of them."
    )
    return stages, [note] * (changes > most)
