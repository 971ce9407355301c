"""Render a conversation, and find the spans that the model would have had to generate.

An answer begins where the generation prompt for it ends, and ends with its first stop token:

    <user>Hi<end><assistant>Hello<end>
                            ^^^^^^^^^^
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from os.path import commonprefix
from typing import Any, NamedTuple

from lightning_sampling.errors import SamplingError, suggest, warn
from lightning_sampling.lm.chat.alignment import AlignedChat, Aligner, MarkedText, Run
from lightning_sampling.lm.chat.message_format import ANSWER, FOLLOW_UP, QUESTION, MessageFormat
from lightning_sampling.lm.chat.stop_tokens import StopTokens, find_stop_tokens
from lightning_sampling.lm.chat.template import Template, check_template_args
from lightning_sampling.lm.chat.turns import (
    Conversation,
    Turn,
    parse_written_calls,
    to_json,
    write_call_parts,
)
from lightning_sampling.lm.row_warnings import RowWarning
from lightning_sampling.lm.sample import Span

_MAX_PROFILES = 256
_UNCLOSED_TAG = re.compile(r"[<\[][^\s<>\[\]]*\Z")
_PARTIAL_TAG = re.compile(r"[^\s>\]]*\Z")


class RenderedChat(NamedTuple):
    """The text of a conversation, with any stop tokens that the template left out."""

    text: str
    spans: list[Span]
    """The ranges of characters that are trained on."""
    warnings: set[RowWarning]


class _Profile(NamedTuple):
    """What probes have shown about one template under one set of arguments."""

    message_format: MessageFormat
    stop_tokens: StopTokens
    aligner: Aligner


class ChatRenderer:
    """Renders conversations for one tokenizer.

    Args:
        source: The chat template, or None for the tokenizer's own.
        args: `lm.template_args`, to which a row may add its own.
        stop_token: `lm.stop_token`.
    """

    def __init__(
        self, tokenizer: Any, source: str | None, args: Mapping[str, Any], stop_token: str | None
    ) -> None:
        self._tokenizer, self._source, self._args = tokenizer, source, args
        self._stop_token = stop_token
        self._profiles: dict[tuple[bool, str], _Profile] = {}

    def __call__(self, chat: Conversation, *, as_prompt: bool = False) -> RenderedChat:
        """Render a conversation, and raise if the template refuses it or loses part of it.

        A prompt ends in the generation prompt, and has no trained span.
        """
        message_format, stop_tokens, aligner = self._profile(bool(chat.tools), chat.template_args)
        turns = (
            parse_written_calls(chat.turns)
            if message_format.renders_calls
            else list(map(write_call_parts, chat.turns))
        )
        stripped = [_strip_stop_tokens(turn, stop_tokens) for turn in turns]
        aligned = aligner.render(Conversation(stripped, chat.tools, chat.template_args))
        warnings = aligned.check_nothing_lost()
        if message_format.renders_calls and any(turn.is_written_call for turn in turns):
            warnings.add(RowWarning.UNPARSED_CALLS)
        if as_prompt:
            messages, tools = message_format.messages(stripped), message_format.tools(chat.tools)
            text = message_format.template.render(messages, tools, generation_prompt=True)
            return RenderedChat(text, [], warnings)
        return RenderedChat(*_AnswerFinder(aligned, stop_tokens).find(warnings), warnings)

    def template(self, has_tools: bool) -> Template:
        """Return the template for conversations with tool schemas, or for those without."""
        return self._profile(has_tools, {}).message_format.template

    def check_options(self) -> None:
        """Raise now for a bad option of `lm`, and warn of one that can have no effect."""
        if not (self._source or self._args or self._stop_token):
            return
        check_template_args(self._args, "lm.template_args")
        message_format, stop_tokens, _ = self._profile(False, {})
        sources = [self.template(has_tools).source for has_tools in (False, True)]
        if self._source:
            message_format.template.check_syntax()
        if self._args:
            variables = self.template(False).variables | self.template(True).variables
            for key in sorted(self._args.keys() - variables):
                fix = (
                    f"{suggest(key, sorted(variables))} Or remove it."
                    if variables
                    else "Remove it."
                )
                raise SamplingError(
                    f"lm.template_args.{key}: the chat template never reads it. {fix}"
                )
        if stop := self._stop_token:
            if len(self._tokenizer.encode(stop, add_special_tokens=False)) != 1:
                if not any(stop in text for text in sources):
                    raise SamplingError(
                        f"lm.stop_token: {stop!r} is not one token of lm.tokenizer. Name one, such "
                        f"as {self._tokenizer.eos_token!r}, or add it to the tokenizer."
                    )
            probe = message_format.probe(QUESTION, ANSWER, FOLLOW_UP)
            if stop_tokens.closes_answers and stop not in probe:
                warn(f"lm.stop_token: {stop!r} is not used: the chat template has a stop token.")

    def _profile(self, has_tools: bool, args: Mapping[str, Any]) -> _Profile:
        """Return a template's profile. A tokenizer may have another template for tools."""
        if (key := (has_tools, repr(args))) not in self._profiles:
            if len(self._profiles) >= _MAX_PROFILES:
                self._profiles.clear()
            if not (self._source or getattr(self._tokenizer, "chat_template", None)):
                raise SamplingError(
                    "lm.tokenizer has no chat template for messages. Use an instruct model's "
                    "tokenizer, or set lm.chat_template."
                )
            source = self._tokenizer.get_chat_template(self._source, [] if has_tools else None)
            template = Template.of(self._tokenizer, source, {**self._args, **args})
            message_format = MessageFormat(template, has_tools)
            stop_tokens = find_stop_tokens(message_format, self._stop_token)
            self._profiles[key] = _Profile(message_format, stop_tokens, Aligner(message_format))
        return self._profiles[key]


