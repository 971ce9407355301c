"""`cache_limit`, and the options that a source with `on_demand` cannot have."""

import re
from fractions import Fraction

from lightning_sampling.config.options import Options

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?) *(?:([KMGT])(i?))?B?", re.I)
_NO_PASS = "needs a pass over all rows, which on_demand never makes."
_REFUSED = {
    "dataset": "has no blocks to fetch. Remove on_demand, or give a path.",
    "filter": f"{_NO_PASS} Filter the files beforehand, list the rows in exclude, or use "
    "streaming: true in its place.",
    "hold_out_by": f"{_NO_PASS} Keep the held-out groups in files of their own, as a named split.",
    "stratify_by": f"{_NO_PASS} Keep the held-out rows in files of their own, as a named split.",
    "partition_by": f"{_NO_PASS} Keep each value in files of its own, as a source.",
    "num_proc": "does not apply to on_demand, where workers do all the work. Use num_workers.",
}


def check_on_demand(source: Options) -> None:
    if not source.get("on_demand"):
        source.refuse(["shuffle_blocks"], "only applies to on_demand: true. Remove it.")
        return
    if source.get("streaming"):
        source.fail("streaming", "conflicts with on_demand. Keep one of them.")
    for key, reason in _REFUSED.items():
        source.refuse([key], reason)


def read_bytes(options: Options, key: str) -> int:
    if not (match := _SIZE.fullmatch(str(options.get(key)))):
        options.fail(key, "is not a size. Give bytes, or one such as 20GB or 512MiB.")
    number, unit, is_binary = match.groups()
    power = " KMGT".index((unit or " ").upper())
    return int(Fraction(number.replace("_", "")) * (1024 if is_binary else 1000) ** power)
