"""The loader as Accelerate and the Hugging Face `Trainer` want it.

`Accelerator.prepare` would rebuild a loader and shard it again, unless that is prepared already. So
ours says that it is, and from then on does what a prepared one does.
"""

import sys
from collections.abc import Iterator
from typing import Any

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.integrations import bare_loader
from lightning_sampling.integrations.callers import calling_objects
from lightning_sampling.loading.loader import SamplingLoader
from lightning_sampling.loading.samplers import TrainingSampler


class AcceleratedLoader(SamplingLoader):
    _accelerator: Any = None
    end_of_dataloader, remainder = False, 0
    """Accelerate reads these, to step the optimizer at an epoch's last batch."""

    def set_epoch(self, epoch: int) -> None:
        """As `sampler.set_epoch`, for callers that resume by the number of the epoch alone."""
        if not isinstance(sampler := self.steps, TrainingSampler):
            return
        start = sampler.tracker.start
        if start.streams and not sampler.tracker.handed_out and epoch > start.cursor.epoch:
            raise SamplingError(
                f"{listing(f'sources.{name}' for name in start.streams)}: the first epoch asked "
                f"for is {epoch}, but nothing says how far the stream had come, so its rows would "
                "repeat. Call the loader's load_state_dict first."
            )
        sampler.epoch = epoch
        if not sampler.is_in_training and (trainer := _calling_hugging_face_trainer()):
            from lightning_sampling.integrations.hugging_face import training

            training.check_unfollowed(trainer, self)

    def __len__(self) -> int:
        # This call is the first sign that a Hugging Face Trainer has been given the loader.
        if isinstance(self.steps, TrainingSampler) and not self.steps.is_in_training:
            if trainer := _calling_hugging_face_trainer("set_initial_training_values"):
                from lightning_sampling.integrations.hugging_face import training

                if training.can_follow(trainer):
                    training.follow(trainer, self)
        return super().__len__()

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Being asked this is the only sign that a loader gets of `prepare`."""
        caller = sys._getframe(1)
        if caller.f_code.co_name == "prepare_data_loader" and self._accelerator is None:
            self._join(caller.f_locals["self"], caller.f_locals.get("device_placement"))
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        bare_loader.on_iteration(self)
        return self._batches() if self._accelerator is None else self._prepared_batches()

    def _batches(self) -> Iterator[Any]:
        # Not before, since a Trainer may call `iter` before it has read its checkpoint.
        bare_loader.on_first_batch(self)
        yield from super().__iter__()

    def _join(self, accelerator: Any, places: bool | None) -> None:
        parallel = getattr(accelerator, "parallelism_config", None)
        ranks = parallel.data_parallel_size if parallel else accelerator.num_processes
        if self.steps.num_replicas != ranks:
            raise SamplingError(
                f"This loader was made for {self.steps.num_replicas} data-parallel ranks, and "
                f"Accelerate has {ranks}. Make it after the Accelerator, or give train_dataloader "
                "its rank and world_size."
            )
        for option in ("split_batches", "dispatch_batches"):
            if getattr(accelerator, option):
                raise SamplingError(
                    f"Accelerate's {option} does not apply: this loader shards by itself, and its "
                    "batch_size is that of one rank. Turn the option off."
                )
        if isinstance(self.steps, TrainingSampler):
            if accelerator.gradient_accumulation_steps > 1:
                for where in self.config.at_steps:
                    raise SamplingError(
                        f"{where}: counts optimizer steps, which this loader does not see "
                        "under Accelerate's gradient accumulation. Use from_sample or reweight "
                        "for a stage, and exclude in place of a skip."
                    )
            self.steps.goes_on_after_break = True
            # Not as a stateful loader, whose one file every rank would write at once.
            accelerator.register_for_checkpointing(self)
        self._accelerator = accelerator
        self._is_placed = accelerator.device_placement if places is None else places

    def _prepared_batches(self) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        accelerator, sampler = self._accelerator, self.steps
        self.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(self)
        try:
            for done, batch in enumerate(super().__iter__(), start=1):
                if isinstance(sampler, TrainingSampler):
                    self.end_of_dataloader = sampler.tracker.is_epoch_over
                else:
                    self.end_of_dataloader = done == len(sampler)
                if self._is_placed:
                    batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                yield batch
        finally:
            accelerator.gradient_state._remove_dataloader(self)


def _calling_hugging_face_trainer(method: str | None = None) -> Any:
    """Return the trainer that is calling us, from any of its methods or from the one named."""
    if module := sys.modules.get("transformers.trainer"):
        for name, caller in calling_objects():
            if isinstance(caller, getattr(module, "Trainer", ())) and method in (None, name):
                return caller
    return None
