"""Go on with the documents that have not been given, when a resume packs a source otherwise.

A stream packs what is left of its open windows anew, and then reads on. A sized source gets a
remainder: samples that hold the tokens which it still owes, and come before its next pass. A token
may be owed more than once, so a remainder has parts that are packed one by one: those that waited
in an open window, and one for each unfinished pass.

A checkpoint holds no list of those tokens. It holds the old options and how far the pass had come,
from which the old sequences are planned again. A source whose samples are still the same rows, as
on demand, keeps its place. Where none of that can be done, the resume stops.
"""

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.config.lm import LanguageModelConfig
from lightning_sampling.errors import SamplingError
from lightning_sampling.files.formats.tokens import TokenRows
from lightning_sampling.lm.documents import Documents
from lightning_sampling.lm.packed import PackedView, TokenRowView, WindowPacker
from lightning_sampling.lm.remainders import Ranges, all_tokens, keep_ungiven, keep_within
from lightning_sampling.lm.sequences import Sequences, make_plan
from lightning_sampling.mixture.mixture import Mixture, identify_source
from lightning_sampling.mixture.plans import TrainingPlan
from lightning_sampling.on_demand.tokens import TokenBlocks
from lightning_sampling.order.batchers import Cursor
from lightning_sampling.order.integers import Ints, ints, make_key
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.log import pack_ascending, unpack_ascending
from lightning_sampling.order.permutation import full_permutation
from lightning_sampling.order.shuffles import ShuffleSpec, UnfinishedPass, list_unfinished_passes
from lightning_sampling.order.spec import SourceSpec
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.state.position import Position
from lightning_sampling.state.timeline import Timeline
from lightning_sampling.streams.position import StreamPosition, repack_position
from lightning_sampling.streams.source import StreamedSource

_PACKING_OPTIONS = "max_length", "packing", "overflow", "cuts_masked_rows"
_Repackable = PackedView | TokenRowView


class _Stop(NamedTuple):
    """How far a pass had come under one packing. A checkpoint holds the fields in this order.

    Attributes:
        options: The options of `lm` that decide the packing.
        packing_key: The key that shuffled the documents, if any did.
        is_shuffled: The option `shuffle`.
        size: The source's number of samples.
        shuffle: The source's shuffle spec.
        drawn: The number of the source's draws in the epoch so far.
        waiting: The samples that were drawn, and still waited in an open window. The second entry
            has those that waited twice, and so on.
        waiting_in_remainder: Those of an earlier remainder, each by its distance from the end.
    """

    options: Mapping[str, Any]
    packing_key: int | None
    is_shuffled: bool
    size: int
    shuffle: Sequence[Any]
    drawn: int
    waiting: Sequence[str]
    waiting_in_remainder: Sequence[int]

    @property
    def taken(self) -> int:
        """The samples since the shuffle spec began. Below 0, a remainder was under way."""
        return ShuffleSpec(*self.shuffle).offset + self.drawn

    @property
    def passes(self) -> list[UnfinishedPass]:
        shuffle = ShuffleSpec(*self.shuffle)
        return list_unfinished_passes(shuffle, self.drawn, self.size) if self.taken >= 0 else []


