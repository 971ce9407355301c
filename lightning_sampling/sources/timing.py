"""Add up where the time for a run's batches goes."""

from collections import defaultdict
from collections.abc import Mapping

Stage = tuple[str, str]
"""A source's name, or "" for work on whole batches, and `read`, `transform` or `collate`."""


class ReadTimes:
    """The seconds that one run's batches have taken.

    Attributes:
        waited: How long the training loop has waited for its batches since it was last asked.
        by_stage: How long making them took, in this process or in its workers.
    """

    def __init__(self) -> None:
        self.waited, self.by_stage = 0.0, defaultdict[Stage, float](float)

    def add(self, by_stage: Mapping[Stage, float]) -> None:
        for stage, seconds in by_stage.items():
            self.by_stage[stage] += seconds

    def take_waited(self) -> float:
        waited, self.waited = self.waited, 0.0
        return waited

    def take_stages(self) -> dict[Stage, float]:
        taken = dict(self.by_stage)
        self.by_stage.clear()
        return taken
