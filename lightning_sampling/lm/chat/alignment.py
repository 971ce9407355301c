"""Find where each segment of a conversation lies in its rendered text.

A segment is one text, reasoning, call name or schema name. A search for it could find the same
words in another turn, or in the template's own text. So the conversation is rendered once more,
with a numbered marker at both ends of each segment:

    text      <user>Hi<end><assistant>Hi<end>
    marked    <user>(0)Hi(1)<end><assistant>(2)Hi(3)<end>

If the two differ only by the markers, those show where the segments are, and a segment whose
markers are missing was lost.

Most conversations are only texts, and need no second rendering. The boilerplate that a template
writes around the texts of some roles is learned once, by marking a probe. If a conversation renders
as just that boilerplate with its own texts in the gaps, then the gaps are where they are.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, chain
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.lm.chat.message_format import (
    ANSWER,
    END_THINK,
    QUESTION,
    Mark,
    MessageFormat,
    SegmentKind,
    schema_texts,
)
from lightning_sampling.lm.chat.template import Message
from lightning_sampling.lm.chat.turns import Call, Conversation, Turn
from lightning_sampling.lm.row_warnings import RowWarning, note_dropped_reasoning
from lightning_sampling.lm.sample import Span

# A marker is made of digits, which no filter escapes, strips or changes the case of.
_MARKER = "8305917264"
_MARKER_PATTERN = re.compile(rf"{_MARKER}(\d{{6}})")
_SWITCH = re.compile(r"(?<![\w<\[])/\w+|<\|\w+\|>")
_MAX_BOILERPLATES = 256
_UP_TO_LAST_TAG = re.compile(r".*(?:<[^<>\s]+>|\[/\w+\])", re.DOTALL)


class Segment(NamedTuple):
    """A piece of a conversation that a template should print as it is."""

    turn: int | None
    """The index of the segment's turn, or None for a tool's schema."""
    kind: SegmentKind
    text: str


class MarkedText(NamedTuple):
    """A text that was rendered with markers, after the markers have been removed."""

    text: str
    offsets: dict[int, int]
    """Where each marker first stood. Segment n lies between the markers 2n and 2n + 1."""


class Run(NamedTuple):
    """Consecutive segments of one turn. A template may put another turn between two runs."""

    turn: int | None
    begin: int
    end: int
    first: SegmentKind
    last: SegmentKind
    """The kinds of the run's first and last segment."""


