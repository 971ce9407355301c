"""Where each passage of a conversation is in its rendered text.

Searching for a passage could find the same words in another turn, or in the template's own text. So
the conversation is rendered once more with a marker at both ends of each passage. If that gives the
same text but for the markers, they are where the passages are, and a passage without them is lost.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, brief
from lightning_sampling.lm.chat.dialect import ANSWER, Dialect, Kind, Mark, schema_texts
from lightning_sampling.lm.chat.template import Message
from lightning_sampling.lm.chat.turns import Call, Conversation, Turn
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.sample import Span

# Digits, which no filter escapes, strips or recases.
MARKER = "8305917264"
_MARKERS = re.compile(rf"{MARKER}(\d{{6}})")
_SWITCH = re.compile(r"(?<![\w<\[])/\w+|<\|\w+\|>")
_UP_TO_LAST_TAG = re.compile(r".*(?:<[^<>\s]+>|\[/\w+\])", re.DOTALL)


class Passage(NamedTuple):
    turn: int | None
    """None for a tool's schema."""
    kind: Kind
    text: str


class Marked(NamedTuple):
    text: str
    """Without the markers."""
    edges: dict[int, int]
    """Where each marker first stood. Passage n lies between the markers 2n and 2n + 1."""


class Run(NamedTuple):
    """Passages of one turn in a row. A template may put another turn's between two runs."""

    turn: int | None
    begin: int
    end: int
    first: Kind
    last: Kind


class Rendering:
    is_framed = False

    def __init__(self, chat: Conversation, dialect: Dialect, text: str) -> None:
        self.chat, self._dialect, self._template = chat, dialect, dialect.template
        self.text = text
        self._mark(None)
        searched = {} if self.marked.text == self.text else self._mark_what_is_not_inspected()
        edges = self.marked.edges
        self._places: dict[int, Span] = searched | {
            number: (edges[2 * number], edges[2 * number + 1])
            for number in range(len(self._passages))
            if edges.get(2 * number, len(self.text)) < edges.get(2 * number + 1, 0)
        }
        for number, passage in enumerate(self._passages):
            # A template that cuts thinking off takes the first marker with it.
            if number not in self._places and (end := edges.get(2 * number + 1)):
                if (answer := _after_thinking(passage.text)) and self.text.endswith(answer, 0, end):
                    self._places[number] = end - len(answer), end
        self.runs = self._find_runs()

    def opening(self, turns: int, *, prompts: bool) -> Marked:
        """The rendering of the first turns, or no text if the template refuses them."""
        messages = self._marked_messages(turns)
        text = self._template.attempt(messages, self._tools, prompts=prompts) if turns else ""
        return _unmark(text)

    def before_plain_answer(self, turns: int) -> Marked:
        """The rendering of the first turns, and of what leads up to an answer of plain text."""
        messages = self._marked_messages(turns) + self._dialect.messages([ANSWER])
        return _unmark(self._template.attempt(messages, self._tools).rpartition(ANSWER.text)[0])

    def check(self) -> set[Note]:
        """Raise if the template lost any of the conversation, except what it may drop by design."""
        notes: set[Note] = set()
        calls = (call for turn in self.chat.turns for call in turn.calls)
        for number, passage in enumerate(self._passages):
            place = self._places.get(number)
            shown = self.text[slice(*place)] if place else ""
            if passage.turn is None:
                notes |= set() if place else {Note.DROPPED_SCHEMAS}
            elif passage.kind == "call":
                self._check_call(self.chat.turns[passage.turn], next(calls), place)
            elif passage.text not in shown and not self._is_only_tidied(passage.text, shown):
                turn = self.chat.turns[passage.turn]
                if not self._is_reasoning(turn, passage, shown):
                    raise _lost_text(turn, passage.text, bool(place))
                notes.add(Note.DROPPED_REASONING)
        for turn in self.chat.turns:
            if not all(_has_words(self.text, value) for value in _values(turn.result)):
                raise _lost_text(turn, turn.text, False)
        if not all(_has_words(self.text, text) for text in schema_texts(self.chat)):
            notes.add(Note.DROPPED_SCHEMAS)
        return notes

    def _marked_messages(self, turns: int) -> list[Message]:
        return self._messages[:turns]

    def _mark(self, chosen: Collection[int] | None) -> None:
        passages: list[Passage] = []
        mark = marking(passages, chosen)
        self._messages = self._dialect.messages(self.chat.turns, mark)
        self._tools, self._passages = self._dialect.tools(self.chat.tools, mark), passages
        self.marked = self.opening(len(self._messages), prompts=False)

    def _mark_what_is_not_inspected(self) -> dict[int, Span]:
        """A template that looks into a passage, for a switch say, may do otherwise if it is marked.

        Such a passage is searched for, from where its markers first make a difference.
        """
        markable, searched = set(), {}
        for number, passage in enumerate(self._passages):
            self._mark({number})
            if self.marked.text == self.text:
                markable.add(number)
                continue
            begin = len(commonprefix([self.marked.text, self.text]))
            begin = min(begin, self.marked.edges.get(2 * number, begin))
            if place := _search(self.text, self._without_switches(passage.text).strip(), begin):
                searched[number] = place
        self._mark(markable)
        if self.marked.text != self.text:
            raise SamplingError(
                "the chat template hides where the turns lie. Give this source as input_ids with "
                "loss_spans, or set another lm.chat_template."
            )
        return searched

    def _find_runs(self) -> list[Run]:
        runs: list[Run] = []
        for number, (begin, end) in sorted(self._places.items(), key=lambda item: item[1]):
            turn, kind, _ = self._passages[number]
            run = Run(turn, begin, end, kind, kind)
            if runs and runs[-1].turn == turn:
                earlier = runs.pop()
                run = Run(turn, earlier.begin, end, earlier.first, kind)
            runs.append(run)
        return runs

    def _is_only_tidied(self, text: str, shown: str) -> bool:
        rest = self._without_switches(text)
        return bool(shown or not rest.strip()) and _has_words(shown, rest)

    def _without_switches(self, text: str) -> str:
        """A template may take out what it knows as a switch, such as `/no_think`."""
        return _SWITCH.sub(lambda found: found[0] * (found[0] not in self._template.source), text)

    def _is_reasoning(self, turn: Turn, passage: Passage, shown: str) -> bool:
        if passage.kind == "reasoning" or (turn.calls and self._dialect.thinks_beside_calls):
            return True
        # Thinking in other tags than the usual ones: what follows it is still there.
        answer = _after_thinking(passage.text)
        return turn.role == "assistant" and bool(answer and shown) and _has_words(shown, answer)

    def _check_call(self, turn: Turn, call: Call, place: Span | None) -> None:
        if place:
            begin = max((run.end for run in self.runs if run.end < place[0]), default=0)
            end = min((run.begin for run in self.runs if run.begin > place[1]), default=None)
            if all(_has_words(self.text[begin:end], value) for value in _values(call.arguments)):
                return
        raise SamplingError(
            f"the chat template leaves out the tool_calls of {turn.name}: "
            f"{'arguments of ' * bool(place)}its call to {call.name}. Set an lm.chat_template that "
            "renders such calls, or write the call into the turn's content in map."
        )


