"""Bring a saved state of any release to the newest format. `upgrade` is the only entry.

| written by | `version` | lacks |
|---|---|---|
| The first release | 1 | `history`, `encoding`, and each stream's `identity` |
| The second release | 2, or 1 while the first release could read the state | |

Neither has `data`, which is needed before the sources are opened (see `release_data.py`). Neither
says of a stream that it `replaces in turn`, which both did, or has its `division`. Under a Trainer,
both saved `plateau` in place of `due` and `monitored`.

What the first release did not save is worked out from the counts that it did save, and from the
sources as they are now.
"""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from itertools import chain, islice
from typing import Any, NamedTuple

from lightning_sampling.files.formats.delimited import scan_column_types
from lightning_sampling.lm.chat.turns import Conversation, Turn, without_nulls
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.forms import Completion, Document
from lightning_sampling.lm.packed import PackedView
from lightning_sampling.lm.tokenizer import TransformersTokenizer
from lightning_sampling.mixture.mixture import Mixture, identify_source
from lightning_sampling.order.history import History
from lightning_sampling.order.layout import Layout
from lightning_sampling.order.schedule import Point
from lightning_sampling.order.shares import apportion
from lightning_sampling.order.spec import MixtureSpec, SourceSpec, StageSpec
from lightning_sampling.sources.fields import as_mapping, pick
from lightning_sampling.sources.randomness import fork_generators
from lightning_sampling.sources.sized import SizedSource
from lightning_sampling.state.format import (
    check_format,
    dump_history,
    read_cursor,
    read_stream,
)
from lightning_sampling.state.position import Position
from lightning_sampling.state.signature import (
    describe_resharding,
    extract_source_signature,
    list_differences,
    make_signature,
    without_added_stages,
)
from lightning_sampling.state.steering import Steering
from lightning_sampling.state.timeline import Pace, Timeline
from lightning_sampling.streams.division import Division
from lightning_sampling.streams.lane_reader import LaneReader
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.shards import FileShard
from lightning_sampling.streams.source import StreamedSource
from lightning_sampling.streams.stream import Stream

_RETOKENIZED = (
    "has other tokens than when it was saved, because this release corrects how chats, tool calls "
    "and completions are tokenized (see them with data.show, or finish the run on the release "
    "that saved it; if the chat template prints the date, set lm.template_args.today to the day "
    "on which it was tokenized)"
)
_LOST_WEIGHTS = (
    "The first release did not save the weights of a stage in mid-epoch, and the config no longer "
    "has them, so rows that were trained on may come again. To be exact, resume once under the old "
    "config and save."
)

_MAX_REPLAYED_EPOCHS = 1000
_MAX_CHECKED_WINDOWS = 4
"""Every rank reads these windows. In the rest, a stream still notices a changed sample count."""

_MAX_CHECKED_FILES = 128
"""This covers every file of a stream that is sampled whole."""

