"""Brace ranges and lists in a path, as a shell expands them.

>>> expand("{a,b}-{08..10}.tar", "path")[:4]
['a-08.tar', 'a-09.tar', 'a-10.tar', 'b-08.tar']
"""

import re
from itertools import product

from lightning_sampling.errors import SamplingError

_GROUP = re.compile(r"\{([0-9]{1,18}\.\.[0-9]{1,18}|[^{}]*,[^{}]*)\}")
_MOST_PATHS = 1_000_000


def has_braces(path: str) -> bool:
    return bool(_GROUP.search(path))


def expand(path: str, what: str) -> list[str]:
    """`what` opens an error."""
    choices, count = [], 1
    for index, piece in enumerate(_GROUP.split(path)):
        if not index % 2:
            choices.append([piece])
            continue
        bounds = [] if "," in piece else piece.split("..")
        count *= abs(int(bounds[1]) - int(bounds[0])) + 1 if bounds else piece.count(",") + 1
        if count > _MOST_PATHS:
            raise SamplingError(f"{what} names over {_MOST_PATHS:,} files. Check its ranges.")
        choices.append(_numbers(*bounds) if bounds else piece.split(","))
    return ["".join(pieces) for pieces in product(*choices)]


def _numbers(first: str, last: str) -> list[str]:
    is_padded = any(len(bound) > 1 and bound.startswith("0") for bound in (first, last))
    width, step = max(len(first), len(last)) * is_padded, 1 if int(first) <= int(last) else -1
    return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]
