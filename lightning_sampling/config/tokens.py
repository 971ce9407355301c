"""Read a count that is given in samples, or in tokens.

>>> options = Options({"epoch_size": "1.5B tokens"}, "", ["epoch_size"])
>>> count = read_tokens(options, "epoch_size")
>>> count, isinstance(count, Tokens)
(1500000000, True)
"""

import re
from fractions import Fraction

from lightning_sampling.config.options import Options

_TOKENS = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:[eE]\+?\d\d?)?) *([kKMBT]?) *tokens")
_POWERS = {"": 0, "k": 1, "K": 1, "M": 2, "B": 3, "T": 4}


class Tokens(int):
    """A number of tokens, which becomes one of samples once the sources are open."""


def read_tokens(options: Options, key: str) -> Tokens | None:
    """Return an option's value if it is written in tokens, and otherwise None."""
    value = options.get(key)
    if not (isinstance(value, str) and "token" in value.lower()):
        return None
    if not (match := _TOKENS.fullmatch(value.strip())):
        options.fail(key, "is no count of tokens. Write it as 500M tokens, with k, M, B or T.")
    count = Fraction(match[1].replace("_", "")) * 1000 ** _POWERS[match[2]]
    if count.denominator != 1:
        options.fail(key, "is not a whole number of tokens. Round it.")
    return Tokens(count)


def read_count(options: Options, key: str, least: int = 0) -> int | None:
    """Return a whole number of samples, or of `Tokens`."""
    if (tokens := read_tokens(options, key)) is None:
        return options.whole(key, least)
    if tokens < least:
        options.fail(key, f"is too small. Use {least} or more.")
    return tokens
