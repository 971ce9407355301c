"""Find the samples of any training step without running up to it."""

from collections.abc import Mapping

from lightning_sampling.errors import SamplingError, listing
from lightning_sampling.loading.feeds import Feed
from lightning_sampling.loading.samplers import locate
from lightning_sampling.loading.tasks import Task, by_source
from lightning_sampling.mixture import Mixture
from lightning_sampling.plan.integers import ints
from lightning_sampling.plan.layout import Layout
from lightning_sampling.plan.steps import Cursor
from lightning_sampling.sources.stream import Stream


def first_batch(mixture: Mixture, layout: Layout, cursor: Cursor) -> int:
    """The `batch_idx` with which a run goes on from a cursor."""
    return mixture.steps(layout, Cursor(cursor.epoch)).count - mixture.steps(layout, cursor).count


def task_at(
    mixture: Mixture, feeds: Mapping[int, Feed], layout: Layout, cursor: Cursor, batch_idx: int
) -> Task:
    """A whole global batch, in the run that goes on from `cursor` or that led up to it."""
    first = first_batch(mixture, layout, cursor)
    if batch_idx < first:
        cursor, first = Cursor(cursor.epoch), 0
    steps = mixture.steps(layout, cursor)
    if not 0 <= batch_idx < first + steps.count:
        raise SamplingError(
            f"batch_idx: there is no step {batch_idx:,} in epoch {cursor.epoch}, which has "
            f"{first + steps.count:,} on {layout.world_size} ranks. Count from 0 in each epoch."
        )
    block = steps.block(ints([batch_idx - first]), rank=None)
    present = [feeds[source] for source in by_source(block.sources)]
    if streams := [feed.where for feed in present if isinstance(feed.samples, Stream)]:
        raise SamplingError(
            f"{listing(streams)}: a stream has no random access, so this step's rows cannot be "
            "looked up. Record data.origin while training."
        )
    addresses = locate(block.sources, steps.order.rows(block.sources, block.draws), feeds)
    return Task(block.sources, addresses, block.draws, cursor.epoch, mixture.deals(steps.order))