class Repacking:
    """Carries the progress of one state's sources over to the packing of the current config.

    Args:
        saved: The state's signature.
    """

    def __init__(self, plan: TrainingPlan, saved: Mapping[str, Any]) -> None:
        self._plan, self._mixture, self._saved = plan, plan.mixture, saved

    def repack_stream(self, name: str, identity: str, at: StreamPosition) -> StreamPosition | None:
        """Return a stream's position under the new packing, or None if more than that changed."""
        opened = self._mixture.opened[name]
        source, options = opened.sources["train"], self._find_saved_options(name)
        if not (isinstance(source, StreamedSource) and opened.lm and options):
            return None
        stream, text = source.stream, json.dumps(options)
        assert isinstance(stream.packer, WindowPacker)
        packer = stream.packer.with_settings(text)
        window = self._mixture.uses[name][0].builder.find_window(packer.lm)
        signature = self._mixture.signature(source)
        signature["stream"] = signature["stream"] | {"shuffle_buffer": window}
        settings = self._mixture.settings | {"lm": self._saved["lm"]}
        if self._identify(name, signature, settings, True) != identity:
            return None
        if stream.self_sharding:
            # Only its own reader can read a lane of such a stream, and so find what is left.
            if at.offsets.any() and name not in self._mixture.renamed:
                raise SamplingError(
                    f"{source.where}: cannot go on under another packing, since it has "
                    "self_sharding. Restore the options of lm, or give the source a new name to "
                    "start it again."
                )
            return None
        return repack_position(at, replace(stream, window=window, packer=packer), text, stream)

    def repack_sized(
        self, position: Position, layout: Layout, changed: Collection[str]
    ) -> tuple[Timeline, dict[str, int | None]]:
        """Return the timeline with a remainder for each sized source that is repacked.

        Also return the keys of those remainders by source, with None for one that needs none.
        `changed` names the sources that have other rows than they had.
        """
        timeline, keys, mixture = position.timeline, dict[str, int | None](), self._mixture
        before = self._plan.order_since_change(position.cursor).spec.sources
        for source in mixture.trainable.values():
            now = mixture.spec.sources[name := source.name]
            then = before.get(mixture.renamed.get(name, name))
            is_packed = self._saved["lm"] and mixture.opened[name].lm
            if not (then and is_packed and isinstance(source, SizedSource)):
                continue
            if then.identity == now.identity:
                continue
            if source.parent in changed:
                self._check_cuts(source, then, position.cursor, layout)
            elif self._keeps_samples(source, then, position.cursor, layout):
                keys[name] = None
            elif stops := self._list_stops(source, then, position, layout):
                entry = now.seed_name or name, now.identity, json.dumps(stops)
                timeline = replace(timeline, remainders=(*timeline.remainders, entry))
                keys[name] = _add_remainder(mixture, name, entry[2])
        return timeline, keys

    def _keeps_samples(
        self, source: SizedSource, then: SourceSpec, cursor: Cursor, layout: Layout
    ) -> bool:
        """Return whether a source's samples are the same rows as under the old packing."""
        if then.row_order != self._mixture.spec.sources[source.name].row_order:
            return False
        shuffle, drawn = self._find_progress(source.name, cursor, layout)
        # Weights and classes are drawn anew in each epoch, so they leave no pass to plan.
        has_plan = isinstance(source.view, PackedView) or shuffle.offset + drawn < 0
        if has_plan and not then.row_order:
            return False
        signature = self._mixture.signature(source)
        return self._identify(source.name, signature, self._saved, False) == then.identity

    def _check_cuts(
        self, source: SizedSource, then: SourceSpec, cursor: Cursor, layout: Layout
    ) -> None:
        """Refuse to cut token files at another length in the middle of a pass.

        Most new rows would hold tokens that were given. The tokens that are left lie in short
        runs, which would teach nothing of a longer context. So the user has to choose.
        """
        if then.row_order or source.name in self._mixture.renamed:
            return
        shuffle, drawn = self._find_progress(source.name, cursor, layout)
        if list_unfinished_passes(shuffle, drawn, then.size or 1):
            self.refuse_new_cuts(source)

    def refuse_new_cuts(self, source: Source) -> None:
        """Raise if a source's token files are now cut into rows of another length."""
        opened, before = self._mixture.opened[source.name], self._saved["lm"]
        if not (isinstance(source, SizedSource) and opened.lm and before):
            return
        rows, old, new = source.selection.rows, before["max_length"], opened.lm.max_length
        is_cut = isinstance(rows, TokenRows | TokenBlocks) and rows.length == new != old
        if not is_cut or opened.config.load.get("row_length"):
            return
        where = opened.config.where
        keep = f"set {where}.load.row_length: {old}"
        if opened.config.load.get("documents") or new < old:
            keep = f"restore lm.max_length: {old}"
        elif isinstance(rows, TokenBlocks) and opened.lm.packing != "none":
            keep += f" and {where}.lm.packing: none"
        restart = "give the source a new name, which starts it again"
        if opened.config.val_split or opened.config.test_split:
            restart += ", and move its val_split and test_split to files that it has not trained on"
        raise SamplingError(
            f"{source.where}: its files are cut into rows at lm.max_length, so rows of {new:,} "
            f"tokens would repeat what it has given. To go on with its other rows, which keep "
            f"their {old:,} tokens, {keep}. For rows of {new:,}, {restart}."
        )

    def _find_progress(self, name: str, cursor: Cursor, layout: Layout) -> tuple[ShuffleSpec, int]:
        """Return a source's shuffle spec without its carried samples, and its draws so far."""
        order, before = self._plan.order_since_change(cursor), self._mixture.renamed.get(name, name)
        number = order.names.index(before)
        drawn = int(self._plan.batcher(layout, cursor).drawn(0)[number])
        shuffle, _ = self._find_shuffle(number, cursor).without_carried(drawn)
        return shuffle, drawn

    def _find_shuffle(self, number: int, cursor: Cursor) -> ShuffleSpec:
        order = self._plan.order_since_change(cursor)
        return order.epoch_order(cursor.epoch).progress[order.names[number]].shuffle

    def _list_stops(
        self, source: SizedSource, then: SourceSpec, position: Position, layout: Layout
    ) -> list[Any]:
        """Return how far a source's pass came under each packing, if it has one to finish."""
        if then.row_order or source.row_order or not isinstance(source.view, _Repackable):
            return []
        mixture, cursor, name = self._mixture, position.cursor, source.name
        opened, options = mixture.opened[name], self._find_saved_options(name)
        assert options and opened.lm
        lm = replace(opened.lm, **options)
        signature = mixture.signature(source) | {"packed rows": then.size}
        if self._identify(name, signature, self._saved, False) == then.identity:
            # Each row was a sample, as it is in token files of full rows under any packing.
            options, lm = options | {"packing": "none"}, replace(lm, packing="none")
        elif self._identify(name, signature, self._saved, True) != then.identity:
            return []
        shuffle, drawn = self._find_progress(name, cursor, layout)
        is_shuffled, builder = self._saved["shuffle"], mixture.uses[source.parent][0].builder
        key = builder.packing_key(name, lm, self._saved["seed"], is_shuffled)
        waiting = self._find_waiting(name, cursor, drawn)
        stop = _Stop(options, key, is_shuffled, then.size or 1, shuffle, drawn, *waiting)
        if stop.taken < 0 or stop.waiting_in_remainder:
            texts = (text for *_, text in position.timeline.remainders)
            earlier = next(t for t in texts if _key_of(then.identity, t) == shuffle.remainder)
            return [*json.loads(earlier), stop]
        return [stop] if stop.passes or stop.waiting else []

    def _find_waiting(self, name: str, cursor: Cursor, drawn: int) -> tuple[list[str], list[int]]:
        """Return a source's samples that wait in a window or are carried, as a `_Stop` has them."""
        names = self._plan.order_since_change(cursor).names
        number = names.index(self._mixture.renamed.get(name, name))
        places, samples = self._plan.locate_waiting(cursor)
        own = ints([places, samples.draws, samples.rows])[:, samples.sources == number]
        (_, rows), in_remainder = self._find_shuffle(number, cursor).without_carried(drawn), []
        for place, draw, row in own.T.tolist():
            shuffle = self._find_shuffle(number, replace(cursor, position=place))
            if (taken := shuffle.offset + draw) < 0 and not shuffle.is_carried(draw):
                in_remainder.append(-taken)
            else:
                rows.append(row)
        unique, times = np.unique(ints(rows), return_counts=True)
        waiting = [pack_ascending(unique[times > fewer]) for fewer in range(times.max(initial=0))]
        return waiting, in_remainder

    def _find_saved_options(self, name: str) -> dict[str, Any] | None:
        """Return the options by which a source was packed, or None if the run had no `lm`."""
        if not self._saved["lm"]:
            return None
        options = {"cuts_masked_rows": False, **self._saved["lm"], **self._find_saved_own_lm(name)}
        return {key: options[key] for key in _PACKING_OPTIONS}

    def _find_saved_own_lm(self, name: str) -> Mapping[str, Any]:
        """Return the options of `lm` that a source had for itself.

        A source that only a reweight turned on is in no signature, and is taken to have kept them.
        """
        saved = self._saved["sources"].get(self._mixture.renamed.get(name, name))
        present = self._mixture.signature(self._mixture.opened[name].sources["train"])
        return dict((present if saved is None else saved).get("lm", {}))

    def _identify(
        self, name: str, signature: dict[str, Any], settings: Mapping[str, Any], is_seeded: bool
    ) -> str:
        """Return the identity that a source's present rows would have under the saved packing."""
        own = self._find_saved_own_lm(name)
        others = {key: value for key, value in signature.items() if key != "lm"}
        return identify_source(others | {"lm": own} if own else others, settings, is_seeded)