class AlignedChat:
    """A conversation, its rendered `text`, and the `runs` of that text that belong to each turn."""

    has_only_boilerplate = False
    """Whether the text between two turns is known to hold nothing of any turn."""

    def __init__(self, chat: Conversation, message_format: MessageFormat, text: str) -> None:
        self.chat, self._format, self._template = chat, message_format, message_format.template
        self.text = text
        self._render_marked(None)
        searched = {} if self.marked.text == self.text else self._align_one_by_one()
        offsets = self.marked.offsets
        self._spans: dict[int, Span] = searched | {
            number: (offsets[2 * number], offsets[2 * number + 1])
            for number in range(len(self._segments))
            if offsets.get(2 * number, len(self.text)) < offsets.get(2 * number + 1, 0)
        }
        for number, segment in enumerate(self._segments):
            # A template that cuts thinking off takes the first marker with it.
            if number not in self._spans and (end := offsets.get(2 * number + 1)):
                if (answer := _after_thinking(segment.text)) and self.text.endswith(answer, 0, end):
                    self._spans[number] = end - len(answer), end
        self.runs = self._find_runs()

    def render_prefix(self, turns: int, *, generation_prompt: bool) -> MarkedText:
        """Render only the first `turns` turns. The text is empty if the template refuses them."""
        if not turns:
            return MarkedText("", {})
        messages = self._marked_messages(turns)
        text = self._template.try_render(messages, self._tools, generation_prompt=generation_prompt)
        return _strip_markers(text)

    def render_answer_header(self, turns: int) -> MarkedText:
        """Render the first `turns` turns, and what leads up to a plain text answer after them."""
        messages = self._marked_messages(turns) + self._format.messages([ANSWER])
        before_answer, _, _ = self._template.try_render(messages, self._tools).rpartition(
            ANSWER.text
        )
        return _strip_markers(before_answer)

    def check_nothing_lost(self) -> set[RowWarning]:
        """Raise if the template lost any of the conversation.

        A loss of reasoning or schemas is only returned, since the user may have accepted it.
        """
        warnings: set[RowWarning] = set()
        calls = (call for turn in self.chat.turns for call in turn.calls)
        for number, segment in enumerate(self._segments):
            span = self._spans.get(number)
            shown = self.text[slice(*span)] if span else ""
            if segment.turn is None:
                if not span:
                    warnings.add(RowWarning.DROPPED_SCHEMAS)
            elif segment.kind == "call":
                self._check_call(self.chat.turns[segment.turn], next(calls), span)
            elif segment.text not in shown and not self._is_only_reformatted(segment.text, shown):
                turn = self.chat.turns[segment.turn]
                if not self._is_reasoning(turn, segment, shown):
                    raise _lost_text_error(turn, segment.text, bool(span))
                warnings.add(note_dropped_reasoning(self.chat.turns, segment.turn))
        for turn in self.chat.turns:
            if not all(_has_words(self.text, value) for value in _scalars(turn.result)):
                raise _lost_text_error(turn, turn.text, False)
        if not all(_has_words(self.text, text) for text in schema_texts(self.chat)):
            warnings.add(RowWarning.DROPPED_SCHEMAS)
        return warnings

    def _marked_messages(self, turns: int) -> list[Message]:
        return self._messages[:turns]

    def _render_marked(self, chosen: Collection[int] | None) -> None:
        """Render the chat into `self.marked`, with markers on the chosen segments or on all."""
        segments: list[Segment] = []
        mark = _make_marker(segments, chosen)
        self._messages = self._format.messages(self.chat.turns, mark)
        self._tools, self._segments = self._format.tools(self.chat.tools, mark), segments
        self.marked = self.render_prefix(len(self._messages), generation_prompt=False)

    def _align_one_by_one(self) -> dict[int, Span]:
        """Mark only the segments whose markers change nothing else, and return the others' spans.

        A template that looks into a segment, say for a switch, may act otherwise once it is marked.
        Such a segment is searched for, from where its markers first make a difference.
        """
        markable, searched = set(), {}
        for number, segment in enumerate(self._segments):
            self._render_marked({number})
            if self.marked.text == self.text:
                markable.add(number)
                continue
            begin = len(commonprefix([self.marked.text, self.text]))
            begin = min(begin, self.marked.offsets.get(2 * number, begin))
            if span := _search(self.text, self._without_switches(segment.text).strip(), begin):
                searched[number] = span
        self._render_marked(markable)
        if self.marked.text != self.text:
            raise SamplingError(
                "the chat template hides where the turns lie. Give this source as input_ids with "
                "loss_spans, or set another lm.chat_template."
            )
        return searched

    def _find_runs(self) -> list[Run]:
        runs: list[Run] = []
        for number, (begin, end) in sorted(self._spans.items(), key=lambda item: item[1]):
            turn, kind, _ = self._segments[number]
            run = Run(turn, begin, end, kind, kind)
            if runs and runs[-1].turn == turn:
                earlier = runs.pop()
                run = Run(turn, earlier.begin, end, earlier.first, kind)
            runs.append(run)
        return runs

    def _is_only_reformatted(self, text: str, shown: str) -> bool:
        """Return whether `shown` has every word of a text, apart from the template's switches."""
        rest = self._without_switches(text)
        return bool(shown or not rest.strip()) and _has_words(shown, rest)

    def _without_switches(self, text: str) -> str:
        """Remove what the template knows as a switch, such as `/no_think`, as it may do itself."""
        source = self._template.source
        return _SWITCH.sub(lambda switch: "" if switch[0] in source else switch[0], text)

    def _is_reasoning(self, turn: Turn, segment: Segment, shown: str) -> bool:
        """Return whether all that is missing from a segment is reasoning."""
        if segment.kind == "reasoning" or (turn.calls and self._format.reasons_beside_calls):
            return True
        # Thinking may be in unusual tags. The answer that follows it is then still shown.
        answer = _after_thinking(segment.text)
        return turn.role == "assistant" and bool(answer and shown) and _has_words(shown, answer)

    def _check_call(self, turn: Turn, call: Call, span: Span | None) -> None:
        """Raise unless a call's name and all of its arguments are in the text."""
        if span:
            begin = max((run.end for run in self.runs if run.end < span[0]), default=0)
            end = min((run.begin for run in self.runs if run.begin > span[1]), default=None)
            if all(_has_words(self.text[begin:end], value) for value in _scalars(call.arguments)):
                return
        lost = f"arguments of its call to {call.name}" if span else f"its call to {call.name}"
        raise SamplingError(
            f"the chat template leaves out the tool_calls of {turn.name}: {lost}. Set an "
            "lm.chat_template that renders such calls, or write the call into the turn's content "
            "in map."
        )


