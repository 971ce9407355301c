"""Lightning's hooks, wired to the mixture and its loaders."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch import LightningDataModule, Trainer

from lightning_sampling.config.module import parse
from lightning_sampling.config.options import Options
from lightning_sampling.errors import SamplingError
from lightning_sampling.loading.batch_size import BatchSize
from lightning_sampling.loading.factory import Loaders, on_all_ranks
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.origin import LatestOrigin, Origin
from lightning_sampling.loading.ranks import is_distributed
from lightning_sampling.loading.resume import ExactResume
from lightning_sampling.loading.state import check_format
from lightning_sampling.loading.training import TrainingSampler
from lightning_sampling.loading.varlen import Varlen
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.report.announce import Announce
from lightning_sampling.report.preview import Preview, make_preview
from lightning_sampling.report.samples import ShownSamples, show_samples


class SamplingDataModule(LightningDataModule):
    """Mixes named sources, samples each anew every epoch, shards by itself and resumes exactly.

    >>> data = SamplingDataModule(
    ...     sources={"big": {"dataset": range(1000), "fraction": 0.1}, "small": range(20)},
    ...     batch_size=8,
    ... )
    >>> data.preview().counts
    {'big': 100, 'small': 20}

    The constructor checks the options and reads nothing. docs/options.md describes each one.
    """

    def __init__(
        self,
        sources: Mapping[str, Any] | None = None,
        batch_size: int = 1,
        *,
        eval_batch_size: int | None = None,
        seed: int = 0,
        split_seed: int = 0,
        shuffle: bool = True,
        epoch_size: int | None = None,
        temperature: float | None = None,
        schedule: Sequence[Mapping[str, Any]] | None = None,
        weigh_by: str = "samples",
        batching: str = "mixed",
        drop_last: bool = False,
        eval_loaders: str = "combined",
        on_mismatch: str = "error",
        lm: Mapping[str, Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | str | Mapping[str, Any] | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool | None = None,
        prefetch_factor: int | None = None,
        **unknown: Any,
    ) -> None:
        given = {
            key: own for key, own in locals().items() if key not in ("self", "unknown", "__class__")
        }
        super().__init__()
        self._config = parse(given | unknown)
        # Read whenever a loader is made, because the Tuner sets them.
        self.batch_size = self._config.batch_size
        self.eval_batch_size = self._config.eval_batch_size
        self._opened: Loaders | None = None
        self._failure: Exception | None = None
        self._latest = LatestOrigin()
        self._loaded: Mapping[str, Any] | None = None
        self._is_moved_by_hand = False
        self._sampler: TrainingSampler | None = None

    @property
    def source_names(self) -> list[str]:
        """The sources' names, sorted."""
        return list(self._config.sources)

    @property
    def origin(self) -> Origin:
        """Of the batch most recently handed out on this rank: inside a `*_step`, that step's."""
        return self._latest.get()

    def origin_at(self, epoch: int, batch_idx: int, world_size: int = 1) -> Origin:
        """Of a whole global training batch, rank by rank. No row is read."""
        cursor, layout = Cursor(_whole("epoch", epoch)), self._layout(world_size)
        if self._sampler and self._sampler.layout == layout:
            # After a resume with another global batch, steps are cut from where it went on.
            resumed = self._sampler.resumed_at
            cursor = resumed if resumed.epoch == cursor.epoch else cursor
        return self._loaders.origin_at(layout, cursor, _whole("batch_idx", batch_idx))

    def preview(self, epoch: int = 0, world_size: int = 1) -> Preview:
        """What an epoch will hold, and what is left out. It prints as a table."""
        position = self._sampler.position if self._sampler else None
        layout = self._layout(world_size)
        return make_preview(self._loaders.feeds, layout, _whole("epoch", epoch), position)

    def show(self, source: str, n: int = 3) -> ShownSamples:
        """A source's first samples, whole, with what is trained on marked. Text, or HTML."""
        return show_samples(self._loaders.mixture, source, _whole("n", n, least=1))

    def prepare_data(self) -> None:
        """Download and fill the cache. Lightning calls this on one rank of each node."""
        try:
            _ = self._loaders
        except Exception as error:
            if not (self._running_trainer and is_distributed()):
                raise
            # Raised in `setup`, where the other ranks hear of it and do not wait for this one.
            self._failure = error

    def setup(self, stage: str | None = None) -> None:
        trainer, trains = self._running_trainer, stage == "fit"

        def check() -> Loaders:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            self._loaders.check(trains)
            return self._loaders

        if trainer is None:
            check()
            return
        on_all_ranks(check, trains, self.batch_size)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self._config.lm and not any(isinstance(callback, BatchSize) for callback in callbacks):
            callbacks.insert(0, BatchSize())
        if trains:
            self._add_callbacks(trainer)

    def train_dataloader(
        self, rank: int | None = None, world_size: int | None = None
    ) -> SamplingLoader:
        """The layout comes from the arguments, else the Trainer, else `torch.distributed`."""
        sampler = self._training_sampler(rank, world_size)
        if self._running_trainer and (resume := self._resume):
            resume.latest_sampler = sampler
            sampler.set_epoch(self.trainer.current_epoch if self.trainer else 0)
        elif self._loaded is not None:
            sampler.load_state_dict(self._loaded)
            self._loaded = None
        self._sampler = sampler
        return self._loaders.training(sampler)

    def val_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """A loader, a dict of them under `eval_loaders: per_source`, or `[]` with no rows."""
        return self._evaluation("val", rank, world_size)

    def test_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        return self._evaluation("test", rank, world_size)

    def predict_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """Over the test rows."""
        return self._evaluation("test", rank, world_size)

    def state_dict(self) -> dict[str, Any]:
        if (resume := self._resume) and self.trainer and not self._is_moved_by_hand:
            return resume.saved_state(self.trainer)
        return self._sampler.state_dict() if self._sampler else dict(self._loaded or {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next `fit`, or else the latest and the next training loader, go on from here."""
        trainer = self._running_trainer
        if not state_dict or (trainer and trainer.state.fn != "fit"):
            return
        check_format(state_dict)
        if trainer and (resume := self._resume):
            resume.loaded = state_dict
            return
        self._loaded, self._is_moved_by_hand = state_dict, True
        if self._sampler:
            self._sampler.load_state_dict(state_dict)

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Any:
        """As for a model, this does not resume: only `fit(ckpt_path=...)` does."""
        data = super().load_from_checkpoint(*args, **kwargs)
        data._loaded = None
        return data

    @property
    def _loaders(self) -> Loaders:
        if self._opened is None:
            lm = self._config.lm
            varlen = Varlen(lm.varlen if lm else False, partial(getattr, self, "_running_trainer"))
            self._opened = Loaders(self._config, self._latest, varlen)
        return self._opened

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    @property
    def _resume(self) -> ExactResume | None:
        callbacks = self.trainer.callbacks if self.trainer else []  # type: ignore[attr-defined]
        return next((c for c in callbacks if isinstance(c, ExactResume) and c.data is self), None)

    def _add_callbacks(self, trainer: Trainer) -> None:
        resume = self._resume or ExactResume(self, self._loaders.codec, self._training_sampler)
        resume.loaded, self._loaded, self._is_moved_by_hand = self._loaded, None, False
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, ExactResume) and callback is not resume:
                resume.take_over(callback)
        others = [c for c in trainer.callbacks if not isinstance(c, ExactResume | Announce)]  # type: ignore[attr-defined]
        announce = Announce(resume, self._loaders.feeds, lambda: self._training_sampler().layout)
        # First, so that a checkpoint saved by any other callback has the position of its step.
        trainer.callbacks = [resume, announce, *others]  # type: ignore[attr-defined]

    def _training_sampler(
        self, rank: int | None = None, world_size: int | None = None
    ) -> TrainingSampler:
        rank, world_size = self._place(rank, world_size)
        overfits = bool(getattr(self.trainer, "overfit_batches", 0))
        return self._loaders.training_sampler(self._layout(world_size), rank, overfits)

    def _evaluation(self, part: str, rank: int | None, world_size: int | None) -> Any:
        rank, world_size = self._place(rank, world_size)
        size = _whole("eval_batch_size", self.eval_batch_size or self.batch_size, least=1)
        loaders = self._loaders.evaluation(part, Layout(size, world_size), rank)
        trainer = self._running_trainer
        if loaders == [] and trainer and trainer.state.fn != "fit":
            raise SamplingError(
                f"sources: none has the {part} rows that this call needs. Set {part}_split on one."
            )
        return loaders

    def _layout(self, world_size: int) -> Layout:
        sizes = (
            _whole("batch_size", self.batch_size, least=1),
            _whole("world_size", world_size, least=1),
        )
        return Layout(*sizes, self._config.drop_last)

    def _place(self, rank: int | None, world_size: int | None) -> tuple[int, int]:
        """This process's data-parallel rank, and how many there are."""
        known = 0, 1
        if self.trainer is not None:
            # Not `global_rank`: under tensor parallelism, peers must be given the same rows.
            if sharding := self.trainer.distributed_sampler_kwargs:
                known = sharding["rank"], sharding["num_replicas"]
        elif is_distributed():
            known = dist.get_rank(), dist.get_world_size()
        if rank is None and world_size not in (None, 1, known[1]):
            raise SamplingError(f"world_size: {world_size!r} needs a rank too. Pass both.")
        size = known[1] if world_size is None else _whole("world_size", world_size, least=1)
        own = known[0] % size if rank is None else _whole("rank", rank)
        if own >= size:
            raise SamplingError(f"rank: {own} is not below world_size {size}. Count ranks from 0.")
        return own, size


def _whole(name: str, value: int, least: int = 0) -> int:
    return Options({name: value}, "", [name]).whole(name, least) or least
