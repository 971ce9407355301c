"""Refuse a row that has something which training on its tokens alone would ignore.

That is a mark on a bad answer, a picture or a sound, a system text or tool schemas that the row's
form does not use, or a weight on an answer. A column that `lm.keep` names is never refused.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from lightning_sampling.cache.encoded import is_media_file
from lightning_sampling.errors import SamplingError, short_repr
from lightning_sampling.lm.chat.turns import TRAIN_KEYS, Turn, parse_json
from lightning_sampling.sources.media import is_decoded_media

_LABEL_COLUMNS = ("label", "kto_tag")
_MEDIA_COLUMNS = frozenset(
    "image images audio audios video videos pixel_values input_features".split()
)
CHECKED_COLUMNS = frozenset({*_LABEL_COLUMNS, *_MEDIA_COLUMNS})
"""The names of the columns that may keep a row of token ids from being trained on as it is."""
_PLAIN_TYPES = frozenset({str, int, float, bool, type(None)})

Row = Mapping[str, Any]


def check_label(row: Row, kept: Collection[str], *, has_answer: bool) -> None:
    """Raise if a row is marked as bad. Beside a text with no answer, 0 is a class's number."""
    for column in _LABEL_COLUMNS:
        value = row.get(column)
        if value is None or column in kept:
            continue
        value = value.item() if getattr(value, "ndim", None) == 0 else value
        word = str(value).strip().lower() if isinstance(value, str | int | float) else ""
        is_zero_or_less = word in ("0", "0.0", "-1", "-1.0")
        if word == "false" or (is_zero_or_less and (has_answer or column == "kto_tag")):
            raise SamplingError(
                f"{column} is {short_repr(value)}, which marks a bad answer, and it would be "
                f"trained on as a good one. Add {column} to lm.keep for a loss such as KTO, leave "
                "such rows out with filter, or leave the column out with fields."
            )


def check_media(row: Row, kept: Collection[str]) -> None:
    """Raise if a row has a picture, a sound or a film, or names one."""
    for column, value in row.items():
        if column in _MEDIA_COLUMNS:
            is_media = _is_filled(value)
        else:
            is_media = type(value) not in _PLAIN_TYPES and _holds_media(value)
        if is_media and column not in kept:
            raise SamplingError(
                f"has a picture, a sound or a film in {column}, and its text would be trained on "
                f"alone. Add {column} to lm.keep, or leave it out with fields."
            )


def unused_system_error(*, is_chat: bool) -> SamplingError:
    reason = "Its chat has another system turn." if is_chat else "Only as_chat: true renders it."
    return SamplingError(
        f"has a system text that is not used. {reason} Join it to the text in map, leave it out "
        "with fields, or add system to lm.keep."
    )


def check_tools(row: Row, text: str, kept: Collection[str]) -> None:
    """Raise if a row that is trained on as plain text has tool schemas which that text lacks."""
    tools = None if "tools" in kept else parse_json(row.get("tools"))
    for tool in tools if isinstance(tools, list) else ():
        function = (tool.get("function") or tool) if isinstance(tool, Mapping) else None
        if isinstance(function, Mapping) and str(function.get("name") or "") not in text:
            raise SamplingError(
                "has tool schemas that are not used. Set as_chat: true to render them, leave them "
                "out with fields, or add tools to lm.keep."
            )


def check_weights(row: Row, turns: Collection[Turn], kept: Collection[str]) -> None:
    """Raise if a trained answer has another weight than 1, and its column is not kept."""
    for turn in turns:
        if not (turn.extras and turn.is_trained and turn.role == "assistant"):
            continue
        for key in TRAIN_KEYS:
            if turn.extras.get(key, 1) != 1 and (column := _find_column(row, turn)) not in kept:
                raise SamplingError(
                    f"{turn.name} has the {key} {short_repr(turn.extras[key])}, and would be "
                    "trained on at full weight. Make it 0 or 1 in map, leave such rows out with "
                    f"filter, or add {column} to lm.keep and weigh the loss yourself."
                )


def _find_column(row: Row, turn: Turn) -> str:
    """Return the name of the column that holds a turn."""
    for column, value in row.items():
        if any(
            item is turn.given for item in (value if isinstance(value, list | tuple) else [value])
        ):
            return column
    raise AssertionError("a turn with a weight comes from a column")


def _is_filled(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_filled, value))
    if isinstance(value, str | bytes | np.ndarray):
        return bool(value.size if isinstance(value, np.ndarray) else value)
    return type(value) not in _PLAIN_TYPES


def _holds_media(value: Any) -> bool:
    first = value[0] if type(value) is list and value else value
    is_sound = type(first) is dict and first.keys() >= {"array", "sampling_rate"}
    return is_sound or is_media_file(first) or is_decoded_media(first)