class _PlainAlignedChat(AlignedChat):
    """A chat that was aligned by its boilerplate. Each turn is one segment, and nothing is lost."""

    has_only_boilerplate = True

    def __init__(
        self, chat: Conversation, message_format: MessageFormat, text: str, offsets: list[int]
    ) -> None:
        self.chat, self._format, self._template = chat, message_format, message_format.template
        self.text, self.marked, self._tools = text, MarkedText(text, dict(enumerate(offsets))), []
        spans = enumerate(zip(offsets[::2], offsets[1::2], strict=True))
        self.runs = [Run(turn, begin, end, "text", "text") for turn, (begin, end) in spans]

    def check_nothing_lost(self) -> set[RowWarning]:
        return set()

    def _marked_messages(self, turns: int) -> list[Message]:
        return self._format.messages(self.chat.turns[:turns], _make_marker([]))


class Aligner:
    """Renders and aligns the conversations of one template, and remembers its boilerplate."""

    def __init__(self, message_format: MessageFormat) -> None:
        self._format = message_format
        self._boilerplates: dict[tuple[tuple[str, str], ...], list[str]] = {}

    def render(self, chat: Conversation) -> AlignedChat:
        """Return a conversation's text, with the positions of its turns."""
        messages, tools = self._format.messages(chat.turns), self._format.tools(chat.tools)
        text = self._format.template.render(messages, tools)
        if offsets := self._match_boilerplate(chat, text):
            return _PlainAlignedChat(chat, self._format, text, offsets)
        return AlignedChat(chat, self._format, text)

    def _match_boilerplate(self, chat: Conversation, text: str) -> list[int] | None:
        """Return where each turn's text begins and ends, without the white space around it.

        Return None unless `text` is exactly the boilerplate with the turns' texts in its gaps.
        """
        if chat.tools or _MARKER in text or not all(map(_is_plain, chat.turns)):
            return None
        given = [turn.parts[0] for turn in chat.turns]
        stripped = list(map(str.strip, given))
        if not (all(stripped) and (boilerplate := self._find_boilerplate(chat.turns))):
            return None
        # A template may trim the texts.
        for contents in (given, stripped):
            pieces = [*chain(*zip(boilerplate, contents, strict=False)), boilerplate[-1]]
            if "".join(pieces) == text:
                offsets = list(accumulate(map(len, pieces[:-1])))
                for turn, (content, bare) in enumerate(zip(contents, stripped, strict=True)):
                    if len(content) != len(bare):
                        offsets[2 * turn] += len(content) - len(content.lstrip())
                        offsets[2 * turn + 1] = offsets[2 * turn] + len(bare)
                return offsets
        return None

    def _find_boilerplate(self, turns: Sequence[Turn]) -> list[str]:
        """Return what the template writes before each turn's text, and after the last.

        The list is empty unless a probe with these roles shows each text once and in order.
        """
        roles = tuple([(turn.role, turn.speaker) for turn in turns])
        if (boilerplate := self._boilerplates.get(roles)) is None:
            if len(self._boilerplates) >= _MAX_BOILERPLATES:
                self._boilerplates.clear()
            probe = [replace(QUESTION, role=role, speaker=speaker) for role, speaker in roles]
            messages = self._format.messages(probe, _make_marker([]))
            texts, markers = _split_at_markers(self._format.template.try_render(messages))
            shows_all = markers == list(range(2 * len(turns))) and {*texts[1::2]} == {QUESTION.text}
            boilerplate = self._boilerplates[roles] = texts[::2] if shows_all else []
        return boilerplate


