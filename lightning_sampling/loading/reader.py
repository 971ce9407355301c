"""Turn a task into a batch: read, transform, pick fields, collate. This runs in the workers."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from typing import Any

from torch.utils.data import Dataset

from lightning_sampling.errors import SamplingError, cause, listing
from lightning_sampling.lm.batch import LanguageModelBatch
from lightning_sampling.loading.collate import collate
from lightning_sampling.loading.feeds import Feed, Feeds
from lightning_sampling.loading.gather import Gather
from lightning_sampling.loading.origin import rows_in
from lightning_sampling.loading.tasks import Receipt, Task, by_source
from lightning_sampling.plan.integers import make_key
from lightning_sampling.sources.lane_reader import Drawn, LaneReader
from lightning_sampling.sources.randomness import borrowed, reseed
from lightning_sampling.sources.rows import Selection, row_error
from lightning_sampling.sources.stream import Stream


class BatchReader(Dataset[Any]):
    def __init__(self, all_feeds: Feeds, part: str, feeds: Mapping[int, Feed], size: int) -> None:
        mixture = all_feeds.mixture
        config, lm = mixture.config, mixture.config.lm
        self.feeds, self._size = feeds, size
        self._columns = all_feeds.shared_columns(part)
        self._seed = config.seed if part == "train" else make_key(config.split_seed, part)
        self._per_source = config.batching == "per_source"
        self._padding: dict[str, Any] | None = None
        if lm:
            default_pad = mixture.tokenizer.pad_id if mixture.tokenizer else 0
            self._padding = {
                "pad_id": default_pad if lm.pad_id is None else lm.pad_id,
                "pad_side": lm.pad_side,
                "pad_to_multiple_of": lm.pad_to_multiple_of,
                "length": None if lm.packing == "none" else lm.max_length,
            }
        self._gathers: dict[int | None, Gather | None] = {}
        self._lanes: dict[tuple[int, int], tuple[int, LaneReader]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Addresses and open files mean nothing in another process."""
        return {**vars(self), "_gathers": {}, "_lanes": {}}

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, bundle: list[Task | None]) -> list[tuple[Any, Receipt]]:
        return list(map(self.read, bundle))

    def read(self, task: Task | None) -> tuple[Any, Receipt]:
        receipt = Receipt()
        if task is None:
            return None, receipt
        gather = self.gather_for(int(task.sources[0]) if self._per_source else None)
        batch = gather(task.sources, task.addresses) if gather else None
        return (self._collate(self.rows(task, receipt), task) if batch is None else batch), receipt

    def rows(self, task: Task, receipt: Receipt) -> list[Any]:
        rows: list[Any] = [None] * len(task.sources)
        for source, places in by_source(task.sources).items():
            values = self._read(source, places, task, receipt)
            if len(places) == len(rows):
                return values
            for place, value in zip(places, values, strict=True):
                rows[place] = value
        return rows

    def _read(self, source: int, places: list[int], task: Task, receipt: Receipt) -> list[Any]:
        feed = self.feeds[source]
        draws: Iterator[tuple[int, ...]]
        if isinstance(feed.samples, Stream):
            values, laps, origins = self._take(source, feed.samples, places, task, receipt)
            # By the row itself, since which draw it is depends on the layout.
            firsts = zip(laps, accumulate(origins.sizes, initial=0), strict=False)
            draws = ((lap, origins.parts[at], origins.rows[at]) for lap, at in firsts)
        else:
            values = feed.samples.read(task.addresses[places], task.deals.get(source, 0))
            draws = ((task.epoch, int(task.draws[place])) for place in places)
        if not (feed.transform or feed.fields):
            return values
        finished: list[Any] = []
        with borrowed() if feed.transform else nullcontext():
            for value in values:
                if feed.transform:
                    reseed(make_key(self._seed, "transform", feed.name, *next(draws)))
                try:
                    finished.append(feed.finish(value))
                except Exception as error:
                    held = rows_in(feed.samples, task, receipt, source, places)[len(finished)]
                    row = listing(f"{row} of {file}" if file else row for file, row in held)
                    raise row_error(feed.where, row, "transform", error) from error
        return finished

    def gather_for(self, source: int | None) -> Gather | None:
        """The fast path for one source's batches, or for mixed ones, if they have one."""
        if source not in self._gathers:
            feeds = self.feeds if source is None else {source: self.feeds[source]}
            self._gathers[source] = self._make_gather(feeds)
        return self._gathers[source]

    def _make_gather(self, feeds: Mapping[int, Feed]) -> Gather | None:
        views, columns = {}, {}
        for source, feed in feeds.items():
            is_plain = not (feed.transform or feed.collate_fn)
            view = feed.samples.rows.arrow if isinstance(feed.samples, Selection) else None
            if view is None or not is_plain:
                return None
            named = feed.fields or {name: name for name in view.all_columns}
            own = {key: named.get(key) for key in self._columns or named}
            if not own or not set(own.values()) <= set(view.table.column_names):
                return None
            views[source] = replace(view, table=view.table.select(list(own.values())))
            columns[source] = tuple(own)
        return Gather(views, min(columns.values())) if len(set(columns.values())) == 1 else None

    def _take(
        self, source: int, stream: Stream, places: list[int], task: Task, receipt: Receipt
    ) -> Drawn:
        ticket, serials = task.tickets[source], task.addresses[places].tolist()
        history, lane = self._lanes.pop((source, ticket.lane), (None, None))
        if lane is None or history != ticket.history or lane.state.serial > serials[0]:
            lane = LaneReader(stream, ticket.lane, ticket.lanes, ticket.state)
        drawn = lane.take(serials)
        # Put back only now, so that a lane which failed half-way is not used again.
        self._lanes[source, ticket.lane] = ticket.history, lane
        receipt.lanes[source] = lane.state
        receipt.streamed[source] = drawn.origins
        return drawn

    def _collate(self, rows: list[Any], task: Task) -> Any:
        if own := self.feeds[int(task.sources[0])].collate_fn:
            return own(rows)
        try:
            if self._padding is None:
                return collate(rows, self._columns)
            return LanguageModelBatch.from_samples(rows, **self._padding)
        except Exception as error:
            names = listing(self.feeds[source].where for source in by_source(task.sources))
            reason = error if isinstance(error, SamplingError) else cause(error)
            raise SamplingError(f"{names}: a batch cannot be collated: {reason}") from error
