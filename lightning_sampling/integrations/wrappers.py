"""Keep a loader in step with the Trainer when something between them reads ahead.

XLA's loader does, in a thread that starts before the epoch is set. So the wrapper is wrapped in
turn. It is then started late, and a batch counts as handed out only when the Trainer takes it.
"""

from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_sampling.errors import warn
from lightning_sampling.integrations.lightning_internals import loader_sources
from lightning_sampling.loading.loader import Relay, SamplingLoader
from lightning_sampling.loading.samplers import StepSampler, TrainingSampler

_MOST_WRAPPERS = 3


def follow_wrappers(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if not isinstance(strategy.process_dataloader, _Process):
        strategy.process_dataloader = _Process(strategy.process_dataloader)  # type: ignore[method-assign]
    for source in loader_sources(trainer):
        source.dataloader = partial(_from_hook, source)


def _from_hook(source: Any) -> Any:
    return _unstarted(type(source).dataloader(source))


def _unstarted(value: Any) -> Any:
    if type(value) is dict:
        return {key: _unstarted(held) for key, held in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_unstarted, value))
    if hasattr(type(value), "flattened"):  # The CombinedLoader of either namespace.
        value.flattened = _unstarted(value.flattened)
    elif not isinstance(value, DataLoader | _InStep | _Unstarted):
        return _Unstarted(value) if set(loaders_in(value)) else value
    return value


class _Unstarted:
    """Lightning calls `iter` just to see that it can, and a thread that started then would go on
    handing out batches beside the real iteration."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper = wrapper

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapper"), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self.wrapper


class _Process:
    def __init__(self, process: Callable[[Any], Any]) -> None:
        self._process = process

    def __call__(self, dataloader: Any) -> Any:
        if isinstance(dataloader, _InStep):
            return dataloader
        if isinstance(dataloader, _Unstarted):
            dataloader = dataloader.wrapper
        processed, loaders = self._process(dataloader), set(loaders_in(dataloader))
        if not loaders or isinstance(processed, SamplingLoader):
            return processed
        loader, *others = loaders
        # With another length, its batches are not ours one for one.
        if not others and isinstance(processed, Sized) and len(processed) == len(loader):
            return _InStep(processed, loader)
        if any(isinstance(each.steps, TrainingSampler) for each in loaders):
            warn(
                f"train_dataloader: {type(processed).__name__} cannot be followed step by step, so "
                "data.origin may be another batch's, a stream may repeat or skip rows, and a "
                "resume is refused. Have it wrap one loader, with the same __len__ and a batch for "
                "each of ours."
            )
        return processed


class _InStep:
    def __init__(self, wrapper: Any, loader: SamplingLoader) -> None:
        self._wrapper, self._loader, self.sampler = wrapper, loader, loader.steps
        if isinstance(loader.steps, TrainingSampler):
            self.state_dict, self.load_state_dict = loader.state_dict, loader.load_state_dict

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_wrapper"), name)

    def __len__(self) -> int:
        return len(self._wrapper)

    def __iter__(self) -> Iterator[Any]:
        relay = Relay()
        while True:
            self._loader.relay = relay
            relay.waiting.clear()
            for batch in self._wrapper:
                # What was read ahead of an amendment is drained, so that the wrapper ends.
                if not relay.is_stale:
                    if relay.waiting:
                        relay.waiting.popleft()()
                    yield batch
            if not relay.is_stale:
                return


def sampler_of(loader: Any) -> StepSampler | None:
    """Return the sampler of one of our loaders, or of a wrapper that is followed step by step."""
    if isinstance(loader, _InStep):
        return loader.sampler
    return loader.steps if isinstance(loader, SamplingLoader) else None


def loaders_in(value: Any, depth: int = _MOST_WRAPPERS) -> Iterator[SamplingLoader]:
    """Give our loaders among an iterable and its attributes."""
    if isinstance(value, SamplingLoader):
        yield value
    elif depth and hasattr(type(value), "__iter__"):
        for held in getattr(value, "__dict__", {}).values():
            yield from loaders_in(held, depth - 1)
