"""Warnings about rows that are encoded all the same. Each is counted, and shown once a source."""

from collections.abc import Mapping
from enum import Enum

from lightning_sampling.errors import warn


class RowWarning(str, Enum):
    """Something that encoding lost or left unused in a row.

    The value is the key in a source's stats that counts such rows. The cache stores a bit for each
    member, in this order, so add new members at the end.
    """

    DROPPED_REASONING = "dropped_reasoning_rows"
    DROPPED_SCHEMAS = "dropped_schemas_rows"
    DROPPED_NULLS = "dropped_nulls_rows"
    UNPARSED_CALLS = "unparsed_calls_rows"
    UNKNOWN_STOP = "unknown_stop_rows"
    UNUSED_SYSTEM = "unused_system_rows"
    FALSE_LABEL = "false_label_rows"
    NOT_A_CHAT = "not_a_chat_rows"


_MESSAGES = {
    RowWarning.DROPPED_REASONING: (
        "reasoning that the chat template drops",
        "To train on it, set an lm.chat_template or lm.template_args that keep it, or make each "
        "answer the last turn of a row.",
    ),
    RowWarning.DROPPED_SCHEMAS: (
        "tool schemas that the chat template drops",
        "Set an lm.chat_template with tools, or write them into the system turn in map.",
    ),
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
    RowWarning.UNUSED_SYSTEM: (
        "a system text that is not used",
        "For a string prompt set as_chat: true; else join it to the text in map, or leave it out "
        "with fields.",
    ),
    RowWarning.FALSE_LABEL: (
        "label: false, which keeps no row out of training",
        "If that marks a bad answer, leave them out with filter; if not, leave the column out "
        "with fields.",
    ),
    RowWarning.NOT_A_CHAT: (
        "only text or input_ids, to which as_chat does not apply",
        "Name a prompt and a completion in fields, or remove as_chat.",
    ),
}
"""For each warning, what the rows have, and what the user can do about it."""


def describe_warnings(stats: Mapping[str, int]) -> list[str]:
    """Return a sentence with the number of rows for each warning in a source's stats."""
    counts = ((stats.get(warning.value, 0), _MESSAGES[warning][0]) for warning in RowWarning)
    return [f"{_rows_have(count)} {what}" for count, what in counts if count]


class RowWarningLog:
    """Shows each warning the first time that it appears in the stats of the source at `where`."""

    def __init__(self, where: str) -> None:
        self._where, self._pending = where, {warning.value: warning for warning in RowWarning}

    def __call__(self, stats: Mapping[str, int]) -> None:
        for key in [key for key in self._pending if stats.get(key)]:
            what, fix = _MESSAGES[self._pending.pop(key)]
            warn(f"{self._where}: some rows have {what}. {fix} The preview counts them.")


def _rows_have(count: int) -> str:
    return "1 row has" if count == 1 else f"{count:,} rows have"
