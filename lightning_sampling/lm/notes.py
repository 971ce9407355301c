"""What encoding has to say of a row that it does not refuse: counted, and warned of once."""

from collections.abc import Mapping
from enum import Enum

from lightning_sampling.errors import warn


class Note(str, Enum):
    """The value is its key in a source's tally, which counts rows."""

    DROPPED_REASONING = "dropped_reasoning_rows"
    DROPPED_SCHEMAS = "dropped_schemas_rows"
    DROPPED_NULLS = "dropped_nulls_rows"
    UNPARSED_CALLS = "unparsed_calls_rows"
    UNKNOWN_STOP = "unknown_stop_rows"
    UNUSED_SYSTEM = "unused_system_rows"
    FALSE_LABEL = "false_label_rows"
    NOT_A_CHAT = "not_a_chat_rows"


_WORDINGS = {
    Note.DROPPED_REASONING: (
        "reasoning that the chat template drops",
        "To train on it, set an lm.chat_template or lm.template_args that keep it, or make each "
        "answer the last turn of a row.",
    ),
    Note.DROPPED_SCHEMAS: (
        "tool schemas that the chat template drops",
        "Set an lm.chat_template with tools, or write them into the system turn in map.",
    ),
    Note.DROPPED_NULLS: (
        "null tool arguments, which are removed",
        "A table cannot tell a null from a missing key. To keep nulls, store the arguments as "
        "JSON text.",
    ),
    Note.UNPARSED_CALLS: (
        "a function_call that is no JSON with a name, and so is trained as plain text",
        'Write it as {"name": ..., "arguments": ...} in map.',
    ),
    Note.UNKNOWN_STOP: (
        "answers that the chat template closes with a tag that is no token, and that get an EOS",
        "Add the template's tags to the tokenizer, or name the closing one in lm.stop_token.",
    ),
    Note.UNUSED_SYSTEM: (
        "a system text that is not used",
        "For a string prompt set as_chat: true; else join it to the text in map, or leave it out "
        "with fields.",
    ),
    Note.FALSE_LABEL: (
        "label: false, which keeps no row out of training",
        "If that marks a bad answer, leave them out with filter; if not, leave the column out "
        "with fields.",
    ),
    Note.NOT_A_CHAT: (
        "only text or input_ids, to which as_chat does not apply",
        "Name a prompt and a completion in fields, or remove as_chat.",
    ),
}


def noted(tally: Mapping[str, int]) -> list[str]:
    counts = ((tally.get(note.value, 0), _WORDINGS[note][0]) for note in Note)
    return [f"{_rows_have(count)} {what}" for count, what in counts if count]


class NoteWarnings:
    """Warns of each kind of note once, for one source."""

    def __init__(self, where: str) -> None:
        self._where, self._unsaid = where, {note.value: note for note in Note}

    def __call__(self, tally: Mapping[str, int]) -> None:
        for key in [key for key in self._unsaid if tally.get(key)]:
            what, fix = _WORDINGS[self._unsaid.pop(key)]
            warn(f"{self._where}: some rows have {what}. {fix} The preview counts them.")


def _rows_have(count: int) -> str:
    return "1 row has" if count == 1 else f"{count:,} rows have"
