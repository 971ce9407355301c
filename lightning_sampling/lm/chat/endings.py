"""The tokens with which a template ends an answer.

A sample answer is rendered as the last turn, and with a turn after it. What the two have in common
after the answer closes it. With `<a>` and `<b>` for special tokens:

    last         followed       stops     missing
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

from lightning_sampling.errors import SamplingError
from lightning_sampling.lm.chat.dialect import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, Dialect
from lightning_sampling.lm.chat.turns import Turn


@dataclass(frozen=True)
class Endings:
    stops: re.Pattern[str]
    """Matches each token that ends an answer."""
    after_text: str | None
    after_call: str | None
    """What to add where the template gives no stop."""
    closes_answers: bool
    eos: str | None


def find_endings(dialect: Dialect, stop_token: str | None) -> Endings:
    tokenizer = dialect.template.tokenizer
    chosen, eos = _tokens(stop_token), _tokens(tokenizer.eos_token)
    specials = _special_tokens(tokenizer) | chosen
    last, followed, shared = _after(dialect, specials, ANSWER, ANSWER.text, FOLLOW_UP)
    closing = [token for token in last[:shared] if token in specials]
    # A template may end any text with a header such as `<start>assistant`, which closes nothing.
    if len(closing) > 1 and last[shared - 1] == closing[-1] and _is_word(last[shared:]):
        closing.pop()
    last_stop = closing[-1:] or [token for token in last if token in specials][:1]
    tag = "" if closing else _leading_tag(followed, 0, specials)
    stops = {*last_stop, *_tokens(tag.strip()), *eos, *chosen}
    after_text = after_call = tag or tokenizer.eos_token

    if dialect.has_calls:
        last, followed, shared = _after(dialect, specials, CALL, "7007", RESULT)
        if not last_stop:
            # The call's own closing tag may be special, but generation does not stop there.
            call_tag = _leading_tag(followed, shared, specials)
            stops, after_call = stops | _tokens(call_tag.strip()), call_tag or after_call
        elif stops.isdisjoint(last) and last and last[-1] in specials:
            stops.add(last[-1])
    if stop_token and not last_stop and stop_token != tag.strip():
        stops, after_text, after_call = eos | chosen, stop_token, stop_token
    elif stop_token and last_stop:
        after_text = after_call = stop_token
    return Endings(_any_of(stops), after_text, after_call, bool(last_stop), tokenizer.eos_token)


def no_stop_token() -> SamplingError:
    return SamplingError(
        "the chat template ends an answer with no special token, and the tokenizer has no EOS. "
        "Set lm.stop_token."
    )


def _after(
    dialect: Dialect, specials: set[str], answer: Turn, last_word: str, following: Turn
) -> tuple[list[str], list[str], int]:
    """What comes after an answer, last and followed, and how much of that is the same.

    Both are cut into special tokens and the texts between them.
    """
    splitter = re.compile(f"({_any_of(specials).pattern})")
    last = dialect.sample(QUESTION, answer).partition(last_word)[2].rstrip()
    followed = dialect.sample(QUESTION, answer, following).partition(last_word)[2] or last
    followed = followed.partition(following.text)[0]
    ends, goes_on = (list(filter(None, splitter.split(text))) for text in (last, followed))
    same = takewhile(lambda pair: pair[0].strip() == pair[1].strip(), zip(ends, goes_on))  # noqa: B905
    return ends, goes_on, len(list(same))


def _leading_tag(tokens: list[str], begin: int, specials: set[str]) -> str:
    """The special token that comes next, with any white space before it."""
    space = "".join(takewhile(str.isspace, tokens[begin:]))
    following = tokens[begin + bool(space) :][:1]
    return space + following[0] if following and following[0] in specials else ""


def _is_word(tokens: list[str]) -> bool:
    return bool(tokens) and tokens[0][0].isalnum()


def _special_tokens(tokenizer: Any) -> set[str]:
    """Many tokenizers have their turns' tags as added tokens that are not declared special."""
    tags = {token for token in tokenizer.get_added_vocab() if not token.isalnum()}
    return {token for token in (*tokenizer.all_special_tokens, *tags) if token.strip()}


def _tokens(token: str | None) -> set[str]:
    return {token} if token else set()


def _any_of(tokens: set[str]) -> re.Pattern[str]:
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