def _strip_stop_tokens(turn: Turn, stop_tokens: StopTokens) -> Turn:
    """Remove stop tokens from the end of an answer, to which the template would add another."""
    if turn.role != "assistant" or not turn.parts:
        return turn
    last = turn.parts[-1].rstrip()
    for stop in stop_tokens.pattern.finditer(last):
        if stop.start() and stop.end() == len(last):
            shorter = replace(turn, parts=(*turn.parts[:-1], last[: stop.start()]))
            return _strip_stop_tokens(shorter, stop_tokens)
    return turn


class _AnswerFinder:
    """Finds the span of each answer in one aligned conversation."""

    def __init__(self, aligned: AlignedChat, stop_tokens: StopTokens) -> None:
        self._aligned, self._stop_tokens = aligned, stop_tokens
        self._text, self._turns = aligned.text, aligned.chat.turns
        # The text between two turns recurs. These remember how much of it is a header or a closing,
        # so that a long conversation costs few renderings. They serve no other one, since a
        # template may choose its generation prompt by what the turns say.
        self._header_sizes: dict[tuple[str, str], int] = {}
        self._closing_sizes: dict[str, int] = {}

    def find(self, warnings: set[RowWarning]) -> tuple[str, list[Span]]:
        """Return the text with any stop tokens that it lacked, and the trained spans in it."""
        runs, text = self._aligned.runs, self._text
        pieces: list[str] = []
        spans: list[Span] = []
        # `floor` is where the earlier turns end, and `added` the length of the stop tokens added.
        floor = copied = added = 0
        for run, following in zip(runs, [*runs[1:], None], strict=True):
            if not self._is_answer(run):
                floor = run.end
                continue
            assert run.turn is not None
            is_trained = self._turns[run.turn].is_trained
            begin = self._find_begin(run, run.turn, floor) if is_trained else None
            floor, stop = self._find_end(run, run.turn, following)
            ends_with_tag = run.last == "text" and text.endswith(">", run.end, floor)
            if ends_with_tag and stop == self._stop_tokens.eos:
                warnings.add(RowWarning.UNKNOWN_STOP)
            if begin is not None:
                spans.append((begin + added, floor + added + len(stop)))
            pieces += [text[copied:floor], stop]
            copied, added = floor, added + len(stop)
        return "".join(pieces) + text[copied:], spans

    def _is_answer(self, run: Run | None) -> bool:
        return bool(run and run.turn is not None and self._turns[run.turn].role == "assistant")

    def _find_begin(self, run: Run, turn: int, floor: int) -> int:
        """Return where an answer begins. `floor` is the end of what belongs to earlier turns."""
        key = self._text[floor : run.begin], run.first
        if key not in self._header_sizes:
            begin = min(self._find_prompt_end(run, turn, floor), run.begin)
            self._header_sizes[key] = max(begin - floor, 0)
        return floor + self._header_sizes[key]

    def _find_prompt_end(self, run: Run, turn: int, floor: int) -> int:
        """Return where the generation prompt for a turn ends in the whole text."""
        prompt = self._aligned.render_prefix(turn, generation_prompt=True)
        if prompt.text and self._text.startswith(prompt.text) and len(prompt.text) >= floor:
            return len(prompt.text)
        end, is_complete = self._match_prefix(prompt)
        # The template rewrites earlier turns, so only the prompt's end can match. A template with
        # no generation prompt does not count here, or the answer's header would be trained on.
        if prompt.text and is_complete and end > floor:
            if run.first != "text":
                return end
            if prompt != self._aligned.render_prefix(turn, generation_prompt=False):
                return end
        if run.first == "text":
            return run.begin
        # The template opens a call or reasoning somewhere before this run. It does so after all
        # that the text shares with the generation prompt, or with the header of a plain answer.
        ends = []
        for prefix in (prompt, self._aligned.render_answer_header(turn)):
            end, is_complete = self._match_prefix(prefix)
            # Two different tags may begin alike, and an answer must not begin inside one.
            if not is_complete and (cut := _PARTIAL_TAG.search(self._text, floor, max(end, floor))):
                end = cut.start()
            ends.append(end)
        return max(ends)

    def _find_end(self, run: Run, turn: int, following: Run | None) -> tuple[int, str]:
        """Return where an answer ends, and the stop token to add there if it has none."""
        ceiling = following.begin if following else len(self._text)
        stop_tokens, stops = self._stop_tokens, self._stop_tokens.pattern
        # A call's run ends with its name, and the arguments after it may hold a stop token's text.
        arguments = to_json(self._turns[turn].calls[-1].arguments) if run.last == "call" else ""
        found = stops.finditer(self._text, run.end, ceiling)
        if stop := next(islice(found, len(stops.findall(arguments)), None), None):
            return stop.end(), ""
        end = self._find_turn_end(run, turn, ceiling) if turn + 1 < len(self._turns) else ceiling
        end = run.end + len(self._text[run.end : end].rstrip())
        if self._is_answer(following) and not self._text[end:ceiling].strip():
            # The template joins this turn and the next into one answer.
            return ceiling, ""
        missing = stop_tokens.after_call if run.last == "call" else stop_tokens.after_text
        if missing is None:
            raise SamplingError(
                "the chat template ends an answer with no special token, and the tokenizer has no "
                "EOS. Set lm.stop_token."
            )
        return end, missing

    def _find_turn_end(self, run: Run, turn: int, ceiling: int) -> int:
        """Return where a turn's closing ends: the part that is also written when it is last."""
        key = self._text[run.end : ceiling]
        # The same text closes a turn in the same way only if it is known to be boilerplate.
        if key not in self._closing_sizes or not self._aligned.has_only_boilerplate:
            as_last_turn = self._aligned.render_prefix(turn + 1, generation_prompt=False)
            end, is_complete = self._match_prefix(as_last_turn)
            end = min(max(end, run.end), ceiling)
            if not is_complete and (unclosed := _UNCLOSED_TAG.search(self._text, run.end, end)):
                end = unclosed.start()
            self._closing_sizes[key] = end - run.end
        return run.end + self._closing_sizes[key]

    def _match_prefix(self, prefix: MarkedText) -> tuple[int, bool]:
        """Compare the text with a rendering of its first turns, after their last common marker.

        Return the offset in the text at which they stop agreeing, and whether that is the end of
        `prefix`. What comes before the marker may differ.
        """
        offsets = self._aligned.marked.offsets
        common_markers = prefix.offsets.keys() & offsets.keys()
        last = max(common_markers, key=prefix.offsets.__getitem__, default=-1)
        tail, at = prefix.text[prefix.offsets.get(last, 0) :], offsets.get(last, 0)
        same = len(commonprefix([tail, self._text[at : at + len(tail)]]))
        return at + same, same == len(tail)
