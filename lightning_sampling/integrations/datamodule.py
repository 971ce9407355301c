"""Lightning's hooks, wired to the core."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.checkpoint.position import Position
from lightning_sampling.checkpoint.ranks import agree_on, is_distributed
from lightning_sampling.checkpoint.state import find_state
from lightning_sampling.checkpoint.tracker import Tracker
from lightning_sampling.config.module import LoaderConfig, parse, parse_loader
from lightning_sampling.config.options import names_of, whole_number
from lightning_sampling.data import Data, NewLoader
from lightning_sampling.errors import SamplingError, brief, warn
from lightning_sampling.integrations.accelerate import AcceleratedLoader
from lightning_sampling.integrations.announce import Announce
from lightning_sampling.integrations.batch_size import BatchSize
from lightning_sampling.integrations.epoch_metrics import EpochMetrics
from lightning_sampling.integrations.estimate import estimate_by_counting
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.fabric import is_called_by_fabric
from lightning_sampling.integrations.held_out import HeldOutCheck
from lightning_sampling.integrations.hook_order import AfterCallbacks, BeforeCallbacks
from lightning_sampling.integrations.lightning_cli import Nested, merge_overrides
from lightning_sampling.integrations.namespaces import Callback, LightningDataModule
from lightning_sampling.integrations.resume import ExactResume
from lightning_sampling.integrations.saved_options import check_restored, saved_options
from lightning_sampling.integrations.seed import GlobalSeed
from lightning_sampling.integrations.varlen import Varlen
from lightning_sampling.integrations.wrappers import follow_wrappers
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.origin import Origin
from lightning_sampling.loading.samplers import TrainingSampler
from lightning_sampling.loading.sending import state_for_rank
from lightning_sampling.plan.layout import Layout
from lightning_sampling.report.preview import Preview
from lightning_sampling.report.samples import ShownSamples

merge_overrides()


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

    batch_size: int
    eval_batch_size: int | None
    _trainer: Trainer | None = None
    _is_set_up = False
    """For the Trainer's present call."""

    def __init__(
        self,
        sources: Nested | None = None,
        batch_size: int = 1,
        *,
        eval_batch_size: int | None = None,
        seed: int | Literal["global"] | None = None,
        split_seed: int = 0,
        shuffle: bool = True,
        epoch_size: int | None = None,
        temperature: float | None = None,
        schedule: Sequence[Mapping[str, Any]] | None = None,
        skip: Sequence[Mapping[str, int]] | None = None,
        weigh_by: str = "samples",
        batching: str = "mixed",
        bucketing: Nested | None = None,
        drop_last: bool = False,
        eval_loaders: str = "combined",
        on_mismatch: str = "error",
        lm: Nested | None = None,
        collate_fn: Callable[[list[Any]], Any] | str | Nested | None = None,
        eval_collate_fn: Callable[[list[Any]], Any] | str | Nested | None = None,
        executor: Any = None,
        cache_limit: int | str | None = None,
        num_workers: int = 0,
        pin_memory: bool = False,
        persistent_workers: bool | None = None,
        prefetch_factor: int | None = None,
        **unknown: Any,
    ) -> None:
        given = {
            key: value
            for key, value in locals().items()
            if key not in ("self", "unknown", "__class__")
        }
        super().__init__()
        check_restored(given := given | unknown)
        is_global = isinstance(seed, str) and seed == "global"
        self._global_seed = GlobalSeed(is_global) if is_global or seed is None else None
        given["seed"] = None if is_global else seed
        config, self._given = parse(given), given
        # It says where work is done, and belongs in no checkpoint and no other process.
        del self._given["executor"]
        # Read whenever a loader is made, because the Tuner and subclasses set them.
        for name in ("batch_size", "eval_batch_size", *names_of(LoaderConfig)):
            value = getattr(config, name)
            if (preset := getattr(self, name, value)) != value:
                warn(
                    f"data.{name} was {brief(preset)} before the constructor ran, which has "
                    f"{brief(value)}. Pass it to super().__init__, or set it afterwards."
                )
            if name.endswith("batch_size") or not hasattr(self, name):
                setattr(self, name, value)
        varlen = config.lm.varlen if config.lm else False
        self._finish = Varlen(varlen, partial(getattr, self, "_running_trainer"))
        self._core = Data(config, is_called_by_fabric, is_seed_unset=seed is None)
        self._core.late_seed = self._global_seed.of_this_rank if self._global_seed else None
        self._failure: Exception | None = None
        self._is_moved_by_hand = False
        """Whether a state was loaded since the last `fit`, whose position is then out of date."""

    def __copy__(self) -> "SamplingDataModule":
        """A copy shares the opened sources, and has a latest loader of its own."""
        module = object.__new__(type(self))
        vars(module).update(vars(self), _core=copy.copy(self._core))
        return module

    def __getstate__(self) -> dict[str, Any]:
        return state_for_rank(self, self._core.config)

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        """Each of a Trainer's calls sets this, and no subclass's hook can come in the way."""
        self._trainer, self._is_set_up = trainer, False
        callbacks = getattr(trainer, "callbacks", None)
        if isinstance(callbacks, list) and not any(isinstance(c, _SetUp) for c in callbacks):
            callbacks.insert(0, _SetUp())

    @property
    def source_names(self) -> list[str]:
        """The sources' names, sorted. Those of partitions are known only by reading the data."""
        sources = self._core.config.sources
        is_partitioned = any(source.partition_by is not None for source in sources.values())
        return list(self._core.mixture.names if is_partitioned else sources)

    @property
    def origin(self) -> Origin:
        """Of the batch most recently handed out on this rank: inside a `*_step`, that step's."""
        return self._core.origin

    @property
    def weights(self) -> dict[str, float]:
        """Each training source's share of the batches to come, after any ceilings."""
        return self._core.weights(self._present())

    def reweight(self, weights: Mapping[str, float]) -> None:
        """Start a stage with the next batch. A source that is not named keeps its weight.

        Every rank must make the same call at the same batch.
        """
        trainer, holder, present = self._running_trainer, self._holder, self._present()
        held = holder.in_training(trainer) if trainer and holder else None
        self._core.reweight(weights, self._layout(self._place(None, None)[1]), present, held)
        if trainer and holder and held:
            holder.follow_length(trainer)

    def origin_at(self, epoch: int, batch_idx: int, world_size: int | None = None) -> Origin:
        """Of a whole global training batch, rank by rank, as it was trained on. No row is read."""
        layout, present = self._layout(1 if world_size is None else world_size), self._present()
        found = self._core.lookup(present).batch(
            layout,
            whole_number("epoch", epoch),
            whole_number("batch_idx", batch_idx),
            is_any_layout=world_size is None,
        )
        return self._core.origin_of(present, [found])

    def origin_at_step(self, global_step: int) -> Origin:
        """Of all that an optimizer step held or will hold, batch by batch and rank by rank."""
        present = self._present()
        lookup = self._core.lookup(present)
        layout = self._core.sampler.layout if self._core.sampler else self._layout(1)
        return self._core.origin_of(
            present, lookup.step(layout, whole_number("global_step", global_step))
        )

    def preview(self, epoch: int = 0, world_size: int = 1) -> Preview:
        """What an epoch held or will hold, and what is left out. It prints as a table."""
        if self._global_seed and not (self._core.sampler or self._running_trainer):
            self._use_seed(self._global_seed.if_changed)
        return self._core.preview(
            self._layout(world_size), whole_number("epoch", epoch), self._present()
        )

    def show(self, source: str, n: int = 3) -> ShownSamples:
        """A source's first samples, whole, with what is trained on marked. Text, or HTML."""
        return self._core.show(source, whole_number("n", n, least=1))

    def class_names(self, source: str | None = None, column: str | None = None) -> list[str]:
        """The names of the classes, by their numbers in a batch. Say whose, if sources differ."""
        return self._core.mixture.numbering.names(source, column)

    def attach(self, trainer: Any) -> None:
        """Make a `transformers.Trainer` train and evaluate on this module, and resume exactly."""
        from lightning_sampling.integrations.hugging_face.attach import attach

        data_seed = getattr(getattr(trainer, "args", None), "data_seed", None)
        if data_seed is not None and self._global_seed and not self._core.has_run:
            self._global_seed = None
            self._core.set_seed(data_seed)
        attach(trainer, self.train_dataloader, self.val_dataloader())

    def prepare_data(self) -> None:
        """Download and fill the cache. Lightning calls this on one rank of each node."""
        try:
            if self._global_seed and self._running_trainer:
                self._seed_fit(self._global_seed.of_this_rank)
            self._core.prepare()
        except Exception as error:
            if not (self._running_trainer and is_distributed()):
                raise
            # Raised in `setup`, where the other ranks hear of it and do not wait for this one.
            self._failure = error

    def setup(self, stage: str | None = None) -> None:
        trainer, trains = self._running_trainer, stage == "fit"
        if self._global_seed and trainer:
            self._seed_fit(partial(self._global_seed.of_all_ranks, trainer))

        def check() -> None:
            failure, self._failure = self._failure, None
            if failure:
                raise failure
            self._core.check(trains)

        def summary() -> dict[str, Any]:
            check()
            return {"batch_size": self.batch_size, **self._core.summary(trains)}

        if trainer and is_distributed():
            agree_on(summary)
        else:
            check()
        if trainer:
            self._add_callbacks(trainer, trains)
            follow_wrappers(trainer)
            if trains and (bucketing := self._core.config.bucketing):
                if bucketing.max_total or self._core.config.batching == "per_source":
                    estimate_by_counting(trainer)
            self._is_set_up = True
            self._save_options()

    def train_dataloader(
        self, rank: int | None = None, world_size: int | None = None
    ) -> SamplingLoader:
        """The layout comes from the arguments, else the Trainer, else `torch.distributed`."""
        trainer, seed = self._running_trainer, self._global_seed
        if seed and not (trainer or self._holder):
            self._use_seed(seed.of_first_rank_once if is_distributed() else seed.if_changed)
        sampler = self._new_sampler(rank, world_size)
        if trainer and self._holder:
            # Lightning reads its length, which depends on the history, before it is held.
            cursor = self._holder.present(trainer).cursor
            cursor = cursor if cursor.position else cursor.at_epoch(trainer.current_epoch)
            sampler.tracker = Tracker(sampler.steering.localized(Position(cursor)))
        else:
            self._core.place(sampler, self._core.take_loaded())
        return self._core.training_loader(sampler, self._new_loader())

    def val_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """A loader, a dict of them under `eval_loaders: per_source`, or `[]` with no rows."""
        return self._evaluation("val", rank, world_size)

    def test_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        return self._evaluation("test", rank, world_size)

    def predict_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """Go over each `predict_split`, or else the test rows, or else what has `split: null`."""
        return self._evaluation("predict", rank, world_size)

    def state_dict(self) -> dict[str, Any]:
        if self.trainer and self._holder and not self._is_moved_by_hand:
            return self._holder.saved_state(self.trainer)
        return self._core.state_dict(self._layout(self._place(None, None)[1]))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The next `fit`, or else the latest and the next training loader, go on from here."""
        trainer = self._running_trainer
        if not state_dict:
            return
        if trainer and trainer.state.fn != "fit":
            for callback in trainer.callbacks:  # type: ignore[attr-defined]
                if isinstance(callback, HeldOutCheck):
                    callback.state = find_state(state_dict)
            return
        self._core.adopt_seed(state_dict)
        self._core.loaded, self._core.recalled = state_dict, None
        if not (trainer and self._holder):
            self._is_moved_by_hand, self._core.asked = True, {}
            if self._core.sampler:
                self._core.sampler.load_state_dict(state_dict)

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Any:
        """As for a model, this does not resume: only `fit(ckpt_path=...)` does."""
        try:
            data = super().load_from_checkpoint(*args, **kwargs)
        except SamplingError as error:
            if "sources" in kwargs or not str(error).startswith("sources: None"):
                raise
            raise SamplingError(
                "The checkpoint holds no options of this module. Pass sources=... and the others "
                "to load_from_checkpoint."
            ) from None
        data._core.recalled = data._core.take_loaded()
        return data

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    @property
    def _holder(self) -> ExactResume | None:
        """The callback that holds this module's position under its Trainer."""
        callbacks = getattr(self.trainer, "callbacks", ())
        return next((c for c in callbacks if isinstance(c, ExactResume) and c.module is self), None)

    def _seed_fit(self, global_seed: Callable[[], int]) -> None:
        """Give a Trainer's first `fit` the global seed, and any later one the seed of that."""
        trainer = self.trainer
        if trainer is None or trainer.state.fn != "fit":
            return
        earlier = [c for c in getattr(trainer, "callbacks", ()) if isinstance(c, ExactResume)]
        self._use_seed((lambda: earlier[0].seed) if earlier else global_seed)

    def _use_seed(self, find: Callable[[], int | None]) -> None:
        # All ranks must ask, whatever each then does with the answer.
        if (seed := find()) is not None and not self._core.has_run:
            self._core.set_seed(seed)

    def _save_options(self) -> None:
        # A subclass with other arguments saves its own.
        if type(self).__init__ is SamplingDataModule.__init__:
            self.hparams.update(saved_options(self._options()))

    def _present(self) -> Position:
        if self.trainer and self._holder and not self._is_moved_by_hand:
            return self._holder.present(self.trainer)
        return self._core.present(self._layout(1))

    def _add_callbacks(self, trainer: Trainer, trains: bool) -> None:
        """Put ours first, so that a checkpoint that another callback saves has its step's state."""
        metrics = ExactMetrics.of(trainer)
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        present: dict[type, Any] = {type(callback): callback for callback in callbacks}
        first: list[Callback] = [metrics, BatchSize()] if self._core.config.lm else [metrics]
        last: list[Callback] = []
        if trains:
            # A subclass or a callback may call `setup` again in the middle of a `fit`.
            earlier = present.get(ExactResume)
            resume = self._holder or ExactResume(self, self._core, self._new_sampler, earlier)
            epoch_metrics = present.get(EpochMetrics) or EpochMetrics(metrics)
            before = present.get(BeforeCallbacks) or BeforeCallbacks()
            first = [resume, epoch_metrics, *first, before, Announce(resume, self._core)]
            last, self._is_moved_by_hand = [AfterCallbacks(before)], False
        else:
            first.append(HeldOutCheck(self, self._core))
        ours = tuple(map(type, first + last))
        others = [callback for callback in callbacks if not isinstance(callback, ours)]
        trainer.callbacks = first + others + last  # type: ignore[attr-defined]

    def _new_sampler(
        self, rank: int | None = None, world_size: int | None = None
    ) -> TrainingSampler:
        rank, world_size = self._place(rank, world_size)
        overfits = bool(getattr(self.trainer, "overfit_batches", 0))
        return self._core.new_sampler(self._layout(world_size), rank, overfits)

    def _evaluation(self, purpose: str, rank: int | None, world_size: int | None) -> Any:
        rank, world_size = self._place(rank, world_size)
        size = whole_number("eval_batch_size", self.eval_batch_size or self.batch_size, least=1)
        has_own_sizes = self.eval_batch_size is None
        layout = self._core.layout(
            Layout(size, world_size), trains=False, has_own_sizes=has_own_sizes
        )
        loaders = self._core.evaluation_loaders(purpose, layout, rank, self._new_loader())
        trainer = self._running_trainer
        if loaders == [] and trainer and trainer.state.fn != "fit":
            whole = (
                "split: null" if purpose == "val" else f"{purpose}_split: train beside split: null"
            )
            raise SamplingError(
                f"sources: none has the rows that {trainer.state.fn.value} needs. "  # type: ignore[union-attr]
                f"Set {'val' if purpose == 'val' else 'test'}_split to hold out some of a source "
                f"that is trained on. To use all of one, give it {whole}."
            )
        return loaders

    def _layout(self, world_size: int) -> Layout:
        sizes = (
            whole_number("batch_size", self.batch_size, least=1),
            whole_number("world_size", world_size, least=1),
        )
        options = self._loader_config()
        return self._core.layout(Layout(*sizes, options.drop_last, options.num_workers))

    def _loader_config(self) -> LoaderConfig:
        return parse_loader({name: getattr(self, name) for name in names_of(LoaderConfig)})

    def _new_loader(self) -> NewLoader:
        options = self._options()
        for name in self._given.keys() & vars(self).keys():
            now = vars(self)[name]
            is_simple = isinstance(now, int | float | str) or callable(now)
            if now != options[name] if is_simple else now is not options[name]:
                warn(
                    f"data.{name} is {brief(now)}, but only the constructor reads that option, and "
                    f"it had {brief(options[name])}. Pass it there."
                )
        config = replace(self._core.mixture.config, **asdict(self._loader_config()))
        return partial(AcceleratedLoader, config=config, finish=self._finish)

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments that would give this module as it is now."""
        changing = ("batch_size", "eval_batch_size", *names_of(LoaderConfig))
        seed = self._core.mixture.config.seed
        return self._given | {name: getattr(self, name) for name in changing} | {"seed": seed}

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
        size = known[1] if world_size is None else whole_number("world_size", world_size, least=1)
        rank = known[0] % size if rank is None else whole_number("rank", rank)
        if rank >= size:
            raise SamplingError(f"rank: {rank} is not below world_size {size}. Count ranks from 0.")
        return rank, size


class _SetUp(Callback):
    """Does the module's `setup` where a subclass has overridden it without calling `super()`."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(module, SamplingDataModule) and not module._is_set_up:
            SamplingDataModule.setup(module, stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Save the options again, since the checkpoint may have brought another seed."""
        module = trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(module, SamplingDataModule):
            module._save_options()


def core_of(module: SamplingDataModule) -> Data:
    """For our commands and tasks, without making the core a public attribute."""
    return module._core