def marking(passages: list[Passage], chosen: Collection[int] | None = None) -> Mark:
    """Lists each passage, and puts markers around the chosen ones, by default all."""

    def mark(turn: int | None, kind: Kind, text: str) -> str:
        # Inside the white space, which templates trim.
        if not (bare := text.strip()):
            return text
        number, begin = len(passages), len(text) - len(text.lstrip())
        passages.append(Passage(turn, kind, bare))
        if chosen is not None and number not in chosen:
            return text
        marked = f"{MARKER}{2 * number:06}{bare}{MARKER}{2 * number + 1:06}"
        return text[:begin] + marked + text[begin + len(bare) :]

    return mark


def split_marked(text: str) -> tuple[list[str], list[int]]:
    """The texts around the markers, and the markers' numbers."""
    texts_and_markers = _MARKERS.split(text)
    return texts_and_markers[::2], list(map(int, texts_and_markers[1::2]))


def _unmark(text: str) -> Marked:
    (texts, markers), at = split_marked(text), 0
    edges: dict[int, int] = {}
    for before, marker in zip(texts, markers, strict=False):
        at += len(before)
        edges.setdefault(marker, at)
    return Marked("".join(texts), edges)


def _search(text: str, passage: str, begin: int) -> Span | None:
    """As it is, or else from its first word to its last, in any case and with anything between."""
    if passage and (at := text.find(passage, begin)) >= 0:
        return at, at + len(passage)
    first, end = None, begin
    for word in re.findall(r"\w+", passage):
        if not (found := re.compile(word, re.IGNORECASE).search(text, end)):
            return None
        first, end = found.start() if first is None else first, found.end()
    return None if first is None else (first, end)


def _after_thinking(text: str) -> str:
    return _UP_TO_LAST_TAG.sub("", text, count=1).strip()


def _has_words(shown: str, text: str) -> bool:
    """A template may escape a text, or change its case and its white space."""
    if text in shown:
        return True
    shown = shown.casefold()
    return all(
        word.casefold() in shown or json.dumps(word)[1:-1].casefold() in shown
        for word in re.findall(r"\w+", text)
    )


def _values(data: Any) -> Iterator[str]:
    """Its keys, texts and numbers. Templates spell null and the booleans in ways of their own."""
    if isinstance(data, Mapping):
        data = [item for pair in data.items() for item in pair]
    if isinstance(data, list | tuple):
        yield from (value for item in data for value in _values(item))
    elif not isinstance(data, bool | None):
        yield str(data)


def _lost_text(turn: Turn, text: str, partly: bool) -> SamplingError:
    if turn.calls:
        fix = "It shows no text beside a call: remove that text in map"
    elif turn.role in ("user", "assistant"):
        fix = "Mend such rows in map, leave them out with filter"
    else:
        fix = "In map, give it a role that the template knows or join it to a user's turn"
    return SamplingError(
        f"the chat template leaves out {'part of ' * partly}{turn.name} "
        f"({turn.speaker or turn.role}: {brief(text, 50)}). {fix}, or set another lm.chat_template."
    )
