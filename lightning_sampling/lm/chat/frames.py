"""The places of a plain conversation's passages, with no second rendering.

A frame is what a template writes around the texts of some roles, learned by marking a sample. If a
conversation's text is just that frame with its own texts in the gaps, then that is where they are.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, chain

from lightning_sampling.lm.chat.dialect import END_THINK, QUESTION, Dialect
from lightning_sampling.lm.chat.places import MARKER, Marked, Rendering, Run, marking, split_marked
from lightning_sampling.lm.chat.template import Message
from lightning_sampling.lm.chat.turns import Conversation, Turn
from lightning_sampling.lm.notes import Note

_MOST_FRAMES = 256

_Speakers = tuple[tuple[str, str], ...]


class Frames:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._known: dict[_Speakers, list[str]] = {}

    def render(self, chat: Conversation) -> Rendering:
        dialect = self._dialect
        text = dialect.template.render(dialect.messages(chat.turns), dialect.tools(chat.tools))
        if edges := self._edges(chat, text):
            return _Framed(chat, dialect, text, edges)
        return Rendering(chat, dialect, text)

    def _edges(self, chat: Conversation, text: str) -> list[int] | None:
        """Where each turn's text begins and ends, inside its white space. None if in any doubt."""
        if chat.tools or MARKER in text or not all(map(_is_plain, chat.turns)):
            return None
        given = [turn.parts[0] for turn in chat.turns]
        bare = list(map(str.strip, given))
        if not (all(bare) and (frame := self._frame(chat.turns))):
            return None
        # A template may trim the texts.
        for shown in (given, bare):
            pieces = [*chain(*zip(frame, shown, strict=False)), frame[-1]]
            if "".join(pieces) == text:
                edges = list(accumulate(map(len, pieces[:-1])))
                for turn, (own, inside) in enumerate(zip(shown, bare, strict=True)):
                    if len(own) != len(inside):
                        edges[2 * turn] += len(own) - len(own.lstrip())
                        edges[2 * turn + 1] = edges[2 * turn] + len(inside)
                return edges
        return None

    def _frame(self, turns: Sequence[Turn]) -> list[str]:
        """What comes before each text and after the last, if each shows once and in order."""
        speakers = tuple([(turn.role, turn.speaker) for turn in turns])
        if (frame := self._known.get(speakers)) is None:
            if len(self._known) >= _MOST_FRAMES:
                self._known.clear()
            sample = [replace(QUESTION, role=role, speaker=speaker) for role, speaker in speakers]
            messages = self._dialect.messages(sample, marking([]))
            texts, markers = split_marked(self._dialect.template.attempt(messages))
            is_whole = markers == list(range(2 * len(turns))) and {*texts[1::2]} == {QUESTION.text}
            frame = self._known[speakers] = texts[::2] if is_whole else []
        return frame


class _Framed(Rendering):
    """Each turn is one passage and one run, and nothing is lost."""

    is_framed = True

    def __init__(self, chat: Conversation, dialect: Dialect, text: str, edges: list[int]) -> None:
        self.chat, self._dialect, self._template = chat, dialect, dialect.template
        self.text, self.marked, self._tools = text, Marked(text, dict(enumerate(edges))), []
        places = enumerate(zip(edges[::2], edges[1::2], strict=True))
        self.runs = [Run(turn, begin, end, "text", "text") for turn, (begin, end) in places]

    def check(self) -> set[Note]:
        return set()

    def _marked_messages(self, turns: int) -> list[Message]:
        return self._dialect.messages(self.chat.turns[:turns], marking([]))


def _is_plain(turn: Turn) -> bool:
    if turn.calls or turn.reasoning or turn.result is not None or len(turn.parts) != 1:
        return False
    return END_THINK not in turn.parts[0]
