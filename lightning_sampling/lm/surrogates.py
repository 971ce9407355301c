r"""Find half of a character: what is left of an emoji when text is cut in UTF-16.

>>> half_character([Completion("", "cut here \ud83d")])[:46]
"has '\\ud83d', half of a character, after 'cut "
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import filterfalse
from typing import Any

from lightning_sampling.lm.chat.turns import Conversation
from lightning_sampling.lm.forms import Completion, Document


def half_character(documents: Iterable[Document]) -> str | None:
    """What to tell the user of the first one, if there is any."""
    for document in documents:
        for text in filterfalse(str.isascii, _texts(document)):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                return (
                    f"has {text[error.start]!r}, half of a character, after "
                    f"{text[max(error.start - 30, 0) : error.start]!r}. Replace it in map with "
                    "text.encode(errors='replace').decode(), or leave the row out with filter."
                )
    return None


def _texts(document: Document) -> Iterable[str]:
    if not isinstance(document, Conversation):
        return document if isinstance(document, Completion) else ()
    texts: list[str] = []
    if document.tools or document.template_args:
        texts += _texts_in([document.tools, document.template_args])
    for turn in document.turns:
        texts += turn.role, turn.reasoning, *turn.parts
        if turn.calls or turn.extras:
            texts += _texts_in([turn.extras, [[call.name, call.arguments] for call in turn.calls]])
    return texts


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
