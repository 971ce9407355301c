"""The conversations of the chat matrix. Each word that a cell is judged by occurs in one place."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

SCHEMA = {
    "name": "tide",
    "description": "Looks up an almanac.",
    "parameters": {
        "type": "object",
        "properties": {"port": {"type": "string", "description": "A harbour."}},
        "required": ["port"],
    },
}
TOOLS = [{"type": "function", "function": SCHEMA}]


@dataclass
class Case:
    name: str
    messages: list[dict]
    """In transformers' own form."""
    trained: list[str]
    context: list[str]
    reasoning: list[str] = field(default_factory=list)
    tools: list[dict] | None = None
    row: dict = field(default_factory=dict)
    """What we are given, where that is not `messages` and `tools` as they are."""
    written: list[dict] | None = None
    """`messages` with each call as a turn's text, which the row also stands for."""
    has_untrained_answer: bool = False

    def __post_init__(self) -> None:
        self.row = self.row or {"messages": self.messages, "tools": self.tools}
        self.schemas = ["almanac"] if self.tools else []

    def spellings(self) -> Iterator[tuple[list[dict], list[dict] | None]]:
        shapes = [self.tools, [SCHEMA]] if self.tools else [None]
        versions = filter(None, [self.messages, self.written])
        for messages, tools, *choices in product(versions, shapes, *[(False, True)] * 4):
            spelled = [_spelled(message, *choices) for message in messages]
            yield spelled, tools
            if any("tool_calls" in message for message in spelled):
                yield _with_ids(spelled), tools


def _with_ids(messages: list[dict]) -> list[dict]:
    """Mistral's templates want an id of nine characters on each call and on its result."""
    messages = json.loads(json.dumps(messages))
    called = (call for message in messages for call in message.get("tool_calls", ()))
    results = (message for message in messages if message["role"] == "tool")
    for key, items in (("id", called), ("tool_call_id", results)):
        for number, item in enumerate(items):
            item[key] = f"call{number:05}"
    return messages


def _spelled(message: dict, as_parts: bool, as_json: bool, named: bool, apart: bool) -> dict:
    message = json.loads(json.dumps(message))
    if apart and "</think>" in message["content"]:
        thought, message["content"] = message["content"].removeprefix("<think>").split("</think>")
        message["reasoning_content"] = thought
    if as_parts:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if named and message["role"] == "tool":
        message["name"] = "tide"
    for call in message.get("tool_calls", ()) if as_json else ():
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


def user(text: str) -> dict:
    return {"role": "user", "content": text}


def assistant(text: str, **keys: object) -> dict:
    return {"role": "assistant", "content": text, **keys}


def calls(*ports: str, text: str = "", **keys: object) -> dict:
    functions = ({"name": "tide", "arguments": {"port": port}} for port in ports)
    listed = [{"type": "function", "function": function} for function in functions]
    return assistant(text, tool_calls=listed, **keys)


def result(text: str) -> dict:
    return {"role": "tool", "content": text}


SYSTEM = {"role": "system", "content": "Speak tersely."}
FIRST = [user("Which quay floods?"), assistant('The "northern" one.\n\nÉvitez-le.')]
SECOND = [user("And on Tuesdays?"), assistant("Seldom.")]
TRIP = [FIRST[0], calls("Dover"), result("06:41"), FIRST[1]]
WRITTEN_CALL = json.dumps({"name": "tide", "arguments": {"port": "Dover"}})
SHAREGPT = zip(
    ("human", "function_call", "observation", "gpt"),
    (FIRST[0]["content"], WRITTEN_CALL, "06:41", FIRST[1]["content"]),
    strict=True,
)
ANSWERS, QUESTIONS = ["northern", "Évitez", "Seldom"], ["quay", "Tuesdays"]
CALLED, ASKED = ["Dover", "northern"], ["quay", "06:41"]

CONVERSATIONS = [
    Case("one exchange", FIRST, ANSWERS[:2], QUESTIONS[:1]),
    Case("two exchanges", FIRST + SECOND, ANSWERS, QUESTIONS),
    Case("a system turn", [SYSTEM, *FIRST, *SECOND], ANSWERS, ["tersely", *QUESTIONS]),
    Case("a question at the end", [*FIRST, SECOND[0]], ANSWERS[:2], QUESTIONS),
    Case(
        "content parts",
        FIRST + SECOND,
        ANSWERS,
        QUESTIONS,
        row={"messages": [_spelled(turn, True, False, False, False) for turn in FIRST + SECOND]},
    ),
    Case(
        "an answer switched off",
        FIRST + SECOND,
        ["Seldom"],
        ["northern", *QUESTIONS],
        row={"messages": [FIRST[0], FIRST[1] | {"train": False}, *SECOND]},
        has_untrained_answer=True,
    ),
    Case(
        "reasoning in its own key",
        [FIRST[0], FIRST[1] | {"reasoning_content": "Recall moons."}, SECOND[0]]
        + [SECOND[1] | {"reasoning_content": "Count weekdays."}],
        ANSWERS,
        QUESTIONS,
        reasoning=["Recall moons", "Count weekdays"],
    ),
    Case(
        "reasoning in the text",
        [SECOND[0], assistant("<think>Count weekdays.</think>Seldom.")],
        ["Seldom"],
        ["Tuesdays"],
        reasoning=["Count weekdays"],
    ),
    Case(
        "thinking turned off",
        FIRST + SECOND,
        ANSWERS,
        QUESTIONS,
        row={"messages": FIRST + SECOND, "chat_template_kwargs": {"enable_thinking": False}},
    ),
    Case("schemas and no call", FIRST, ANSWERS[:2], ["quay"], tools=TOOLS),
    Case("a call at the end", TRIP[:2], ["Dover"], ["quay"], tools=TOOLS),
    Case("call, result, answer", TRIP, CALLED, ASKED, tools=TOOLS),
    Case("the same, and more turns", TRIP + SECOND, [*CALLED, "Seldom"], ASKED, tools=TOOLS),
    Case(
        "arguments as JSON text",
        TRIP,
        CALLED,
        ASKED,
        tools=TOOLS,
        row={"messages": [_spelled(turn, False, True, False, False) for turn in TRIP]}
        | {"tools": TOOLS},
    ),
    Case(
        "ShareGPT's function_call",
        TRIP,
        CALLED,
        ASKED,
        tools=TOOLS,
        row={"conversations": [{"from": name, "value": text} for name, text in SHAREGPT]}
        | {"tools": json.dumps([SCHEMA])},
        written=[TRIP[0], assistant(WRITTEN_CALL), *TRIP[2:]],
    ),
    Case(
        "reasoning before a call",
        [TRIP[0], calls("Dover", reasoning_content="Recall moons."), *TRIP[2:]],
        CALLED,
        ASKED,
        reasoning=["Recall moons"],
        tools=TOOLS,
    ),
    Case(
        "text before a call",
        [TRIP[0], calls("Dover", text="Momentarily.")],
        ["Momentarily", "Dover"],
        ["quay"],
        tools=TOOLS,
    ),
    Case(
        "two calls at once",
        [TRIP[0], calls("Dover", "Calais"), result("06:41"), result("07:12"), TRIP[3]],
        [*CALLED, "Calais"],
        [*ASKED, "07:12"],
        tools=TOOLS,
    ),
    Case(
        "two calls in turn",
        [*TRIP[:3], calls("Calais"), result("07:12"), TRIP[3]],
        [*CALLED, "Calais"],
        [*ASKED, "07:12"],
        tools=TOOLS,
    ),
]