_FIRST_RELEASE_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_FIRST_RELEASE_ROLES |= dict.fromkeys(
    ("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"
)


class Caveats(NamedTuple):
    """What `upgrade` could not carry over exactly. It is never saved."""

    changed_sources: Mapping[str, str] = {}
    """The sources whose samples this release makes differently, each with the reason."""
    inexact_history: str = ""
    """Why the order up to the saved position is only a guess, or empty if it is known."""


def upgrade(state: Mapping[str, Any], steering: Steering) -> Mapping[str, Any]:
    """Return a state whose position is in the newest format, with any `Caveats` under `caveats`.

    `steering` is that of the run which loads the state. The given state is not modified.
    """
    check_format(state)
    state = _add_stream_fields(state, steering.plan.mixture)
    if "history" not in state:
        state = _add_history(state, steering)
    state = _upgrade_streams(state, steering.plan.mixture)
    if plateau := state.get("plateau"):
        # These are the values that plateau schedulers had yet to be stepped with.
        state = {**state, "due": {"epoch_schedulers": True}, "monitored": plateau}
    return state


def read_stream_layout(state: Mapping[str, Any]) -> tuple[int, int] | None:
    """Return the `stream_layout` of a state's run, or None if it has none to keep."""
    if "stream_layout" in state:
        return tuple(state["stream_layout"])
    lanes = max((stream["lanes"] for stream in state["streams"].values()), default=1)
    return _infer_division(state, lanes)[:2] if lanes > 1 and state["version"] < 3 else None


def _infer_division(state: Mapping[str, Any], lanes: int) -> Division:
    """Return the division of an earlier release: a lane for each reader, for each rank, or one."""
    ranks = math.gcd(state["layout"]["world_size"], lanes)
    return Division(ranks, lanes // ranks, lanes, lanes)


def _add_stream_fields(state: Mapping[str, Any], mixture: Mixture) -> dict[str, Any]:
    streams = {name: dict(stream) for name, stream in state["streams"].items()}
    for name, stream in streams.items():
        if "identity" not in stream:
            stream["identity"] = _compute_identity(state["mixture"], name, mixture)
        stream.setdefault("division", _infer_division(state, stream["lanes"]))
    return {**state, "streams": streams}


def _upgrade_streams(state: Mapping[str, Any], mixture: Mixture) -> dict[str, Any]:
    """Return a state whose streams, running or paused, keep an earlier release's replacements."""
    history, caveats = json.loads(state["history"]), state.get("caveats", Caveats())
    streams = {name: dict(stream) for name, stream in state["streams"].items()}
    changed = dict(caveats.changed_sources)
    for name, stream in (*streams.items(), *history["parked"].items()):
        stream.setdefault("division", _infer_division(state, stream["lanes"]))
        if "replaces in turn" not in stream:
            stream["replaces in turn"] = True
            if reason := _describe_widened_column(name, mixture):
                changed[name] = reason
    caveats = caveats._replace(changed_sources=changed)
    return {**state, "streams": streams, "history": json.dumps(history), "caveats": caveats}


def _describe_widened_column(name: str, mixture: Mixture) -> str | None:
    """Describe a CSV column in which a stream now reads cells that were bad rows, if it has one.

    Earlier releases took each file's types from its first rows alone.
    """
    source = mixture.opened[name].sources.get("train") if name in mixture.opened else None
    if not (isinstance(source, StreamedSource) and source.bad_rows.limit):
        return None
    files = (shard.file for shard in source.stream.shards if isinstance(shard, FileShard))
    for file in islice((file for file in files if file.cell_types), _MAX_CHECKED_FILES):
        if types := scan_column_types(file, characters=0):
            now = types.resolve(file.cell_types)
            for column, kind in types.resolve({}).items():
                if kind not in ("text", now[column]):
                    dtype = kind if kind in ("int", "bool") else "float"
                    return (
                        f"reads the column {column!r} of {file.name} in a wider type than when it "
                        "was saved, so that cells which were bad rows are now trained on (for the "
                        f"rows that it had, set load.dtype: {{{column}: {dtype}}})"
                    )
    return None


def _add_history(state: Mapping[str, Any], steering: Steering) -> dict[str, Any]:
    """Return a state of the first release with the history that it implies, and the caveats."""
    mixture, saved_signature, cursor = steering.plan.mixture, state["mixture"], read_cursor(state)
    retokenized = _find_retokenized(saved_signature, state["streams"], steering)
    comparable = without_added_stages(steering.plan, saved_signature, cursor)
    if retokenized or list_differences(saved_signature, make_signature(comparable)):
        spec, is_exact = _infer_spec(saved_signature, mixture, cursor.point, retokenized)
    else:
        spec, is_exact = comparable.spec, True
    history = History((spec,))
    position = Position(replace(cursor, history=history), state["turn"])
    position = replace(position, timeline=_infer_timeline(state, position, steering))
    caveats = Caveats(dict.fromkeys(retokenized, _RETOKENIZED), "" if is_exact else _LOST_WEIGHTS)
    return {**state, "history": dump_history(history, position), "caveats": caveats}


def _compute_identity(saved_signature: Mapping[str, Any], name: str, mixture: Mixture) -> str:
    """Return the identity that a source had when it was saved, or "" if it has left the config."""
    source = mixture.opened[name].sources.get("train") if name in mixture.opened else None
    if source is None:
        return ""
    source_signature = extract_source_signature(saved_signature["sources"][name])
    return identify_source(source_signature, saved_signature, source.is_seeded)


def _infer_spec(
    saved_signature: Mapping[str, Any], mixture: Mixture, point: Point, retokenized: Collection[str]
) -> tuple[MixtureSpec, bool]:
    """Return the mixture spec behind a saved signature, and whether it is exact up to a point."""
    sources, weights = {}, {}
    for name, entry in sorted(saved_signature["sources"].items()):
        rows, options = entry.get("packed rows", entry.get("training rows")), entry["options"]
        ceilings = [] if options["max_samples"] is None else [options["max_samples"]]
        if options["fraction"] is not None:
            size = rows or (name in mixture.spec.sources and mixture.spec.sources[name].size)
            if size:
                ceilings.append(math.floor(size * Fraction(str(options["fraction"]))))
        ceiling = min(ceilings, default=None)
        budget = ceiling or 0
        if rows and options["fraction"] is None:
            budget = min([rows, *ceilings])
        weights[name] = Fraction(str(budget if options["weight"] is None else options["weight"]))
        known_as = "" if name in retokenized else _compute_identity(saved_signature, name, mixture)
        sources[name] = SourceSpec(rows, entry["resample"], ceiling, known_as)
    stages, is_exact = _infer_stages(saved_signature, sources, weights, mixture.spec, point)
    settings = (saved_signature[key] for key in ("seed", "shuffle", "batching", "epoch_size"))
    seed, shuffle, batching, epoch_size = settings
    return MixtureSpec(seed, shuffle, batching, epoch_size, sources, stages), is_exact


def _infer_stages(
    saved_signature: Mapping[str, Any],
    sources: Mapping[str, SourceSpec],
    weights: dict[str, Fraction],
    current: MixtureSpec,
    point: Point,
) -> tuple[tuple[StageSpec, ...], bool]:
    """Return stages that give the saved counts, and whether they are exact up to a point.

    The first release saved each stage's counts for a whole epoch, which do not settle its counts
    for part of one. So the sources' `weights` and those of the `current` config are tried. If
    neither gives the counts, the counts serve as weights, which is exact only for whole epochs.
    """
    epoch_size, starts = saved_signature["epoch_size"], [0, *saved_signature["schedule"]]
    ceilings = [source.ceiling for source in sources.values()]
    weights_by_start = {
        stage.from_sample or (stage.from_epoch or 0) * epoch_size: stage.weights
        for stage in current.stages
    }
    stages, is_exact = [], True
    for number, start in enumerate(starts):
        counts = [saved_signature["sources"][name]["samples per epoch"][number] for name in sources]
        overrides = weights_by_start.get(start, {})
        configured = {name: overrides.get(name, weights[name]) for name in sources}
        for candidate in [weights, configured] if number == 0 else [configured]:
            if apportion(epoch_size, list(candidate.values()), ceilings) == counts:
                weights = candidate
                break
        else:
            weights = dict(zip(sources, map(Fraction, counts), strict=True))
            mid_epoch_edges = [edge for edge in starts[number : number + 2] if edge % epoch_size]
            if any((edge // epoch_size, 0) < point for edge in mid_epoch_edges):
                is_exact = False
        stages.append(StageSpec(None, start, weights))
    return tuple(stages), is_exact


def _infer_timeline(state: Mapping[str, Any], saved: Position, steering: Steering) -> Timeline:
    """Return the timeline of an unbroken run on the saved layout, if that ends where the state did.

    Otherwise return one that holds only the saved layout and the saved step.
    """
    step = state.get("trainer", {}).get("logger_step", saved.turn)
    layout = Layout(drop_last=steering.layout.drop_last, **state["layout"])
    if step and saved.cursor.epoch <= _MAX_REPLAYED_EPOCHS:
        batches_per_step = -(-saved.turn // step) or 1
        start = Position(saved.cursor.at_epoch(0)).with_step_rate(0, (batches_per_step, 1))
        replayed = Steering(steering.plan, layout, is_timed=False).simulate(start, None, step)
        if (replayed.turn, replayed.cursor.point) == (saved.turn, saved.cursor.point):
            return replayed.timeline
    return Timeline(first_layout=layout.plain).with_pace(Pace(step, saved.turn))


def _find_retokenized(
    saved_signature: Mapping[str, Any], streams: Mapping[str, Any], steering: Steering
) -> list[str]:
    """Return the names of the sources whose tokens differ from the first release's.

    That release rendered a row's turns as they stood, and tokenized a completion apart from its
    prompt. Other tokens are packed into other samples, among which the saved position is void.
    """
    mixture, names = steering.plan.mixture, []
    if not mixture.tokenizer:
        return []
    for source in mixture.sources("train").values():
        name, encoder = source.name, mixture.opened[source.name].encoder
        assert encoder is not None
        if isinstance(source, StreamedSource) and _is_continued(name, streams, steering):
            rows = _read_open_windows(
                source.stream, read_stream({**streams[name], "replaces in turn": True})
            )
            if any(_is_newly_masked(encoder, row) or _has_new_text(encoder, row) for row in rows):
                names.append(name)
        elif isinstance(source, SizedSource) and isinstance(source.view, PackedView):
            if _has_new_tokens(source, encoder, saved_signature["sources"].get(name, {})):
                names.append(name)
    return names


def _is_continued(name: str, streams: Mapping[str, Any], steering: Steering) -> bool:
    """Return whether a stream was saved, and could go on from there under the current config."""
    return (
        name in streams
        and streams[name]["identity"] == steering.plan.mixture.spec.sources[name].identity
        and not describe_resharding(name, streams[name]["lanes"], steering)
    )


def _read_open_windows(stream: Stream, position: StreamPosition) -> Iterator[Any]:
    """Yield the rows of a stream that are partly trained on. Later rows are not packed yet."""
    windows = (
        (lane, state, window)
        for lane, state in position.states.items()
        for window in filter(None, (state.current, *state.waiting))
    )
    for lane, state, window in islice(windows, _MAX_CHECKED_WINDOWS):
        yield from LaneReader(stream, lane, position.division, state).rows_in(window)


def _has_new_tokens(source: SizedSource, encoder: Encoder, saved_entry: Mapping[str, Any]) -> bool:
    """Return whether a cached source has the rows that it was saved with, but other tokens."""
    if source.rows != saved_entry.get("training rows"):
        return False
    stats = source.stats
    assert stats is not None
    if stats["tokens"] != saved_entry.get("tokens"):
        return True
    if not stats["untrainable_documents"]:
        return False
    with fork_generators(0):
        rows = chain.from_iterable(map(source.selection.read, source.selection.chunks(1024)))
        return any(_is_newly_masked(encoder, row) for row in rows)


def _is_newly_masked(encoder: Encoder, row: Any) -> bool:
    """Return whether a chat has no trained answer now, but had one in the first release.

    That release read only a turn's `weight`, and no other key that masks a turn.
    """
    for document in _read_documents(encoder, row):
        if isinstance(document, Conversation):
            answers = [turn for turn in document.turns if turn.is_answer]
            if not any(turn.is_trained for turn in answers):
                return any(turn.extras.get("weight") != 0 for turn in answers)
    return False


def _has_new_text(encoder: Encoder, row: Any) -> bool:
    """Return whether the first release rendered or tokenized a row differently."""
    documents, tokenizer = _read_documents(encoder, row), encoder.tokenizer
    chosen = (as_mapping(pick(row, encoder.fields)) or {}).get("chosen")
    for document in documents:
        if isinstance(document, Conversation):
            if _is_rendered_differently(encoder, document):
                return True
        elif isinstance(document, Completion):
            if document is documents[0] and len(documents) > 1 and document.answer != chosen:
                # The answers repeat the prompt, which the first release kept twice.
                return True
            if isinstance(tokenizer, TransformersTokenizer):
                if _depends_on_prompt(tokenizer, document):
                    return True
    return False


def _is_rendered_differently(encoder: Encoder, chat: Conversation) -> bool:
    messages, tokenizer = list(map(_to_first_release_message, chat.turns)), encoder.tokenizer
    if not isinstance(tokenizer, TransformersTokenizer):
        return [message["role"] for message in messages] != [turn.role for turn in chat.turns]
    template = tokenizer.renderer.template(bool(chat.tools))
    text = template.try_render(messages, chat.tools)
    return text != tokenizer.renderer(chat).text or template.makes_up_the_date


def _depends_on_prompt(tokenizer: TransformersTokenizer, completion: Completion) -> bool:
    """Return whether an answer has other tokens after its prompt than by itself."""
    ids, [(begin, _)], _ = tokenizer.encode_completions([completion])[0]
    alone = tokenizer.encode([completion.answer])[0]
    if alone[-1:] != [tokenizer.eos_id]:
        alone = [*alone, tokenizer.eos_id]
    return ids[begin if completion.prompt else -len(alone) :] != alone


def _read_documents(encoder: Encoder, row: Any) -> Sequence[Document]:
    return encoder.forms.read(pick(row, encoder.fields))[0]


def _to_first_release_message(turn: Turn) -> dict[str, Any]:
    """Return a turn as the first release gave it to a chat template."""
    keys = without_nulls(turn.given or {"content": turn.text})
    content = keys.pop("content", None) or keys.pop("value", "")
    role = _FIRST_RELEASE_ROLES.get(turn.speaker, turn.speaker)
    return {**keys, "role": role, "content": content}
