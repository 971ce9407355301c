"""The spans of a rendered conversation that the model would have had to generate.

An answer begins where the generation prompt for it ends, and ends with its first stop token.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.chat.dialect import ANSWER, FOLLOW_UP, QUESTION, Dialect
from lightning_sampling.lm.chat.endings import Endings, find_endings, no_stop_token
from lightning_sampling.lm.chat.frames import Frames
from lightning_sampling.lm.chat.places import Marked, Rendering, Run
from lightning_sampling.lm.chat.template import Template, check_args
from lightning_sampling.lm.chat.turns import Conversation, Turn, as_json, with_real_calls
from lightning_sampling.lm.notes import Note
from lightning_sampling.lm.sample import Span

_MOST_HABITS = 256
_OPEN_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_CUT_TAG = re.compile(r"[^\s>\]]*\Z")


class RenderedChat(NamedTuple):
    text: str
    spans: list[Span]
    notes: set[Note]


class ChatRenderer:
    def __init__(
        self, tokenizer: Any, source: str | None, args: Mapping[str, Any], stop_token: str | None
    ) -> None:
        self._tokenizer, self._source, self._args = tokenizer, source, args
        self._stop_token = stop_token
        self._known: dict[tuple[bool, str], tuple[Dialect, Endings, Frames]] = {}

    def __call__(self, chat: Conversation) -> RenderedChat:
        dialect, endings, frames = self._habits(bool(chat.tools), chat.template_args)
        turns = with_real_calls(chat.turns) if dialect.has_calls else chat.turns
        shortened = [_without_stop(turn, endings) for turn in turns]
        rendering = frames.render(Conversation(shortened, chat.tools, chat.template_args))
        notes = rendering.check()
        if dialect.has_calls and any(turn.is_written_call for turn in turns):
            notes.add(Note.UNPARSED_CALLS)
        return RenderedChat(*_Answers(rendering, endings).find(notes), notes)

    def template(self, has_tools: bool) -> Template:
        return self._habits(has_tools, {})[0].template

    def check_options(self) -> None:
        """Raise now for a bad option of `lm`, and warn of one that can have no effect."""
        if not (self._source or self._args or self._stop_token):
            return
        check_args(self._args, "lm.template_args")
        dialect, endings, _ = self._habits(False, {})
        sources = [self.template(has_tools).source for has_tools in (False, True)]
        if self._source:
            dialect.template.check_syntax()
        for key in self._args:
            if not any(("strftime_now" if key == "today" else key) in text for text in sources):
                warn(f"lm.template_args.{key}: the chat template does not use it. Check its name.")
        if stop := self._stop_token:
            if len(self._tokenizer.encode(stop, add_special_tokens=False)) != 1:
                if not any(stop in text for text in sources):
                    raise SamplingError(
                        f"lm.stop_token: {stop!r} is not one token of lm.tokenizer. Name one, such "
                        f"as {self._tokenizer.eos_token!r}, or add it to the tokenizer."
                    )
            if endings.closes_answers and stop not in dialect.sample(QUESTION, ANSWER, FOLLOW_UP):
                warn(f"lm.stop_token: {stop!r} is not used: the chat template has a stop token.")

    def _habits(self, has_tools: bool, args: Mapping[str, Any]) -> tuple[Dialect, Endings, Frames]:
        """A tokenizer may have a template of its own for conversations with tools."""
        if (key := (has_tools, repr(args))) not in self._known:
            if len(self._known) >= _MOST_HABITS:
                self._known.clear()
            if not (self._source or getattr(self._tokenizer, "chat_template", None)):
                raise SamplingError(
                    "lm.tokenizer has no chat template for messages. Use an instruct model's "
                    "tokenizer, or set lm.chat_template."
                )
            source = self._tokenizer.get_chat_template(self._source, [] if has_tools else None)
            dialect = Dialect(
                Template.of(self._tokenizer, source, {**self._args, **args}), has_tools
            )
            self._known[key] = dialect, find_endings(dialect, self._stop_token), Frames(dialect)
        return self._known[key]


def _without_stop(turn: Turn, endings: Endings) -> Turn:
    """An answer that was saved with its stop token would get a second one."""
    if turn.role != "assistant" or not turn.parts:
        return turn
    last = turn.parts[-1].rstrip()
    for stop in endings.stops.finditer(last):
        if stop.start() and stop.end() == len(last):
            shorter = replace(turn, parts=(*turn.parts[:-1], last[: stop.start()]))
            return _without_stop(shorter, endings)
    return turn


class _Answers:
    def __init__(self, rendering: Rendering, endings: Endings) -> None:
        self._rendering, self._endings = rendering, endings
        self._text, self._turns = rendering.text, rendering.chat.turns
        # The text between two turns recurs, so a long conversation costs few renderings.
        self._header_sizes: dict[tuple[str, str], int] = {}
        self._closing_sizes: dict[str, int] = {}

    def find(self, notes: set[Note]) -> tuple[str, list[Span]]:
        """The text, with any stop tokens that it lacked, and the spans."""
        runs, text = self._rendering.runs, self._text
        passages, spans, copied, added, floor = [], list[Span](), 0, 0, 0
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            if not self._is_answer(run):
                floor = run.end
                continue
            assert run.turn is not None
            is_trained = self._turns[run.turn].is_trained
            begin = self._begin(run, run.turn, floor) if is_trained else None
            floor, stop = self._end(run, run.turn, following)
            if (
                stop == self._endings.eos
                and run.last == "text"
                and text.endswith(">", run.end, floor)
            ):
                notes.add(Note.UNKNOWN_STOP)
            if begin is not None:
                spans.append((begin + added, floor + added + len(stop)))
            passages += [text[copied:floor], stop]
            copied, added = floor, added + len(stop)
        return "".join(passages) + text[copied:], spans

    def _is_answer(self, run: Run | None) -> bool:
        return bool(run and run.turn is not None and self._turns[run.turn].role == "assistant")

    def _begin(self, run: Run, turn: int, floor: int) -> int:
        """`floor` is the end of what belongs to other turns."""
        key = self._text[floor : run.begin], run.first
        if key not in self._header_sizes:
            begin = min(self._prompt_end(run, turn, floor), run.begin)
            self._header_sizes[key] = max(begin - floor, 0)
        return floor + self._header_sizes[key]

    def _prompt_end(self, run: Run, turn: int, floor: int) -> int:
        prompt = self._rendering.opening(turn, prompts=True)
        if prompt.text and self._text.startswith(prompt.text) and len(prompt.text) >= floor:
            return len(prompt.text)
        end, is_whole = self._agreement(prompt)
        # Earlier turns are rewritten. Without a generation prompt, the header would be trained.
        if prompt.text and is_whole and end > floor:
            if run.first != "text" or prompt != self._rendering.opening(turn, prompts=False):
                return end
        if run.first == "text":
            return run.begin
        # Somewhere before this passage, the template opens a call or reasoning. That is after all
        # that the text shares with the prompt, or else with the header of a plain answer.
        ends = []
        for opening in (prompt, self._rendering.before_plain_answer(turn)):
            end, is_whole = self._agreement(opening)
            cut_tag = None if is_whole else _CUT_TAG.search(self._text, floor, max(end, floor))
            ends.append(cut_tag.start() if cut_tag else end)
        return max(ends)

    def _end(self, run: Run, turn: int, following: Run | None) -> tuple[int, str]:
        """Where the answer ends, and the stop token to add there if it has none."""
        ceiling = following.begin if following else len(self._text)
        stops = self._endings.stops
        # A call's place is that of its name, and its arguments may hold a stop token's text.
        arguments = as_json(self._turns[turn].calls[-1].arguments) if run.last == "call" else ""
        found = stops.finditer(self._text, run.end, ceiling)
        if stop := next(islice(found, len(stops.findall(arguments)), None), None):
            return stop.end(), ""
        end = self._turn_end(run, turn, ceiling) if turn + 1 < len(self._turns) else ceiling
        end = run.end + len(self._text[run.end : end].rstrip())
        if self._is_answer(following) and not self._text[end:ceiling].strip():
            # The template joins this turn and the next into one answer.
            return ceiling, ""
        missing = self._endings.after_call if run.last == "call" else self._endings.after_text
        if missing is None:
            raise no_stop_token()
        return end, missing

    def _turn_end(self, run: Run, turn: int, ceiling: int) -> int:
        """How much of the text up to the next passage is there too when this turn is the last."""
        key = self._text[run.end : ceiling]
        # Only in a frame is that text sure to be all that lies between this turn and the next.
        if key not in self._closing_sizes or not self._rendering.is_framed:
            end, is_whole = self._agreement(self._rendering.opening(turn + 1, prompts=False))
            end = min(max(end, run.end), ceiling)
            if not is_whole and (open_tag := _OPEN_TAG.search(self._text, run.end, end)):
                end = open_tag.start()
            self._closing_sizes[key] = end - run.end
        return run.end + self._closing_sizes[key]

    def _agreement(self, opening: Marked) -> tuple[int, bool]:
        """How far the text goes on as the first turns' rendering does after its last passage, and
        whether that is to its end. Earlier parts of the two may differ."""
        edges = self._rendering.marked.edges
        last = max(opening.edges.keys() & edges.keys(), key=opening.edges.__getitem__, default=-1)
        tail, at = opening.text[opening.edges.get(last, 0) :], edges.get(last, 0)
        same = len(commonprefix([tail, self._text[at : at + len(tail)]]))
        return at + same, same == len(tail)
