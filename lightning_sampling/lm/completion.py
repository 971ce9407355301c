"""Tokenize a completion so that it decodes to exactly what follows its prompt.

The two are tokenized apart where that is possible, as in generation, so that no token straddles
the prompt's end. But SentencePiece and WordPiece take the start of any text for that of a word.
"""

from collections.abc import Callable, Sequence
from os.path import commonprefix

Encode = Callable[[str], list[int]]
Decode = Callable[[Sequence[int]], str]

_SAMPLES = ("un", "happy"), ("A:\n", "Yes"), ("A: ", "Yes"), ("A:", " Yes"), ("2+2=", "4")
_LEAD_INS = "\n", "0"
"""Texts that seldom merge with what follows, which is then tokenized as from within a line."""


def joins_as_it_is(encode: Encode, decode: Decode) -> bool:
    return all(decode(encode(a) + encode(b)) == decode(encode(a + b)) for a, b in _SAMPLES)


def joined(prompt: str, completion: str, encode: Encode, decode: Decode) -> tuple[list[int], int]:
    """The tokens of both, and how many of them are the prompt's."""
    whole, opening = encode(prompt + completion), encode(prompt)
    wanted = decode(whole)
    for lead_in in ("", prompt, *_LEAD_INS):
        before, ids = encode(lead_in), encode(lead_in + completion)
        if ids[: len(before)] == before and decode(opening + ids[len(before) :]) == wanted:
            return opening + ids[len(before) :], len(opening)
    return whole, len(commonprefix([opening, whole]))
