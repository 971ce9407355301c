"""Find the tokens with which a chat template ends an answer.

A probe answer is rendered once as the last turn, and once with a turn after it. The special tokens
that follow it in both renderings close it. In this table `<a>` and `<b>` are special tokens, and
the last column is what we add to an answer that has no stop token:

    last         followed       stops     added
    <a>\\n        <a>\\n<b>user   <a>
    <a><b>       <a><b>...      <b>                 (`<a>` is trained too, on the way to it)
    <a>          <b>...         <a>, <b>
    nothing      <b>...         <b>       <b>       (the next role's tag)
    nothing      text           EOS       EOS
"""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from lightning_sampling.lm.chat.message_format import (
    ANSWER,
    CALL,
    FOLLOW_UP,
    QUESTION,
    RESULT,
    MessageFormat,
)
from lightning_sampling.lm.chat.turns import Turn


@dataclass(frozen=True)
class StopTokens:
    """The ways in which one template ends an answer."""

    pattern: re.Pattern[str]
    """Matches each token that ends an answer."""
    after_text: str | None
    after_call: str | None
    """The tokens to add after a text and after a call, where the template writes no stop token."""
    closes_answers: bool
    """Whether the template writes a stop token after the last answer."""
    eos: str | None


def find_stop_tokens(message_format: MessageFormat, stop_token: str | None) -> StopTokens:
    """Return a template's stop tokens. `stop_token` is the user's `lm.stop_token`."""
    tokenizer = message_format.template.tokenizer
    chosen, eos = _as_set(stop_token), _as_set(tokenizer.eos_token)
    specials = _special_tokens(tokenizer) | chosen
    last, followed, shared = _probe_ending(message_format, specials, ANSWER, ANSWER.text, FOLLOW_UP)
    closing = [token for token in last[:shared] if token in specials]
    # A template may end any text with a header such as `<start>assistant`, which closes nothing.
    if len(closing) > 1 and last[shared - 1] == closing[-1] and _starts_with_word(last[shared:]):
        closing.pop()
    last_stop = closing[-1:] or [token for token in last if token in specials][:1]
    tag = "" if closing else _leading_tag(followed, 0, specials)
    stops = {*last_stop, *_as_set(tag.strip()), *eos, *chosen}
    after_text = after_call = tag or tokenizer.eos_token

    if message_format.renders_calls:
        last, followed, shared = _probe_ending(message_format, specials, CALL, "7007", RESULT)
        if not last_stop:
            # The call's own closing tag may be special, but generation does not stop there.
            call_tag = _leading_tag(followed, shared, specials)
            stops, after_call = stops | _as_set(call_tag.strip()), call_tag or after_call
        elif stops.isdisjoint(last) and last and last[-1] in specials:
            stops.add(last[-1])

    # The user's stop token is added wherever one is missing. If the template closes no answer, it
    # also replaces the next role's tag as a stop.
    if stop_token and not last_stop and stop_token != tag.strip():
        stops, after_text, after_call = eos | chosen, stop_token, stop_token
    elif stop_token and last_stop:
        after_text = after_call = stop_token
    return StopTokens(_any_of(stops), after_text, after_call, bool(last_stop), tokenizer.eos_token)


def _probe_ending(
    message_format: MessageFormat, specials: set[str], answer: Turn, last_word: str, following: Turn
) -> tuple[list[str], list[str], int]:
    """Return what a template writes after an answer that is last, and after one that is followed.

    Both are split into special tokens and the texts between them. The third value is how many of
    those the two have in common.
    """
    splitter = re.compile(f"({_any_of(specials).pattern})")
    last = message_format.probe(QUESTION, answer).partition(last_word)[2].rstrip()
    followed = message_format.probe(QUESTION, answer, following).partition(last_word)[2] or last
    followed = followed.partition(following.text)[0]
    last_parts = list(filter(None, splitter.split(last)))
    followed_parts = list(filter(None, splitter.split(followed)))
    pairs = zip(last_parts, followed_parts, strict=False)
    same = takewhile(lambda pair: pair[0].strip() == pair[1].strip(), pairs)
    return last_parts, followed_parts, len(list(same))


def _leading_tag(tokens: list[str], begin: int, specials: set[str]) -> str:
    """Return the special token at `begin` with any white space before it, or an empty string."""
    space = "".join(takewhile(str.isspace, tokens[begin:]))
    index = begin + 1 if space else begin
    return space + tokens[index] if index < len(tokens) and tokens[index] in specials else ""


def _starts_with_word(tokens: list[str]) -> bool:
    return bool(tokens) and tokens[0][0].isalnum()


def _special_tokens(tokenizer: Any) -> set[str]:
    """Return the special tokens, and the added tags that many tokenizers do not call special."""
    tags = {token for token in tokenizer.get_added_vocab() if not token.isalnum()}
    return {token for token in (*tokenizer.all_special_tokens, *tags) if token.strip()}


def _as_set(token: str | None) -> set[str]:
    return {token} if token else set()


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, the longest first."""
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
