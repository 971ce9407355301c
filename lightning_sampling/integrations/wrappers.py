"""Keeps a loader in step with the Trainer when a wrapper between them reads ahead.

XLA's loader reads ahead, in a thread that starts before the epoch is set, and so may a wrapper from
a subclass's `train_dataloader`. We wrap such a wrapper in turn. It then starts late, and a batch
counts as yielded only when the Trainer takes it:

    Trainer <- _FollowedWrapper <- the wrapper that reads ahead <- SamplingLoader
"""

from collections.abc import Callable, Iterator, Sized
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.loader.loader import ReadAheadQueue, SamplingLoader
from lightning_sampling.loader.samplers import StepSampler, TrainingSampler

_MAX_WRAPPER_DEPTH = 3


def follow_wrappers(trainer: Trainer) -> None:
    """Have the Trainer follow any wrapper that a hook or its strategy puts around our loaders."""
    strategy = trainer.strategy
    if not isinstance(strategy.process_dataloader, _ProcessAndFollow):
        strategy.process_dataloader = _ProcessAndFollow(strategy.process_dataloader)  # type: ignore[method-assign]
    internals.transform_hook_loaders(trainer, _delay_wrappers)


def sampler_of(loader: Any) -> StepSampler | None:
    """Return the sampler of one of our loaders, or of a wrapper that is followed step by step."""
    if isinstance(loader, _FollowedWrapper):
        return loader.sampler
    return loader.step_sampler if isinstance(loader, SamplingLoader) else None


def training_samplers(trainer: Trainer) -> list[TrainingSampler]:
    """Return the `TrainingSampler` of each of a Trainer's training loaders that has one."""
    samplers = map(sampler_of, internals.train_loaders(trainer))
    return [sampler for sampler in samplers if isinstance(sampler, TrainingSampler)]


def loaders_in(value: Any, depth: int = _MAX_WRAPPER_DEPTH) -> set[SamplingLoader]:
    """Return our loaders that an iterable is, or holds in its attributes."""
    if isinstance(value, SamplingLoader):
        return {value}
    found: set[SamplingLoader] = set()
    if depth and hasattr(type(value), "__iter__"):
        for attribute in getattr(value, "__dict__", {}).values():
            found |= loaders_in(attribute, depth - 1)
    return found


def _delay_wrappers(value: Any) -> Any:
    """Return what a loader hook gave, with each wrapper of our loaders in a `_DelayedWrapper`."""
    if type(value) is dict:
        return {key: _delay_wrappers(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_delay_wrappers, value))
    if hasattr(type(value), "flattened"):  # It is the CombinedLoader of either namespace.
        value.flattened = _delay_wrappers(value.flattened)
        return value
    if isinstance(value, DataLoader | _FollowedWrapper | _DelayedWrapper):
        return value
    return _DelayedWrapper(value) if loaders_in(value) else value


class _DelayedWrapper:
    """Starts a wrapper at its first batch, and not when `iter` is called.

    Lightning calls `iter` just to see that it can. A thread that started then would go on taking
    batches beside the real iteration.
    """

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapper"), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.wrapper


class _ProcessAndFollow:
    """Replaces a strategy's `process_dataloader`, and follows the wrapper that comes out of it."""

    def __init__(self, process: Callable[[Any], Any]) -> None:
        self._process = process

    def __call__(self, dataloader: Any) -> Any:
        """Process a loader, and wrap the result so that its batches can be counted."""
        if isinstance(dataloader, _FollowedWrapper):
            return dataloader
        if isinstance(dataloader, _DelayedWrapper):
            dataloader = dataloader.wrapper
        processed, loaders = self._process(dataloader), loaders_in(dataloader)
        if not loaders or isinstance(processed, SamplingLoader):
            return processed
        loader, *others = loaders
        # A wrapper of another length does not have one batch for each of ours.
        if not others and isinstance(processed, Sized) and len(processed) == len(loader):
            return _FollowedWrapper(processed, loader)
        samplers = [each.step_sampler for each in loaders]
        if training := [each for each in samplers if isinstance(each, TrainingSampler)]:
            problem = (
                f"train_dataloader: {type(processed).__name__} cannot be followed step by step"
            )
            fix = "Have it wrap one loader, with the same __len__ and a batch for each of ours."
            if any(sampler.has_streams for sampler in training):
                raise SamplingError(f"{problem}, so a stream could repeat or skip rows. {fix}")
            warn(
                f"{problem}, so data.origin may be another batch's, and a resume is refused. {fix}"
            )
        return processed


class _FollowedWrapper:
    """Yields a wrapper's batches, and records each with our loader only as the Trainer takes it."""

    def __init__(self, wrapper: Any, loader: SamplingLoader) -> None:
        self._wrapper, self._loader, self.sampler = wrapper, loader, loader.step_sampler
        if isinstance(self.sampler, TrainingSampler):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapper"), name)

    def __len__(self) -> int:
        return len(self._wrapper)

    def __iter__(self) -> Iterator[Any]:
        queue = ReadAheadQueue()
        while True:
            self._loader.read_ahead = queue
            queue.unrecorded.clear()
            for batch in self._wrapper:
                if queue.is_stale():
                    continue  # Batches from before a change are drained, so that the wrapper ends.
                if queue.unrecorded:
                    queue.unrecorded.popleft()()
                yield batch
            if not queue.is_stale():
                return