def restore_remainders(mixture: Mixture, timeline: Timeline) -> None:
    """Give the mixture each remainder of a run whose source still has the same samples."""
    for seed_name, identity, text in timeline.remainders:
        for name, spec in mixture.spec.sources.items():
            if (seed_name, identity) == (spec.seed_name or name, spec.identity):
                _add_remainder(mixture, name, text)


def _key_of(identity: str, text: str) -> int:
    return make_key("remainder", identity, text) or 1


def _add_remainder(mixture: Mixture, name: str, text: str) -> int:
    """Give the mixture the remainder that a list of `_Stop` in JSON leaves. Return its key."""
    key, number = _key_of(mixture.spec.sources[name].identity, text), mixture.names.index(name)
    if key not in mixture.remainders:
        source, lm = mixture.trainable[number], mixture.opened[name].lm
        assert isinstance(source, SizedSource) and isinstance(source.view, _Repackable) and lm
        stops = [_Stop(*stop) for stop in json.loads(text)]
        view, find_left = source.view, cache(partial(_find_left, stops, lm))

        def add_part(number: int) -> Ints:
            samples = view.add_remainder(f"{number} {text}", lambda docs: find_left(docs)[number])
            return _in_order(samples, stops, mixture.config.shuffle)

        parts = sum(len(stop.waiting) + len(stop.passes) for stop in stops)
        mixture.remainders[key] = np.concatenate(list(map(add_part, range(parts))))
        # A loader starts its workers anew for another object. Running ones lack the new plan.
        mixture.trainable[number] = copy.copy(source)
    return key


