"""Measure the share of a run's time that goes to waiting for batches, and say what to set."""

import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass

from lightning_sampling.sources.timing import Stage

_LARGE_SHARE = 0.25
_LEAST_STEPS, _LEAST_WAITED_SECONDS = 10, 1.0
"""A shorter run, or a few slow batches, say little about what is to come."""
_FIXES = {
    "read": "Keep the data on a local disk, or store it in a form that is quicker to read",
    "transform": "Move what is not random from the transforms into map, whose results are cached",
    "collate": "Move the work on single rows from collate_fn into map, whose results are cached",
}


@dataclass
class _Steps:
    count: int = 0
    seconds: float = 0.0
    waited: float = 0.0

    def add(self, seconds: float, waited: float) -> None:
        self.count, self.seconds = self.count + 1, self.seconds + seconds
        self.waited += min(waited, seconds)

    @property
    def share(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0


class WaitMeter:
    """Times each step from the end of the one before it, so that a wait for the GPU counts too."""

    def __init__(self) -> None:
        self._unlogged, self._under_way = _Steps(), _Steps()
        self._has_advised = False
        self.start_epoch()

    def start_epoch(self) -> None:
        self._since, self._is_first_step = time.perf_counter(), True

    def restart_clock(self) -> None:
        """Leave the time since the last step, such as that of a validation, out of the next."""
        self._since = time.perf_counter()

    def end_step(self, waited: float) -> None:
        now = time.perf_counter()
        self._unlogged.add(now - self._since, waited)
        # An epoch's first batch waits for workers to start, which more of them would not help.
        if not self._is_first_step:
            self._under_way.add(now - self._since, waited)
        self._since, self._is_first_step = now, False

    def take_share(self) -> float:
        """Return the share of the time that went to waiting, since the last call."""
        steps, self._unlogged = self._unlogged, _Steps()
        return steps.share

    def advise_once(self, by_stage: Mapping[Stage, float], workers: int) -> str | None:
        """Return what takes the time and what to set, the first time that the wait is large."""
        steps = self._under_way
        if self._has_advised or steps.waited < _LEAST_WAITED_SECONDS or steps.count < _LEAST_STEPS:
            return None
        if steps.share < _LARGE_SHARE or not by_stage:
            return None
        self._has_advised = True
        (source, stage), seconds = max(by_stage.items(), key=lambda item: item[1])
        total, cores = sum(by_stage.values()), os.cpu_count() or 1
        fix = _FIXES[stage]
        if workers < cores:
            needed = math.ceil(total / max(steps.seconds - steps.waited, 1e-9))
            count = min(max(needed, workers + 1), cores)
            fix = f"Set num_workers: {count}. Or {fix[0].lower()}{fix[1:]}"
        work = f"the {stage} stage of sources.{source}" if source else f"the {stage} stage"
        return (
            f"Training waits for data {steps.share:.0%} of the time. Of the time that making a "
            f"batch takes, {seconds / total:.0%} goes to {work}. {fix}."
        )