def _is_plain(turn: Turn) -> bool:
    """Return whether a turn is one text, with no call, result or reasoning."""
    if turn.calls or turn.reasoning or turn.result is not None or len(turn.parts) != 1:
        return False
    return END_THINK not in turn.parts[0]


def _make_marker(segments: list[Segment], chosen: Collection[int] | None = None) -> Mark:
    """Return a function that lists each segment, and marks the chosen ones, by default all."""

    def mark(turn: int | None, kind: SegmentKind, text: str) -> str:
        if not (bare := text.strip()):
            return text
        number, begin = len(segments), len(text) - len(text.lstrip())
        segments.append(Segment(turn, kind, bare))
        if chosen is not None and number not in chosen:
            return text
        # The markers go inside any white space, which templates trim.
        marked = f"{_MARKER}{2 * number:06}{bare}{_MARKER}{2 * number + 1:06}"
        return text[:begin] + marked + text[begin + len(bare) :]

    return mark


def _split_at_markers(text: str) -> tuple[list[str], list[int]]:
    """Return the texts around the markers, and the markers' numbers."""
    texts_and_markers = _MARKER_PATTERN.split(text)
    return texts_and_markers[::2], list(map(int, texts_and_markers[1::2]))


def _strip_markers(text: str) -> MarkedText:
    (texts, markers), at = _split_at_markers(text), 0
    offsets: dict[int, int] = {}
    for before, marker in zip(texts, markers, strict=False):
        at += len(before)
        offsets.setdefault(marker, at)
    return MarkedText("".join(texts), offsets)


def _search(text: str, segment: str, begin: int) -> Span | None:
    """Return the span of a segment in a text, from `begin` on, or None if it is not there.

    If it is not there verbatim, its words may be in any case and have anything between them.
    """
    if segment and (at := text.find(segment, begin)) >= 0:
        return at, at + len(segment)
    first, end = None, begin
    for word in re.findall(r"\w+", segment):
        if not (found := re.compile(word, re.IGNORECASE).search(text, end)):
            return None
        first, end = found.start() if first is None else first, found.end()
    return None if first is None else (first, end)


def _after_thinking(text: str) -> str:
    """Return what follows the last tag in a text, which may be the end of its thinking."""
    return _UP_TO_LAST_TAG.sub("", text, count=1).strip()


def _has_words(shown: str, text: str) -> bool:
    """Return whether `shown` has each word of a text, which a template may escape or recase."""
    if text in shown:
        return True
    shown = shown.casefold()
    return all(
        word.casefold() in shown or json.dumps(word)[1:-1].casefold() in shown
        for word in re.findall(r"\w+", text)
    )


def _scalars(data: Any) -> Iterator[str]:
    """Yield the keys, strings and numbers in nested data.

    Nulls and booleans are left out, since templates spell them in ways of their own.
    """
    if isinstance(data, Mapping):
        data = [item for pair in data.items() for item in pair]
    if isinstance(data, list | tuple):
        yield from (value for item in data for value in _scalars(item))
    elif not isinstance(data, bool | None):
        yield str(data)


def _lost_text_error(turn: Turn, text: str, partly: bool) -> SamplingError:
    if turn.calls:
        fix = "It shows no text beside a call: remove that text in map"
    elif turn.role in ("user", "assistant"):
        fix = "Mend such rows in map, leave them out with filter"
    else:
        fix = "In map, give it a role that the template knows or join it to a user's turn"
    lost = f"part of {turn.name}" if partly else turn.name
    return SamplingError(
        f"the chat template leaves out {lost} ({turn.speaker or turn.role}: "
        f"{short_repr(text, 50)}). {fix}, or set another lm.chat_template."
    )