def _in_order(samples: Ints, stops: Sequence[_Stop], is_shuffled: bool) -> Ints:
    """Return the samples of a remainder in the order in which they are given."""
    key = make_key("remainder", json.dumps(stops))
    return samples[full_permutation(len(samples), key)] if is_shuffled else samples


def _find_left(
    stops: Sequence[_Stop], lm: LanguageModelConfig, documents: Documents
) -> list[Ranges]:
    """Return the tokens in each part of a remainder, after all the packings that it has had."""
    whole, parts = all_tokens(documents.measure()), list[Ranges]()
    for count, stop in enumerate(stops, 1):
        old = replace(lm, **stop.options)
        plan, stats = make_plan(documents, old, stop.packing_key)
        assert plan is not None
        sequences = Sequences(documents, old, plan, stats, keeps_tail=False)
        parts = _find_left_of_parts(parts, stops[:count], sequences, old, documents)
        for text in stop.waiting:
            # A window needs `packing: none`, under which no seed arranges the samples.
            parts.append(keep_ungiven(whole, whole, sequences.ranges_in(unpack_ascending(text), 0)))
        for each in stop.passes:
            undrawn, seed = each.locate(stop.size)
            halves = np.setdiff1d(np.arange(stop.size), undrawn), np.sort(undrawn)
            seed = 0 if stop.packing_key is None else seed
            parts.append(keep_ungiven(whole, *(sequences.ranges_in(n, seed) for n in halves)))
    return parts


def _find_left_of_parts(
    parts: list[Ranges],
    stops: Sequence[_Stop],
    sequences: Sequences,
    lm: LanguageModelConfig,
    documents: Documents,
) -> list[Ranges]:
    """Return what the last stop had not given of a remainder's parts, which `lm` had packed."""
    stop, left, later = stops[-1], list(parts), 0
    for number, part in reversed(list(enumerate(parts))):
        if lm.packing == "none":
            samples = keep_within(sequences.pieces, part, documents.measure(), lm.packing)[1]
        else:
            plan, stats = make_plan(documents, lm, None, left=part)
            if plan is None:
                continue
            sequences = Sequences(documents, lm, plan, stats, keeps_tail=True)
            samples = np.arange(sequences.packing.count())
        samples, later = _in_order(samples, stops[:-1], stop.is_shuffled), later + len(samples)
        from_end = later - np.arange(len(samples))
        is_left = (from_end <= -stop.taken) | np.isin(from_end, stop.waiting_in_remainder)
        halves = np.sort(samples[~is_left]), np.sort(samples[is_left])
        left[number] = keep_ungiven(part, *(sequences.ranges_in(n, 0) for n in halves))
    return left
