"""Does for our loader what Accelerate does for a loader that it has prepared.

`Accelerator.prepare` would rebuild a loader and shard it again, so ours claims to be prepared
already. This adapter then moves its batches to the device, marks each epoch's last batch, has
`save_state` save its state, and tells its run where the optimizer steps are.
"""

from collections.abc import Iterator
from typing import Any

from lightning_sampling.errors import SamplingError
from lightning_sampling.loader.loader import SamplingLoader
from lightning_sampling.loader.samplers import TrainingSampler
from lightning_sampling.state.run_state import LoopRun


class AccelerateAdapter:
    """Joins one loader to an `Accelerator`, and is the `Accumulator` of that loader's run.

    Args:
        moves_batches: The `device_placement` of `prepare`, or None for the Accelerator's own.
    """

    def __init__(
        self, accelerator: Any, loader: SamplingLoader, moves_batches: bool | None
    ) -> None:
        self._accelerator = accelerator
        self._moves_batches = moves_batches
        if moves_batches is None:
            self._moves_batches = accelerator.device_placement
        self._check_options(loader)
        if isinstance(loader.step_sampler, TrainingSampler):
            loader.step_sampler.use_accumulator(self)
            # As a stateful loader, it would have one file that every rank writes at once.
            accelerator.register_for_checkpointing(loader)

    @property
    def batches_per_step(self) -> int:
        return int(self._accelerator.gradient_accumulation_steps)

    def has_stepped(self) -> bool:
        """Return whether the last batch in `accelerator.accumulate` ended an optimizer step."""
        return bool(self._accelerator.sync_gradients)

    def restart(self, batch_idx: int | None) -> None:
        """Reset Accelerate's count of accumulated batches, for a run that resumes.

        `load_state` restores that count, but not the gradients that it had counted.
        """
        accelerator = self._accelerator
        if batch_idx is not None and accelerator.gradient_state.sync_with_dataloader:
            accelerator.step = batch_idx
        else:
            accelerator.step -= accelerator.step % self.batches_per_step

    def serve(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches of one iteration, as a prepared loader does."""
        from accelerate.utils import send_to_device

        accelerator, sampler = self._accelerator, loader.step_sampler
        is_training = isinstance(sampler, TrainingSampler)
        loader.end_of_dataloader = False
        accelerator.gradient_state._add_dataloader(loader)
        try:
            for count, batch in enumerate(batches, start=1):
                # An epoch's last batch ends the accumulation.
                is_last = sampler.run.is_epoch_over if is_training else count == len(sampler)
                loader.end_of_dataloader = is_last
                if self._moves_batches:
                    batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                counted = accelerator.step
                yield batch
                if is_training and not is_last and accelerator.step == counted:
                    self._refuse_unseen_steps(loader)
        finally:
            accelerator.gradient_state._remove_dataloader(loader)

    def _check_options(self, loader: SamplingLoader) -> None:
        """Raise if the Accelerator's options would divide or count the batches in another way."""
        accelerator, sampler = self._accelerator, loader.step_sampler
        parallelism = getattr(accelerator, "parallelism_config", None)
        ranks = parallelism.data_parallel_size if parallelism else accelerator.num_processes
        if sampler.num_replicas != ranks:
            raise SamplingError(
                f"This loader was made for {sampler.num_replicas} data-parallel ranks, and "
                f"Accelerate has {ranks}. Make it after the Accelerator, or give train_dataloader "
                "its rank and world_size."
            )
        for option in ("split_batches", "dispatch_batches"):
            if getattr(accelerator, option):
                raise SamplingError(
                    f"Accelerate's {option} does not apply: this loader shards by itself, and its "
                    "batch_size is that of one rank. Turn the option off."
                )
        steps_span_epochs = not accelerator.gradient_state.sync_with_dataloader
        if isinstance(sampler, TrainingSampler) and steps_span_epochs and self.batches_per_step > 1:
            for skip in loader.config.skip:
                raise SamplingError(
                    f"{skip.where}: skips whole optimizer steps of an epoch, and under "
                    "Accelerate's sync_with_dataloader=False a step can span two epochs. Leave "
                    "that option on, or use exclude in place of the skip."
                )

    def _refuse_unseen_steps(self, loader: Any) -> None:
        """Refuse what counts optimizer steps, in a loop that accumulates gradients on its own."""
        is_loop = isinstance(loader.step_sampler.run, LoopRun)
        if is_loop and self.batches_per_step > 1 and self.has_stepped():
            for where in loader.config.at_steps:
                raise SamplingError(
                    f"{where}: counts optimizer steps, but a batch went by outside "
                    "accelerator.accumulate, so they cannot be seen. Train on each batch within "
                    "`with accelerator.accumulate(model):`, or use from_sample for a stage."
                )
