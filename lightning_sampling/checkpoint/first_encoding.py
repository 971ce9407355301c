"""Whether a checkpoint that names no `encoding` still has its place among a source's samples.

Such a checkpoint counted the samples of encoding 1, which rendered a row's turns as they stood and
tokenized a completion by itself. Where that gave other tokens, packing gives other samples.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

from lightning_sampling.lm.chat.turns import Conversation, Turn, without_nulls
from lightning_sampling.lm.encoder import Encoder
from lightning_sampling.lm.forms import Completion, Document
from lightning_sampling.lm.packed import PackedSource
from lightning_sampling.lm.tokenizer import TransformersTokenizer
from lightning_sampling.mixture.mixture import Mixture
from lightning_sampling.sources.fields import as_mapping, pick
from lightning_sampling.sources.randomness import borrowed
from lightning_sampling.sources.selection import Selection
from lightning_sampling.streams.lane_reader import LaneReader
from lightning_sampling.streams.position import StreamPosition
from lightning_sampling.streams.source import StreamedSource
from lightning_sampling.streams.stream import Stream

REASON = (
    "has other tokens than when it was saved, because this release corrects how chats, tool calls "
    "and completions are tokenized (see them with data.show, or finish the run on the release "
    "that saved it; if the chat template prints the date, set lm.template_args.today to the day "
    "on which it was tokenized)"
)

_MOST_WINDOWS = 4
"""Every rank reads them. In the others, a stream still notices another number of samples."""
_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")


def retokenized(
    mixture: Mixture, saved: Mapping[str, Any], streams: Mapping[str, StreamPosition]
) -> Iterator[str]:
    """The names of the sources that are affected. `saved` is the signature of each."""
    for source in mixture.sources("train").values() if mixture.tokenizer else ():
        name, encoder = source.name, mixture.opened[source.name].encoder
        if isinstance(source, StreamedSource) and name in streams:
            rows = _open_rows(source.stream, streams[name])
            if any(_is_silenced(encoder, row) or _has_other_text(encoder, row) for row in rows):
                yield name
        elif isinstance(source, PackedSource) and source.rows == saved.get(name, {}).get(
            "training rows"
        ):
            tally = source.tally()
            if tally["tokens"] != saved[name].get("tokens") or (
                tally["untrainable_documents"] and _any_is_silenced(encoder, source.selection)
            ):
                yield name


def _open_rows(stream: Stream, position: StreamPosition) -> Iterator[Any]:
    """The rows that are partly trained on. Later ones are only packed when their time comes."""
    windows = (
        (lane, state, window)
        for lane, (state, _) in position.known.items()
        for window in filter(None, (state.current, *state.waiting))
    )
    for lane, state, window in islice(windows, _MOST_WINDOWS):
        yield from LaneReader(stream, lane, position.lanes, state).rows_in(window)


def _any_is_silenced(encoder: Encoder, selected: Selection) -> bool:
    with borrowed(0):
        rows = chain.from_iterable(map(selected.read, selected.chunks(1024)))
        return any(_is_silenced(encoder, row) for row in rows)


def _is_silenced(encoder: Encoder, row: Any) -> bool:
    """Whether it is left out for marks that encoding 1 did not know, which knew only `weight`."""
    chats = (
        document for document in _documents(encoder, row) if isinstance(document, Conversation)
    )
    for chat in chats:
        answers = [turn for turn in chat.turns if turn.is_answer]
        if not any(turn.is_trained for turn in answers):
            return any(turn.extras.get("weight") != 0 for turn in answers)
    return False


def _has_other_text(encoder: Encoder, row: Any) -> bool:
    documents, tokenizer = _documents(encoder, row), encoder.tokenizer
    chosen = (as_mapping(pick(row, encoder.fields)) or {}).get("chosen")
    for document in documents:
        if isinstance(document, Conversation):
            messages = list(map(_message, document.turns))
            if isinstance(tokenizer, TransformersTokenizer):
                template = tokenizer.renderer.template(bool(document.tools))
                text = template.attempt(messages, document.tools)
                if text != tokenizer.renderer(document).text or template.makes_up_the_date:
                    return True
            elif [message["role"] for message in messages] != [
                turn.role for turn in document.turns
            ]:
                return True
        elif isinstance(document, Completion):
            if document is documents[0] and len(documents) > 1 and document.answer != chosen:
                # The prompt was inside the answers as well.
                return True
            if isinstance(tokenizer, TransformersTokenizer) and _is_joined(tokenizer, document):
                return True
    return False


def _is_joined(tokenizer: TransformersTokenizer, text: Completion) -> bool:
    ids, [(begin, _)], _ = tokenizer.encode_completions([text])[0]
    alone = tokenizer.encode([text.answer])[0]
    alone += [tokenizer.eos_id] * (alone[-1:] != [tokenizer.eos_id])
    return ids[begin if text.prompt else -len(alone) :] != alone


def _documents(encoder: Encoder, row: Any) -> Sequence[Document]:
    return encoder.forms.read(pick(row, encoder.fields))[0]


def _message(turn: Turn) -> dict[str, Any]:
    keys = without_nulls(turn.given or {"content": turn.text})
    content = keys.pop("content", None) or keys.pop("value", "")
    return {**keys, "role": _ROLES.get(turn.speaker, turn.speaker), "content": content}
