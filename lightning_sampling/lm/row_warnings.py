"""What encoding notices in rows. Each kind is counted, and some warn once for each source."""

from collections.abc import Collection, Mapping, Sequence
from enum import Enum

from lightning_sampling.errors import SamplingError, warn
from lightning_sampling.lm.chat.turns import Turn


class RowWarning(str, Enum):
    """Something that encoding lost or left unused in a row.

    The value is the key in a source's stats that counts such rows. The cache stores a bit for each
    member, in this order, so a change needs a new `ENCODING`.
    """

    DROPPED_REASONING = "dropped_reasoning_rows"
    DROPPED_SCHEMAS = "dropped_schemas_rows"
    DROPPED_NULLS = "dropped_nulls_rows"
    UNPARSED_CALLS = "unparsed_calls_rows"
    UNKNOWN_STOP = "unknown_stop_rows"
    NOT_A_CHAT = "not_a_chat_rows"
    DROPPED_LAST_REASONING = "dropped_last_reasoning_rows"


_MESSAGES = {
    RowWarning.DROPPED_REASONING: ("earlier reasoning that the chat template drops", ""),
    RowWarning.DROPPED_LAST_REASONING: (
        "a last answer whose reasoning the chat template drops",
        "",
    ),
    RowWarning.DROPPED_SCHEMAS: ("tool schemas that the chat template drops", ""),
    RowWarning.DROPPED_NULLS: (
        "null tool arguments, which are removed",
        "A table cannot tell a null from a missing key. To keep nulls, store the arguments as "
        "JSON text.",
    ),
    RowWarning.UNPARSED_CALLS: (
        "a function_call that is no JSON with a name, and so is trained as plain text",
        'Write it as {"name": ..., "arguments": ...} in map.',
    ),
    RowWarning.UNKNOWN_STOP: (
        "answers that the chat template closes with a tag that is no token, and that get an EOS",
        "Add the template's tags to the tokenizer, or name the closing one in lm.stop_token.",
    ),
    RowWarning.NOT_A_CHAT: (
        "only text or input_ids, to which as_chat does not apply",
        "Name a prompt and a completion in fields, or remove as_chat.",
    ),
}
"""For each warning, what the rows have, and what the user can do. Without that it only counts."""

_REFUSED = {
    RowWarning.DROPPED_LAST_REASONING: (
        "reasoning",
        "Set an lm.chat_template or lm.template_args that keep it",
    ),
    RowWarning.DROPPED_SCHEMAS: (
        "tools",
        "Set an lm.chat_template with tools, write them into the system turn in map",
    ),
}
"""The losses that are errors, each with its name in `lm.allow_dropped` and a way to avoid it."""


def note_dropped_reasoning(turns: Sequence[Turn], index: int) -> RowWarning:
    """Return what it means that a template drops the reasoning of one of some turns."""
    is_last = not any(turn.is_answer for turn in turns[index + 1 :])
    if is_last and turns[index].is_trained:
        return RowWarning.DROPPED_LAST_REASONING
    return RowWarning.DROPPED_REASONING


def refuse_losses(warnings: Collection[RowWarning], allowed: Collection[str]) -> None:
    """Raise if a row has lost something that `lm.allow_dropped` does not name."""
    lost = [warning for warning in _REFUSED if warning in warnings]
    if refused := [warning for warning in lost if _REFUSED[warning][0] not in allowed]:
        names = dict.fromkeys([*allowed, *(_REFUSED[warning][0] for warning in refused)])
        raise SamplingError(
            f"has {_MESSAGES[refused[0]][0]}. {_REFUSED[refused[0]][1]}, or accept the loss with "
            f"lm.allow_dropped: [{', '.join(names)}]."
        )


def describe_warnings(stats: Mapping[str, int]) -> list[str]:
    """Return a sentence with the number of rows for each warning in a source's stats."""
    counts = ((stats.get(warning.value, 0), _MESSAGES[warning][0]) for warning in RowWarning)
    return [f"{_rows_have(count)} {what}" for count, what in counts if count]


class RowWarningLog:
    """Shows each warning the first time that it appears in the stats of the source at `where`."""

    def __init__(self, where: str) -> None:
        self._where = where
        self._pending = {warning.value: warning for warning, (_, fix) in _MESSAGES.items() if fix}

    def __call__(self, stats: Mapping[str, int]) -> None:
        for key in [key for key in self._pending if stats.get(key)]:
            what, fix = _MESSAGES[self._pending.pop(key)]
            warn(f"{self._where}: some rows have {what}. {fix} The preview counts them.")


def _rows_have(count: int) -> str:
    return "1 row has" if count == 1 else f"{count:,} rows have"
