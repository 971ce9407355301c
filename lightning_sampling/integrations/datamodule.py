"""The `SamplingDataModule`, which connects Lightning's hooks and the public methods to the core."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import LightningModule, Trainer

from lightning_sampling.config.module import LoaderConfig, parse, parse_loader
from lightning_sampling.config.options import check_whole_number, option_names
from lightning_sampling.data import Data, LoaderFactory
from lightning_sampling.errors import SamplingError, join_names, short_repr, warn
from lightning_sampling.integrations import lightning_internals as internals
from lightning_sampling.integrations.announce import Announce
from lightning_sampling.integrations.epoch_metrics import EpochMetrics
from lightning_sampling.integrations.exact_metrics import ExactMetrics
from lightning_sampling.integrations.framework_loader import FrameworkLoader, FrameworkSampler
from lightning_sampling.integrations.hook_order import AfterCallbacks, BeforeCallbacks
from lightning_sampling.integrations.lightning_cli import Nested, merge_overrides
from lightning_sampling.integrations.namespaces import Callback, LightningDataModule
from lightning_sampling.integrations.resume import ExactResume, estimate_steps, reloads_by_itself
from lightning_sampling.integrations.saved_options import check_restored, select_saved_options
from lightning_sampling.integrations.seed import GlobalSeed
from lightning_sampling.integrations.varlen import VarlenKeys
from lightning_sampling.integrations.wrappers import follow_wrappers
from lightning_sampling.loader.loader import SamplingLoader
from lightning_sampling.loader.origin import Origin
from lightning_sampling.loader.pickling import state_for_rank
from lightning_sampling.order.layout import Layout
from lightning_sampling.rank_store import is_distributed
from lightning_sampling.report.preview import Preview
from lightning_sampling.report.samples import ShownSamples
from lightning_sampling.state.format import find_state
from lightning_sampling.state.position import Position
from lightning_sampling.state.ranks import agree_on
from lightning_sampling.state.run_length import read_limits
from lightning_sampling.state.run_state import LoopRun, Pending
from lightning_sampling.state.steering import Steering

_SETTABLE_OPTIONS = "batch_size", "eval_batch_size", *option_names(LoaderConfig)
"""These are attributes that each new loader reads, because the Tuner and subclasses set them."""

merge_overrides()


class SamplingDataModule(LightningDataModule):
    """Mixes named sources, samples each anew every epoch, shards by itself and resumes exactly.

    Pass it to `Trainer.fit(model, datamodule=data)`, on any number of devices. Rows that are dicts
    give a batch that is a dict of tensors, and tuples give a list. The constructor checks the
    options and reads nothing. The Options page of the manual lists all options of a source.

    Examples:
        >>> rows = [{"x": number} for number in range(1000)]
        >>> data = SamplingDataModule(
        ...     sources={
        ...         "big": {"dataset": rows, "fraction": 0.1, "val_split": 200},
        ...         "small": [{"x": -1}] * 20,
        ...     },
        ...     batch_size=8,
        ... )
        >>> data.preview().counts
        {'big': 80, 'small': 20}
        >>> next(iter(data.train_dataloader()))["x"].shape
        torch.Size([8])

    Args:
        sources: The sources by name. Each has a `path` (files, a folder, a URL or a Hub name) or a
            `dataset` (any dataset, table or iterable). `fraction`, `max_samples` or `weight` says
            how much of it an epoch takes, and `val_split` how much is kept for validation.
            `filter`, `map` and `transform` are functions of a row, and `fields` renames columns.
        batch_size: The samples in one rank's batch.
        eval_batch_size: The same in evaluation, by default `batch_size`.
        repeat_each: How many copies of each training sample stand side by side in a batch.
        seed: Fixes the order. By default it is the checkpoint's, else that of `seed_everything`.
        split_seed: Fixes the held-out rows.
        shuffle: Whether to shuffle each source.
        epoch_size: The samples that weights share out in an epoch, over all ranks.
        temperature: Weighs each source by its size to the power `1 / temperature`.
        schedule: Stages such as `{"from_epoch": 2, "weights": {"web": 1}}`.
        skip: Steps to pass over, as in `[{"at_step": 28, "steps": 5}]`.
        weigh_by: What weights are shares of: `samples`, `tokens` or `trained_tokens`.
        batching: `mixed`, `per_source` for one source in a batch, or `quota` for set rows of each.
        bucketing: Puts like lengths in a batch, as in `{"by": "duration", "max_total": 200}`.
        distinct_by: The columns of which no value may come twice in a batch.
        class_batches: Gives a batch a few rows of each class, as in `{"by": "label", "rows": 4}`.
        drop_last: Whether to leave out a short last batch.
        eval_loaders: `combined` for one loader, or `per_source` for a dict of them.
        stream_layout: The `ranks` and `workers` among which streams are divided.
        on_mismatch: What a resume under another config does: `error`, `continue` or `next_epoch`.
        duplicates: Whether to `drop` (default) or `keep` training copies of held-out rows.
        classes: The names of the classes, in the order of their numbers.
        lm: Tokenizes and packs, as in `{"tokenizer": "gpt2", "max_length": 1024}`.
        collate_fn: Makes a batch of a list of rows.
        eval_collate_fn: Does so in evaluation, by default as `collate_fn` does.
        executor: A `concurrent.futures.Executor` or a Dask client that prepares the sources.
        cache_limit: A node's disk for sources that are read on demand, such as `50GB`.
        num_workers: The processes that make batches for each rank, as in a `DataLoader`.
        pin_memory: Whether batches are put in pinned memory.
        persistent_workers: Whether workers outlive an epoch. By default they do with a stream.
        prefetch_factor: How many batches each worker makes ahead.
        **unknown: Any other option is an error that suggests the nearest name.
    """

    batch_size: int
    eval_batch_size: int | None
    _trainer: Trainer | None = None
    _checkpoint_core: Data | None = None
    """The core for the checkpoint that a Trainer has last evaluated, until the next `fit`."""
    _is_set_up = False
    """Whether our `setup` has run in the Trainer's present call."""
    _has_loaded_state = False
    """Whether that call has loaded a state of ours in order to evaluate it."""

    def __init__(
        self,
        sources: Nested | None = None,
        batch_size: int = 1,
        *,
        eval_batch_size: int | None = None,
        repeat_each: int = 1,
        seed: int | Literal["global"] | None = None,
        split_seed: int = 0,
        shuffle: bool = True,
        epoch_size: int | str | None = None,
        temperature: float | None = None,
        schedule: Sequence[Mapping[str, Any]] | None = None,
        skip: Sequence[Mapping[str, int]] | None = None,
        weigh_by: str = "samples",
        batching: str = "mixed",
        bucketing: Nested | None = None,
        distinct_by: Any = None,
        class_batches: Nested | None = None,
        drop_last: bool = False,
        eval_loaders: str = "combined",
        stream_layout: Nested | None = None,
        on_mismatch: str = "error",
        duplicates: str | None = None,
        classes: Any = None,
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
        given |= unknown
        check_restored(given)
        is_global = isinstance(seed, str) and seed == "global"
        self._global_seed = GlobalSeed(is_required=is_global) if is_global or seed is None else None
        given["seed"] = None if is_global else seed
        config, self._given = parse(given), given
        # The executor says where work is done, and belongs in no checkpoint and no other process.
        del self._given["executor"]
        for name in _SETTABLE_OPTIONS:
            value = getattr(config, name)
            if (preset := getattr(self, name, value)) != value:
                raise SamplingError(
                    f"data.{name} was {short_repr(preset)} before the constructor ran, which has "
                    f"{short_repr(value)}. Pass it to super().__init__, or set it afterwards."
                )
            if name.endswith("batch_size") or not hasattr(self, name):
                setattr(self, name, value)
        self._add_varlen_keys = VarlenKeys(config.lm, partial(getattr, self, "_running_trainer"))
        self._core = Data(config, is_seed_unset=seed is None)
        if self._global_seed:
            self._core.find_default_seed = self._global_seed.read_own
        self._prepare_error: Exception | None = None

    def __copy__(self) -> "SamplingDataModule":
        """Return a module that shares the opened sources, and has a latest loader of its own."""
        module = object.__new__(type(self))
        vars(module).update(vars(self), _core=copy.copy(self._core))
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "seed" and "_core" in vars(self) and value not in (None, "global"):
            self._core.fix_seed(check_whole_number("seed", value))
            self._global_seed = None
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return state_for_rank(self, self._core.config)

    @property
    def trainer(self) -> Trainer | None:
        return self._trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        # Each of a Trainer's calls sets this attribute, and no subclass's hook can come in the way.
        self._trainer, self._is_set_up, self._has_loaded_state = trainer, False, False
        callbacks = getattr(trainer, "callbacks", None)
        if isinstance(callbacks, list) and not any(isinstance(c, _EnsureSetup) for c in callbacks):
            callbacks.insert(0, _EnsureSetup())
        if "_core" not in vars(self):
            return  # Lightning's constructor is running.
        # The module now answers for this Trainer's run, unless a state has been loaded since.
        resume, self._core.trainer_run = self._resume, None
        if resume and resume.run and not self._core.pending.state:
            self._core.trainer_run = resume.run
            self._core.set_seed(resume.seed)

    @property
    def source_names(self) -> list[str]:
        """The sorted names of the sources. If any has partitions, finding them reads the data.

        Examples:
            >>> SamplingDataModule({"web": range(9), "code": range(9)}).source_names
            ['code', 'web']
        """
        sources = self._core.config.sources
        is_partitioned = any(source.partition_by is not None for source in sources.values())
        return list(self._core.mixture.names if is_partitioned else sources)

    @property
    def origin(self) -> Origin:
        """Where this rank's latest batch came from. Inside a `*_step`, that is the step's batch.

        Examples:
            >>> data = SamplingDataModule({"numbers": [10, 20, 30]}, 2, shuffle=False)
            >>> [data.origin.rows for _ in data.train_dataloader()]
            [[0, 1], [2]]
        """
        return self._core.origin

    @property
    def weights(self) -> dict[str, float]:
        """Each training source's share of the batches to come, after `fraction` and `max_samples`.

        Examples:
            >>> SamplingDataModule({"web": range(30), "code": range(10)}).weights
            {'code': 0.25, 'web': 0.75}
        """
        return self._core.weights(self._present())

    def reweight(self, weights: Mapping[str, float]) -> None:
        """Give sources new weights from the next batch on.

        Every rank must make the same call at the same batch. The checkpoint remembers it. Under
        `bucketing`, `distinct_by` or `class_batches`, samples that are already drawn come first.

        Args:
            weights: Relative weights by name, such as `code`, or `web/news` for a group's member.
                A source that is left out keeps its weight. If the config gives no weights, name
                every source the first time.

        Examples:
            >>> data = SamplingDataModule({"web": range(30), "code": range(10)})
            >>> data.reweight({"web": 1, "code": 1})
            >>> data.weights
            {'code': 0.5, 'web': 0.5}
        """
        self._core.reweight(weights, self._own_layout())
        trainer, resume = self._running_trainer, self._resume
        if trainer and resume and resume.training_run:
            resume.update_epoch_length(trainer)

    def reweight_rows(self, source: str, weights: Any) -> None:
        """Draw a source's rows by new weights from the next epoch on.

        The sources are opened again for that, as by `reload`. Every rank must make the same call.

        Args:
            source: The source's name.
            weights: A list, an array or a tensor, with a number of 0 or more for each row as
                loaded. So `origin.rows` are indices into it. A row of weight 0 is not drawn.

        Examples:
            >>> data = SamplingDataModule({"pool": range(4)}, 4)
            >>> data.reweight_rows("pool", [0, 1, 0, 1])
            >>> sorted(next(iter(data.train_dataloader())).tolist())
            [1, 3]
        """
        self._core.reweight_rows(source, weights, self._own_layout())
        self.reload()

    def reload(self) -> None:
        """Open the sources again before the next epoch, to train on what they hold by then.

        Unchanged sources go on where they were, and held-out rows stay held out. Every rank must
        make the call in the same epoch. They wait for each other, so one rank may write the files.

        Examples:
            >>> rows = [0, 1]
            >>> data = SamplingDataModule({"pool": rows})
            >>> data.setup()
            >>> rows.append(2)
            >>> data.reload()
            >>> data.preview().counts
            {'pool': 3}
        """
        core, resume = self._core, self._resume
        if core.run is None or core.awaits_resume:
            core.reopen(None)
            return
        core.codec.is_reload_due = True
        if self.trainer and resume and resume.run is core.run:
            resume.request_reload(self.trainer)
        elif core.latest_sampler and isinstance(core.run, LoopRun):
            core.latest_sampler.reload_if_due()

    def origin_at(self, epoch: int, batch_idx: int, world_size: int | None = None) -> Origin:
        """Return the origin of a past or future training batch, over all ranks.

        Args:
            epoch: The batch's epoch.
            batch_idx: Its number in that epoch.
            world_size: The number of ranks. By default it is the one that the run had then, or 1.

        Examples:
            >>> SamplingDataModule({"s": range(9)}, 2, shuffle=False).origin_at(0, 1).rows
            [2, 3]
        """
        layout, present = self._layout(1 if world_size is None else world_size), self._present()
        found = self._core.lookup(present).batch(
            layout,
            check_whole_number("epoch", epoch),
            check_whole_number("batch_idx", batch_idx),
            is_any_layout=world_size is None,
        )
        return self._core.origin_of(present, [found])

    def origin_at_step(self, global_step: int) -> Origin:
        """Return one origin with all the rows of a past or future optimizer step.

        The rows are in the order of the step's batches, and within a batch in that of the ranks.
        For a saved run, first call `data.load_state_dict(torch.load(path)["SamplingDataModule"])`.
        It is an error to look up a stream's rows, or a source that has changed since that step.

        Args:
            global_step: The optimizer step, up to 10,000 epochs ahead.

        Examples:
            >>> SamplingDataModule({"s": range(9)}, 2, shuffle=False).origin_at_step(2).rows
            [4, 5]
        """
        present, run = self._present(), self._core.run
        layout = run.layout if run else self._layout(1)
        found = self._core.lookup(present).step(
            layout, check_whole_number("global_step", global_step)
        )
        return self._core.origin_of(present, found)

    def preview(
        self,
        epoch: int = 0,
        world_size: int = 1,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        accumulate_grad_batches: int = 1,
    ) -> Preview:
        """Return what an epoch held or will hold, and what is left out. It prints as a table.

        With a `schedule`, it also shows the run by stage, from where it stands. Without a length
        for the run, that table ends with the epoch in which the last stage starts.

        Args:
            epoch: The epoch to show.
            world_size: The number of data-parallel ranks.
            max_epochs: The Trainer's argument of that name.
            max_steps: The Trainer's argument of that name.
            accumulate_grad_batches: The Trainer's argument of that name.

        Examples:
            >>> SamplingDataModule({"s": range(100)}, 5).preview(world_size=4).steps
            5
        """
        if self._global_seed and not (self._core.latest_sampler or self._running_trainer):
            self._use_seed(self._global_seed.read_if_changed())
        self._refuse_ignored_attributes()
        layout = self._layout(world_size)
        length = read_limits(max_epochs, max_steps, accumulate_grad_batches)
        epoch = check_whole_number("epoch", epoch)
        return self._core.preview(layout, epoch, self._present(), length)

    def show(self, source: str, n: int = 3) -> ShownSamples:
        """Return a language-model source's first samples, as text or HTML that marks the labels.

        Args:
            source: The source's name.
            n: The number of samples.

        Examples:
            >>> rows = [{"prompt": "1+1=", "completion": "2"}]
            >>> data = SamplingDataModule({"s": rows}, lm={"tokenizer": "bytes", "max_length": 8})
            >>> data.show("s").split()[-1]
            '1+1=⟦2<eos>⟧'
        """
        return self._core.show(source, check_whole_number("n", n, least=1))

    def class_names(self, source: str | None = None, column: str | None = None) -> list[str]:
        """Return the names of the classes, in the order of their numbers in a batch.

        Args:
            source: The source to ask, if the sources have classes of their own.
            column: The key of the labels, if there are several.

        Examples:
            >>> SamplingDataModule({"s": [{"label": "dog"}]}, classes=["cat", "dog"]).class_names()
            ['cat', 'dog']
        """
        return self._evaluation_core.mixture.numbering.names(source, column)

    def attach(self, trainer: Any) -> None:
        """Make a `transformers.Trainer` train and evaluate on this module, and resume exactly.

        Args:
            trainer: The trainer. It needs no `train_dataset`.

        Examples:
            ```python
            trainer = transformers.Trainer(model, arguments, eval_dataset=data.val_dataloader())
            data.attach(trainer)
            trainer.train()
            ```
        """
        from lightning_sampling.integrations.hugging_face.attach import attach

        data_seed = getattr(getattr(trainer, "args", None), "data_seed", None)
        if data_seed is not None and self._global_seed and not self._core.must_keep_seed:
            self._global_seed = None
            self._core.set_seed(data_seed)
        attach(trainer, self.train_dataloader, self.val_dataloader())
        self._add_varlen_keys.follow(trainer)

    def prepare_data(self) -> None:
        """Download and fill the cache. Lightning calls this on one rank of each node.

        Examples:
            >>> SamplingDataModule({"s": range(9)}).prepare_data()
        """
        try:
            if self._global_seed and self._running_trainer:
                self._seed_fit(self._global_seed.read_own)
            self._core.prepare()
        except Exception as error:
            if not (self._running_trainer and is_distributed()):
                raise
            # `setup` raises it, so that the other ranks hear of it and do not wait for this one.
            self._prepare_error = error

    def setup(self, stage: str | None = None) -> None:
        """Open and check the sources on every rank, and add our callbacks to the Trainer.

        Lightning calls this. Without a Trainer, the first loader opens the sources.

        Args:
            stage: `fit`, `validate`, `test` or `predict`.

        Examples:
            >>> SamplingDataModule({"s": range(9)}).setup("fit")
        """
        trainer, trains = self._running_trainer, stage == "fit"
        if trains:
            self._checkpoint_core = None
            if trainer:
                self._reload_before_fit(trainer)
        if self._global_seed and trainer:
            self._seed_fit(partial(self._global_seed.read_shared, trainer))

        def check() -> None:
            error, self._prepare_error = self._prepare_error, None
            if error:
                raise error
            has_rule = trains and self._core.config.batch_rule
            self._core.check(trains, self._own_layout() if has_rule else None)

        def check_and_summarize() -> dict[str, Any]:
            check()
            return {"batch_size": self.batch_size, **self._core.summary(trains)}

        if trainer and is_distributed():
            agree_on(check_and_summarize)
        else:
            check()
        if trainer:
            internals.check_layout(trainer)
            self._add_callbacks(trainer, trains)
            follow_wrappers(trainer)
            if trains and self._core.config.may_vary_steps:
                internals.override_step_estimate(trainer, estimate_steps)
            self._is_set_up = True
            self._save_options()

    def _reload_before_fit(self, trainer: Trainer) -> None:
        """Open the sources again for a further `fit`, if that is asked for or one was resized."""
        core, resume = self._core, self._resume
        if core.latest_sampler is None:
            return
        if reloads_by_itself(trainer) or core.mixture.has_resized_objects:
            core.codec.is_reload_due = True
        if resume and resume.run:
            resume.reload_if_due(trainer)
        elif core.is_reload_due:
            core.reopen(None)  # Any run so far belongs to another Trainer.

    def train_dataloader(
        self, rank: int | None = None, world_size: int | None = None
    ) -> SamplingLoader:
        """Return a training loader for one rank.

        Each pass over it is the next epoch, or the one given to its `set_epoch`. Its `state_dict`
        and `load_state_dict` save and restore the position.

        Args:
            rank: The data-parallel rank. By default the Trainer's, or `torch.distributed`'s.
            world_size: The number of such ranks, with the same default.

        Examples:
            >>> data = SamplingDataModule({"s": range(8)}, 2, shuffle=False)
            >>> [batch.tolist() for batch in data.train_dataloader(rank=1, world_size=2)]
            [[2, 3], [6, 7]]
        """
        core, trainer, seed = self._core, self._running_trainer, self._global_seed
        if seed and not (trainer or self._resume):
            self._use_seed(seed.read_shared_once() if is_distributed() else seed.read_if_changed())
        if trainer and self._resume and self._resume.training_run:
            self._resume.reload_if_due(trainer)
        steering = self._make_steering(rank, world_size)
        if trainer and self._resume:
            # Lightning reads the length, which depends on the history, before it drives the loader.
            start = replace(self._present(), streams={})
            if not start.cursor.position:
                start = start.at_epoch(trainer.current_epoch)
            run = LoopRun(steering, core.codec, start, (trainer.accumulate_grad_batches, 1))
        else:
            run = core.start_loop_run(steering, core.pending.take_state())
        return core.training_loader(FrameworkSampler(run, core), self._make_loader_factory())

    def val_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """Return a loader of the validation rows, or `[]` if there are none.

        Under `eval_loaders: per_source`, it returns a dict of loaders by name.

        Args:
            rank: The data-parallel rank, as for `train_dataloader`.
            world_size: The number of such ranks.

        Examples:
            >>> data = SamplingDataModule({"s": {"dataset": range(9), "val_split": 3}}, 2)
            >>> [len(batch) for batch in data.val_dataloader()]
            [2, 1]
        """
        return self._make_evaluation_loaders("val", rank, world_size)

    def test_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """Return the loaders of the test rows, in the same form as `val_dataloader`.

        Args:
            rank: The data-parallel rank, as for `train_dataloader`.
            world_size: The number of such ranks.

        Examples:
            >>> data = SamplingDataModule({"s": {"dataset": range(9), "test_split": 4}}, 2)
            >>> len(data.test_dataloader())
            2
        """
        return self._make_evaluation_loaders("test", rank, world_size)

    def predict_dataloader(self, rank: int | None = None, world_size: int | None = None) -> Any:
        """Return the loaders of each `predict_split`, else of the test rows, else of `split: null`.

        Args:
            rank: The data-parallel rank, as for `train_dataloader`.
            world_size: The number of such ranks.

        Examples:
            >>> data = SamplingDataModule({"s": {"dataset": range(3), "split": None}}, 4)
            >>> [batch.tolist() for batch in data.predict_dataloader()]
            [[0, 1, 2]]
        """
        return self._make_evaluation_loaders("predict", rank, world_size)

    def state_dict(self) -> dict[str, Any]:
        """Return the position of the module's run as plain data. Lightning puts it in a checkpoint.

        Any one rank can call this at any moment, and its state serves all ranks. It is empty
        before a run has begun.

        Examples:
            >>> data = SamplingDataModule({"s": range(9)}, 4)
            >>> _ = next(iter(data.train_dataloader()))
            >>> data.state_dict()["position"]
            4
        """
        resume = self._resume
        if self.trainer and resume and resume.run and resume.run is self._core.trainer_run:
            return resume.make_state(self.trainer)
        return self._core.state_dict(self._own_layout())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from a saved state.

        Under a Trainer, the next `fit` does so. Otherwise the training loader that was made last
        does, and so does the next one that is made.

        Args:
            state_dict: What `state_dict` returned, in this release or an earlier one.

        Examples:
            >>> data, fresh = (SamplingDataModule({"s": range(6)}, 2, shuffle=False) for _ in "12")
            >>> _ = next(iter(data.train_dataloader()))
            >>> fresh.load_state_dict(data.state_dict())
            >>> [batch.tolist() for batch in fresh.train_dataloader()]
            [[2, 3], [4, 5]]
        """
        trainer = self._running_trainer
        if not state_dict:
            return
        if trainer and trainer.state.fn != "fit":
            # Evaluating a checkpoint must not move the run.
            self._load_for_evaluation(find_state(state_dict))
            return
        self._checkpoint_core = None
        self._core.load_state_dict(state_dict, is_for_trainer=bool(trainer and self._resume))

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> Any:
        """Rebuild a module from a checkpoint's options. Only `fit(ckpt_path=...)` resumes.

        Args:
            *args: The checkpoint's path, and Lightning's other arguments.
            **kwargs: Options that replace the saved ones. Objects and secrets are not saved.

        Examples:
            ```python
            data = SamplingDataModule.load_from_checkpoint("last.ckpt", num_workers=0)
            ```
        """
        try:
            data = super().load_from_checkpoint(*args, **kwargs)
        except SamplingError as error:
            if "sources" in kwargs or not str(error).startswith("sources: None"):
                raise
            raise SamplingError(
                "The checkpoint holds no options of this module. Pass sources=... and the others "
                "to load_from_checkpoint."
            ) from None
        data._core.pending = Pending(lookup_state=data._core.pending.state)
        return data

    @property
    def _running_trainer(self) -> Trainer | None:
        return self.trainer if self.trainer and self.trainer.state.status == "running" else None

    @property
    def _evaluation_core(self) -> Data:
        return self._checkpoint_core or self._core

    @property
    def _resume(self) -> ExactResume | None:
        """The callback that drives this module's run under its Trainer."""
        return ExactResume.find(self.trainer, self)

    def _load_for_evaluation(self, state: Mapping[str, Any] | None) -> None:
        """Have evaluation use the rows that a checkpoint held out, and its classes' numbers."""
        if state and not self._has_loaded_state:
            self._checkpoint_core, self._has_loaded_state = self._core.for_checkpoint(state), True

    def _warn_of_unknown_checkpoint(self, role: str) -> None:
        """Warn if a Trainer evaluates a checkpoint that cannot say which rows it held out."""
        trainer = self._running_trainer
        if (
            not trainer
            or trainer.state.fn == "fit"
            or not trainer.ckpt_path
            or self._has_loaded_state
        ):
            return
        self._checkpoint_core = None
        firsts = (uses[0] for uses in self._core.mixture.uses.values())
        options = [
            f"{use.source.where}.{role}_split"
            for use in firsts
            if use.option == "split" and role in use.held_out
        ]
        if options and trainer.is_global_zero:
            warn(
                f"{join_names(options)}: the rows held out for {trainer.ckpt_path} cannot be "
                "checked, since it has no lightning_sampling state. Keep the source's name, its "
                "rows and its options as they were in training, or evaluate a named split."
            )

    def _seed_fit(self, read_global_seed: Callable[[], int]) -> None:
        """Give a Trainer's first `fit` the global seed, and any later one the seed of the first."""
        if self.trainer and self.trainer.state.fn == "fit":
            earlier = ExactResume.find(self.trainer)
            self._use_seed(earlier.seed if earlier else read_global_seed())

    def _use_seed(self, seed: int | None) -> None:
        if seed is not None and not self._core.must_keep_seed:
            self._core.set_seed(seed)

    def _save_options(self) -> None:
        # A subclass with other arguments saves its own.
        if type(self).__init__ is SamplingDataModule.__init__:
            self.hparams.update(select_saved_options(self._current_options()))

    def _present(self) -> Position:
        return self._core.present(self._own_layout() if self._core.trainer_run else self._layout(1))

    def _add_callbacks(self, trainer: Trainer, trains: bool) -> None:
        """Put ours first, so that a checkpoint that another callback saves has its step's state."""
        callbacks, metrics = internals.callbacks_of(trainer), ExactMetrics.of(trainer)
        first: list[Callback] = [metrics]
        last: list[Callback] = []
        if trains:
            # A subclass or a callback may call `setup` again in the middle of a `fit`.
            existing: dict[type, Any] = {type(callback): callback for callback in callbacks}
            earlier = existing.get(ExactResume)
            resume = self._resume or ExactResume(self, self._core, self._make_steering, earlier)
            resume.prepare_fit()
            epoch_metrics = existing.get(EpochMetrics) or EpochMetrics(metrics)
            before = existing.get(BeforeCallbacks) or BeforeCallbacks()
            first = [resume, epoch_metrics, metrics, before, Announce(resume, self._core)]
            last = [AfterCallbacks(before)]
        our_types = tuple(map(type, first + last))
        others = [callback for callback in callbacks if not isinstance(callback, our_types)]
        internals.set_callbacks(trainer, first + others + last)

    def _make_steering(self, rank: int | None = None, world_size: int | None = None) -> Steering:
        rank, world_size = self._find_rank(rank, world_size)
        overfits = bool(getattr(self.trainer, "overfit_batches", 0))
        return self._core.make_steering(self._layout(world_size), rank, overfits)

    def _make_evaluation_loaders(
        self, purpose: str, rank: int | None, world_size: int | None
    ) -> Any:
        """Return a role's loaders, or raise if a Trainer asks for a role that has no rows."""
        rank, world_size = self._find_rank(rank, world_size)
        size = check_whole_number(
            "eval_batch_size", self.eval_batch_size or self.batch_size, least=1
        )
        has_own_sizes = self.eval_batch_size is None
        self._warn_of_unknown_checkpoint(purpose)
        core = self._evaluation_core
        layout = core.layout(Layout(size, world_size), trains=False, has_own_sizes=has_own_sizes)
        loaders = core.evaluation_loaders(purpose, layout, rank, self._make_loader_factory())
        trainer = self._running_trainer
        if loaders == [] and trainer and trainer.state.fn and trainer.state.fn != "fit":
            hold_out, use_all = "test_split", f"{purpose}_split: train beside split: null"
            if purpose == "val":
                hold_out, use_all = "val_split", "split: null"
            raise SamplingError(
                f"sources: none has the rows that {trainer.state.fn.value} needs. Set {hold_out} "
                "to hold out some of a source that is trained on. To use all of one, give it "
                f"{use_all}."
            )
        return loaders

    def _layout(self, world_size: int) -> Layout:
        batch_size = check_whole_number("batch_size", self.batch_size, least=1)
        world_size = check_whole_number("world_size", world_size, least=1)
        options = self._loader_config()
        layout = Layout(batch_size, world_size, options.drop_last, options.num_workers)
        return self._core.layout(layout)

    def _own_layout(self) -> Layout:
        """Return the training layout for the ranks that this process is among."""
        _, world_size = self._find_rank(None, None)
        return self._layout(world_size)

    def _loader_config(self) -> LoaderConfig:
        return parse_loader({name: getattr(self, name) for name in option_names(LoaderConfig)})

    def _make_loader_factory(self) -> LoaderFactory:
        self._refuse_ignored_attributes()
        config = replace(self._core.mixture.config, **asdict(self._loader_config()))
        return partial(FrameworkLoader, config=config, finish_batch=self._add_varlen_keys)

    def _refuse_ignored_attributes(self) -> None:
        """Raise for an attribute that is named as an option which only the constructor reads."""
        options = self._current_options()
        # Subclasses often keep their own list of class names under that name.
        for name in (self._given.keys() & vars(self).keys()) - {"classes"}:
            value = vars(self)[name]
            # Other values, such as arrays and tables, may not compare with `==`.
            is_comparable = isinstance(value, int | float | str) or callable(value)
            is_same = value == options[name] if is_comparable else value is options[name]
            if not (is_same or (name == "seed" and value in (None, "global"))):
                raise SamplingError(
                    f"data.{name} is {short_repr(value)}, but only the constructor reads that "
                    f"option, and it had {short_repr(options[name])}. Pass it there, or give an "
                    "attribute of your own another name."
                )

    def _current_options(self) -> dict[str, Any]:
        """Return the constructor's arguments that would give this module as it is now."""
        settable = {name: getattr(self, name) for name in _SETTABLE_OPTIONS}
        return self._given | settable | {"seed": self._core.mixture.config.seed}

    def _find_rank(self, rank: int | None, world_size: int | None) -> tuple[int, int]:
        """Return the data-parallel rank and world size, with this process's for any not given."""
        own_rank, own_size = 0, 1
        if self.trainer is not None:
            # It is not `global_rank`: under tensor parallelism, peers must get the same rows.
            if sharding := self.trainer.distributed_sampler_kwargs:
                own_rank, own_size = sharding["rank"], sharding["num_replicas"]
        elif is_distributed():
            own_rank, own_size = dist.get_rank(), dist.get_world_size()
        if rank is None and world_size not in (None, 1, own_size):
            raise SamplingError(f"world_size: {world_size!r} needs a rank too. Pass both.")
        size = (
            own_size
            if world_size is None
            else check_whole_number("world_size", world_size, least=1)
        )
        rank = own_rank % size if rank is None else check_whole_number("rank", rank)
        if rank >= size:
            raise SamplingError(f"rank: {rank} is not below world_size {size}. Count ranks from 0.")
        return rank, size


class _EnsureSetup(Callback):
    """Runs the module's `setup` where a subclass has overridden it without calling `super()`."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        module = internals.datamodule_of(trainer)
        if isinstance(module, SamplingDataModule) and not module._is_set_up:
            SamplingDataModule.setup(module, stage)

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        module = internals.datamodule_of(trainer)
        if not isinstance(module, SamplingDataModule):
            return
        if trainer.state.fn != "fit":
            # Lightning gives a module its state only if its class has the name that it had.
            module._load_for_evaluation(find_state(checkpoint))
        # The checkpoint may have brought another seed.
        module._save_options()


def core_of(module: SamplingDataModule) -> Data:
    """Return a module's core, which our commands and demo tasks use but which is not public."""
    return module._core
