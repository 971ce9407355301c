"""Record what `map`, the tokenizer and the template make of a few training rows.

A function is judged by its results, so an edit or an upgrade that leaves those alone is no change.
Under `map` and `tokens`, the record has a digest and a few sums of floats for each row.

>>> describe_other_results({"map": {"0": [7, [0.5]]}}, {"map": {"0": [7, [0.5000001]]}})
[]
>>> describe_other_results({"map": {"0": [7, [0.5]]}}, {"map": {"0": [8, [0.5]]}})
['map gives other rows than it did']
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_sampling.cache.failures import BadRow
from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.documents import view_sample
from lightning_sampling.lm.packed import WindowPacker
from lightning_sampling.mixture.split import SizedSplit
from lightning_sampling.mixture.used_split import UsedSplit
from lightning_sampling.on_demand.selection import BlockSelection
from lightning_sampling.sources.digests import summarize_result
from lightning_sampling.sources.in_memory import copy_row
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.selection import Selection, evenly_spaced
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.sources.source import Source
from lightning_sampling.streams.batched import unmapped_rows
from lightning_sampling.streams.probe import first_items
from lightning_sampling.streams.source import StreamedSource

Results = dict[str, dict[str, Any]]
"""For `map` and for `tokens`, the result of each of a few rows by the row's name."""

_ROWS = 32
_CHANGES = {
    "map": "map gives other rows than it did",
    "tokens": "its rows have other tokens or masks (the tokenizer, template or fields changed)",
}


def record_results(use: UsedSplit) -> Results:
    """Return the results for a training split. A row that fails, or that varies, is left out.

    There is no entry `map` if it leaves those rows as they are, and no entry at all if they cannot
    be read.
    """
    source = next((each for each in use.sources["train"] if each.size != 0), None)
    has_tokenizer = bool(use.builder.config.lm and use.builder.config.lm.tokenizer is not None)
    if source is None or not (use.source.map or has_tokenizer):
        return {"tokens": {}}
    try:
        results = _summarize(use, source, has_tokenizer)
        if "map" in results and (use.source.on_demand or isinstance(source, StreamedSource)):
            # No cache holds these results, and one with a time in it is never the same.
            again = _summarize(use, source, has_tokenizer)
            for kind, rows in results.items():
                results[kind] = {k: v for k, v in rows.items() if again.get(kind, {}).get(k) == v}
    except SamplingError:
        # What fails here is reported, with its row, when training meets it.
        return {}
    return results


def describe_other_results(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Say what has changed, going by the rows that both have a result for."""
    if saved and now and ("map" in saved) != ("map" in now):
        return [_CHANGES["map"]]
    for kind, change in _CHANGES.items():
        before, after = saved.get(kind, {}), now.get(kind, {})
        if not all(_is_close(before[name], after[name]) for name in before.keys() & after.keys()):
            # Other rows have other tokens, so the first change is the cause.
            return [change]
    return []


class _Probed(NamedTuple):
    """A few rows at each step on their way. A list is empty if the source lacks its step."""

    names: list[str]
    loaded: Sequence[Any]
    mapped: Sequence[Any]
    documents: Sequence[Any]


def _summarize(use: UsedSplit, source: Source, has_tokenizer: bool) -> Results:
    with fork_generators(0):
        if isinstance(source, StreamedSource):
            probed = _probe_stream(source, has_tokenizer)
        else:
            assert isinstance(source, SizedSource)
            probed = _probe_sized(use, source, has_tokenizer)

    def summarize(values: Iterable[Any]) -> dict[str, Any]:
        pairs = zip(probed.names, values, strict=False)
        return {k: list(summarize_result(v)) for k, v in pairs if type(v) is not BadRow}

    results = {"tokens": summarize(map(_describe_document, probed.documents))}
    mapped, loaded = summarize(probed.mapped), summarize(probed.loaded)
    if any(result != loaded.get(name) for name, result in mapped.items()):
        results["map"] = mapped
    return results


def _probe_sized(use: UsedSplit, source: SizedSource, has_tokenizer: bool) -> _Probed:
    rows = source.selection
    indices = evenly_spaced(len(rows), _ROWS)
    if isinstance(rows, BlockSelection):
        indices = np.arange(min(rows.runs.sizes[0], _ROWS))
    indices = indices[~np.isin(rows.numbers_at(indices), source.excluded)]
    numbers, loaded, mapped, documents = rows.numbers_at(indices), [], [], []
    if use.source.map:
        assert isinstance(use.split, SizedSplit)
        loaded = Selection.whole(rows.where, use.split.rows).read_tolerantly(numbers)
        mapped = rows.read_tolerantly(rows.locate(indices))
    # Ids that are stored as they are trained on are not worth a download.
    if has_tokenizer and source.known_columns != ["input_ids"]:
        documents = source.view.read_documents(indices)
    return _Probed(list(map(str, numbers.tolist())), loaded, mapped, documents)


def _probe_stream(source: StreamedSource, has_tokenizer: bool) -> _Probed:
    stream, documents = source.stream, []
    items = first_items(stream, source.excluded, _ROWS)
    # A function may edit its row in place.
    loaded = copy_row(list(unmapped_rows(stream.pipeline, items.values)))
    mapped = list(stream.map_items(items))
    if has_tokenizer and isinstance(stream.packer, WindowPacker):
        samples, _ = stream.packer.encoder(mapped, stream.name_rows(items), keep_going=True)
        documents = [each if isinstance(each, BadRow) else view_sample(each) for each in samples]
    names = [f"{row} of {stream.first_shard + shard}" for _, shard, row in items]
    return _Probed(names, loaded, mapped, documents)


def _describe_document(document: Any) -> Any:
    """Return a document's tokens, and the spans that are trained on."""
    if type(document) is BadRow:
        return document
    spans = [[0, len(document)]] if document.spans is None else document.spans.tolist()
    return document.tokens.tolist(), spans


def _is_close(one: list[Any], other: list[Any]) -> bool:
    (digest, sums), (other_digest, other_sums) = one, other
    pairs = zip(sums, other_sums, strict=False)
    return digest == other_digest and all(
        math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-5) for a, b in pairs
    )
