"""What is trained under a chat template, with one small template for each habit of real ones."""

import json
import random
import warnings
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers.utils import chat_template_utils

from lightning_sampling import SamplingDataModule, SamplingError

from support.chats import (
    CALLS,
    assistant,
    brackets,
    call,
    chat,
    first_batch,
    marked,
    module,
    result,
    template,
    tokenizer,
    turn,
    user,
)
from support.data import write_jsonl
from support.ranks import on_ranks
from support.training import check_every_resume

pytestmark = pytest.mark.filterwarnings("error:sources.s", "error:lm\\.")

TWO = chat(user(), assistant(), user("Q2"), assistant("A2"))
TRIP = user(), call(), result(), assistant()
FIRST_CALL = CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")
CALLED = '<call>f {"x": 1}</call>'
TRIP_TEXT = f"<user>Q<end><assistant>[{CALLED}<end>]<tool>R<end><assistant>[A<end>]"
SCHEMA = {"name": "f", "description": "Finds.", "parameters": {"properties": {"x": {}}}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content if m.content is string else '' }}",
        "{{ m.content | trim }}",
        "{{ '' + m.content }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ],
    ids=["drops lists", "prints lists", "refuses lists", "needs lists"],
)
@pytest.mark.parametrize("content", ["At six", parts("At six"), parts("At s", "ix")], ids=str)
def test_content_is_text_or_parts_whichever_the_template_wants(body, content):
    row = chat(user(parts("Q")), assistant(content))
    assert marked(row, template(body)) == "<user>Q<end><assistant>[At six<end>]"


def test_a_template_that_joins_parts_in_its_own_way_gets_them():
    body = (
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join('/') }}"
    )
    assert marked(chat(user(), assistant(parts("a", "b"))), template(body)).endswith("[a/b<end>]")


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_part_that_is_not_text_is_refused(role):
    picture = [*parts("See"), {"type": "image_url", "image_url": {"url": "a.png"}}]
    with pytest.raises(SamplingError, match="sources.s, row 0: the content part .*image_url.*map"):
        marked(chat(turn(role, picture), assistant()))


ARGUMENTS = {
    "tojson": "{{ c.function.arguments | tojson }}",
    "joined as text": "{{ '' + c.function.arguments }}",
    "printed": "{{ c.function.arguments }}",
    "bare calls": "{{ c.arguments | tojson }}",
}


@pytest.mark.parametrize("arguments", ARGUMENTS.values(), ids=ARGUMENTS)
@pytest.mark.parametrize(
    "given",
    [
        call({"x": "é", "y": None}),
        call('{"x": "é", "y": null}'),
        assistant(None, tool_calls=[{"name": "f", "arguments": {"x": "é", "y": None}}]),
        assistant(None, function_call={"name": "f", "arguments": '{"x": "é", "y": null}'}),
        assistant("", tool_calls=json.dumps(call({"x": "é", "y": None})["tool_calls"])),
        assistant(None, tool_calls=[{"name": "f", "args": {"x": "é", "y": None}, "id": "1"}]),
        assistant("", tool_calls=[{"function": {"name": "f", "kwargs": {"x": "é", "y": None}}}]),
    ],
    ids=["mapping", "text", "bare", "function_call", "all as text", "args", "an unknown key"],
)
def test_arguments_are_trained_as_json_once_with_their_nulls(arguments, given):
    name = "{{ c.function.name }}" if "function" in arguments else "{{ c.name }}"
    body = "{{ m.content }}{% for c in m.tool_calls or [] %}" + name + arguments + "{% endfor %}"
    text = marked(chat(user(), given), template(body))
    assert text == '<user>Q<end><assistant>[f{"x": "é", "y": null}<end>]'


def test_text_arguments_stay_as_written_only_where_the_template_treats_both_alike():
    def body(mapping):
        choice = "{% set a = c.function.arguments %}{% if a is string %}{{ a }}{% else %}"
        calls = f"{{{{ c.function.name }}}}{choice}{mapping}{{% endif %}}"
        return "{{ m.content }}{% for c in m.tool_calls or [] %}" + calls + "{% endfor %}"

    row = chat(user(), call('{"x":1}'))
    assert marked(row, template(body("{{ a | tojson }}"))).endswith('[f{"x":1}<end>]')
    assignments = "{% for k, v in a.items() %} {{ k }}={{ v }}{% endfor %}"
    assert marked(row, template(body(assignments))).endswith("[f x=1<end>]")
    with pytest.raises(SamplingError, match="row 0: the arguments of the call to f are '{x'"):
        marked(chat(user(), call("{x")))


@pytest.mark.parametrize("stored", ["parquet", "streamed", "dataset", "exported"])
def test_the_nulls_that_a_table_fills_in_are_not_trained(stored):
    rows = [chat(user(tool_calls=None), call(arguments)) for arguments in ({"x": 1}, {"y": 2})]
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "rows.parquet")
    source = {
        "parquet": "rows.parquet",
        "streamed": {"path": "rows.parquet", "streaming": True, "lm": {"overflow": "error"}},
        "dataset": datasets.Dataset(table),
        "exported": write_jsonl("rows.jsonl", table.to_pylist()),
    }[stored]
    with pytest.warns(UserWarning, match="sources.s: some rows have null tool arguments"):
        assert brackets(first_batch(module(source))).endswith(f"[{CALLED}<end>]")


def sharegpt(*pairs):
    return {"conversations": [{"from": name, "value": text} for name, text in pairs]}


WRITTEN = '{"name": "f", "arguments": {"x": 1}}'


@pytest.mark.parametrize(
    "names",
    [
        ("human", "function_call", "observation", "gpt"),
        ("prompter", "tool_call", "tool_response", "bot"),
        ("User", "function_call", "function", "model"),
        ("user", "tool_call", "ipython", "assistant"),
    ],
    ids=" ".join,
)
def test_written_calls_and_other_trainers_roles(names):
    row = sharegpt(*zip(names, ("Q", WRITTEN, "R", "A"), strict=True))
    known = "if m.role in ['user', 'assistant', 'tool']"
    assert marked(row, template(only=known)) == TRIP_TEXT
    without_calls = template("{{ m.content }}", only=known)
    assert marked(row, without_calls) == TRIP_TEXT.replace(CALLED, WRITTEN)


def test_written_calls_in_a_row_are_one_turn_and_results_get_their_names():
    other = WRITTEN.replace('"f"', '"g"')
    turns = ("gpt", "Wait"), ("tool_call", WRITTEN), ("tool_call", other), *[("tool", "R")] * 2
    text = marked(sharegpt(("human", "Q"), *turns), template("{{ m.name }}{{ m.content }}" + CALLS))
    second = CALLED.replace("f {", "g {")
    assert text == f"<user>Q<end><assistant>[Wait{CALLED}{second}<end>]<tool>fR<end><tool>gR<end>"
    with pytest.warns(UserWarning, match="a function_call that is no JSON"):
        assert "[f(1)<end>]" in marked(sharegpt(("human", "Q"), ("function_call", "f(1)")))


def test_developer_is_system_unless_the_template_knows_it():
    row = chat(turn("developer", "S"), user(), assistant())
    assert marked(row).startswith("<system>S<end>")
    assert marked(row, template(only="if m.role != 'developer'")).startswith("<system>S<end>")
    knows = template("{{ '!' if m.role == 'developer' }}{{ m.content }}")
    assert marked(row, knows).startswith("<developer>!S<end>")


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss_weight": 0.0}, {"train": False}, {"loss": False}, {"masked": True}],
    ids=str,
)
@pytest.mark.parametrize("kind", ["bytes", "template"])
def test_do_not_train_marks(mark, kind):
    opposite = {key: not value for key, value in mark.items()}
    row = chat(user(), assistant("no", **mark), user(), assistant("yes", **opposite))
    batch = first_batch(module([row], **({"tokenizer": "bytes"} if kind == "bytes" else {})))
    assert (batch.labels != -100).sum() == len("yes") + 1


@pytest.mark.parametrize(
    ("row", "habit", "message"),
    [
        # The lost turn's words are elsewhere in the text too.
        (
            chat(user("R"), turn("narrator", "R"), assistant("R")),
            {"only": "if m.role != 'narrator'"},
            r"leaves out turn 1 \(narrator: 'R'\). In map, give it a role",
        ),
        (
            chat(user(), assistant(), system="Be brief"),
            {"only": "if m.role != 'system'"},
            "leaves out the row's system",
        ),
        (TWO, {"only": "if m.content != 'Q2'"}, "turn 2"),
        (chat(user("one two three"), assistant()), {"body": "{{ m.content[:7] }}"}, "turn 0"),
        (
            chat(user(), call(content="Wait")),
            {"body": "{{ m.content if not m.tool_calls }}" + CALLS},
            "turn 1 .* no text beside a call",
        ),
        (chat(*TRIP), {"body": "{{ m.content }}"}, "the tool_calls of turn 1: its call to f"),
        (
            chat(user(), call({"x": 1}, {"x": 2})),
            {"body": "{{ m.content }}" + FIRST_CALL},
            "the tool_calls of turn 1",
        ),
        (
            chat(user(), call({"x": "Dover"})),
            {"body": "{{ m.content }}" + CALLS.replace("c.function.arguments", "0")},
            "arguments of its call to f",
        ),
        (
            chat(user(), call(), result({"tide": "high"}), assistant()),
            {"only": "if m.role != 'tool'"},
            "leaves out turn 2",
        ),
        (TWO, {"head": "{{ raise_exception('One turn only') }}"}, "refuses .*One turn only"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("streaming", [False, True])
def test_what_a_template_loses_is_an_error(row, habit, message, streaming):
    path = write_jsonl("rows.jsonl", [{"text": "fine"}, row])
    data = module({"path": path, "streaming": streaming, "max_samples": 2}, template(**habit))
    with pytest.raises(SamplingError, match=f"sources.s, row 1.*{message}.*lm.chat_template"):
        first_batch(data)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content | tojson(ensure_ascii=true) }}", '["\\u00e9 \\"a\\"\\n\\nb"<end>]'),
        ("{{ m.content | upper }}", '[É "A"\n\nB<end>]'),
        ("{{ m.content | capitalize }}", '[É "a"\n\nb<end>]'),
        ("{{ m.content | replace('\n\n', '\n') }}", '[é "a"\nb<end>]'),
        ("{{ m.content | replace('/fast', '') | trim }}", '[é "a"\n\nb<end>]'),
        ("{{ '!' if m.content.endswith('b') }}{{ m.content }}", '[!é "a"\n\nb<end>]'),
    ],
)
def test_a_template_may_escape_tidy_or_inspect_a_text(body, expected):
    row = chat(user("Be quick /fast"), assistant('é "a"\n\nb'))
    assert marked(row, template(body)).partition("<assistant>")[2] == expected


def test_a_tools_result_may_be_data():
    row = chat(user(), call(), result({"x": "é"}), assistant())
    quotes = template("{{ m.content | tojson if m.role == 'tool' else m.content }}" + CALLS)
    for habit in (template(), quotes):
        assert marked(row, habit) == TRIP_TEXT.replace("R", '{"x": "é"}')


LAST_THINKS = (
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}" + CALLS
)


@pytest.mark.parametrize(
    ("habit", "changes"),
    [
        ({"body": LAST_THINKS}, {"[A2": "[<think></think>A2"}),
        ({"body": LAST_THINKS, "prompt": "<assistant><think>"}, {"[A2": "<think>[</think>A2"}),
        ({"prompt": "<assistant><think>\n"}, {}),
        ({"prompt": "<assistant><cue>"}, {}),
        ({"end": "{{ eos_token if loop.last else '<end>' }}"}, {"A2<end>": "A2<eos>"}),
        ({"end": "{{ '<halt>' if m.tool_calls else '<end>' }}"}, {"</call><end>": "</call><halt>"}),
        (
            {"end": "<end>{{ '<go>' if loop.revindex == 3 and m.role == 'assistant' }}"},
            {"[A<end>]": "[A<end>]<go>"},
        ),
        (
            {
                "head": "{% for m in messages if m.role == 'tool' and not m.tool_call_id %}"
                "{{ raise_exception('Results need ids') }}{% endfor %}"
            },
            {},
        ),
    ],
    ids=[
        "the last turn thinks", "and the prompt opens that", "only the prompt thinks",
        "the prompt has half a call's tag", "the last turn ends in EOS", "a call has its own stop",
        "text moves to the last question", "calls need ids",
    ],
)  # fmt: skip
def test_a_round_trip_under_a_template_that_rewrites_earlier_turns(habit, changes):
    expected = TRIP_TEXT + "<user>Q2<end><assistant>[A2<end>]"
    for old, new in changes.items():
        expected = expected.replace(old, new)
    assert marked(chat(*TRIP, user("Q2"), assistant("A2")), template(**habit)) == expected


def test_a_result_inside_the_assistants_turn_is_not_trained():
    inside = (
        "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}<go>{% else %}"
        "{% if loop.first or loop.previtem.role != 'tool' %}<{{ m.role }}>{% endif %}"
        "{{ m.content }}" + CALLS + "{{ '<halt>' if m.tool_calls else '<end>' }}{% endif %}"
        "{% endfor %}{{ '<assistant>' if add_generation_prompt and messages[-1].role != 'tool' }}"
    )
    assert marked(chat(*TRIP), inside) == f"<user>Q<end><assistant>[{CALLED}<halt>]R<go>[A<end>]"


@pytest.mark.parametrize(
    "answer",
    [
        assistant(reasoning_content="T"),
        assistant(thinking="T"),
        assistant([{"type": "thinking", "thinking": "T"}, *parts("A")]),
        assistant("<think>T</think>A"),
    ],
    ids=str,
)
def test_rendered_reasoning_is_trained_and_dropped_reasoning_is_counted(answer):
    assert marked(chat(user(), answer), template(LAST_THINKS)).endswith("[<think>T</think>A<end>]")
    never = template("{{ m.content.split('</think>')[-1] }}")
    for habit in (template(LAST_THINKS), never):
        rows = [chat(user(), answer, user(), assistant())] * 2 + [TWO]
        data = module({"dataset": rows}, habit)
        assert "<assistant>[A<end>]<user>" in brackets(first_batch(data))
        assert "In s: 2 rows have earlier reasoning" in str(data.preview())
    with pytest.raises(SamplingError, match=r"row 0: has a last answer .*dropped: \[reasoning\]"):
        marked(chat(user(), answer), never)
    data = module([chat(user(), answer)], never, allow_dropped="reasoning")
    assert brackets(first_batch(data)).endswith("[A<end>]")
    assert "1 row has a last answer whose reasoning" in str(data.preview())


def test_reasoning_in_other_tags_or_before_a_call_is_reasoning_too():
    other_tags = template("{{ m.content.split('[/THINK]')[-1] }}")
    while_last = template("{{ m.content if loop.last or not m.tool_calls }}" + CALLS)
    with pytest.raises(SamplingError, match="last answer whose reasoning"):
        marked(chat(user(), assistant("[THINK]Hmm[/THINK]A")), other_tags)
    data = module([chat(user(), call(content="Hmm"), *TRIP[2:])], while_last)
    assert "Hmm" not in brackets(first_batch(data)) and "earlier reasoning" in str(data.preview())


@pytest.mark.parametrize(
    "tools", [[SCHEMA], json.dumps([{"type": "function", "function": SCHEMA}])]
)
def test_schemas_get_the_templates_shape_or_are_counted(tools):
    row = chat(user(), assistant(), tools=tools)
    for function in ("t", "t.function"):
        head = f"{{% for t in tools or [] %}}{{{{ {function}.name + {function}.description }}}}"
        head += f"{{{{ {function}.parameters.properties | join }}}}{{% endfor %}}"
        assert marked(row, template(head=head)).startswith("fFinds.x<user>")
    for head in ("", "{% for t in tools or [] %}{{ (t.function or t).name }}{% endfor %}"):
        with pytest.raises(SamplingError, match=r"row 0: has tool schemas .*dropped: \[tools\]"):
            marked(row, template(head=head), allow_dropped=[])
        data = module([row], template(head=head), allow_dropped=["tools"])
        assert "1 row has tool schemas" in str(data.preview())


@pytest.mark.parametrize("tool", [SCHEMA, {"type": "function", **SCHEMA}, {"function": SCHEMA}])
def test_a_template_that_prints_any_schema_gets_the_standard_form(tool):
    standard = json.dumps({"type": "function", "function": SCHEMA})
    assert marked(chat(user(), assistant(), tools=[tool])).startswith(standard)


@pytest.mark.parametrize("stored", ["list", "jsonl", "streamed", "text in parquet", "parquet"])
def test_nulls_in_schemas_and_results_stay_unless_a_table_may_have_filled_them_in(stored):
    tools = [SCHEMA | {"parameters": {"properties": {"x": {"default": None, "type": "integer"}}}}]
    found = {"x": 1, "error": None}
    row = chat(user(), call(), result(found), assistant(), tools=tools)
    if "parquet" in stored:
        row = chat(user(), assistant(), tools=json.dumps(tools) if "text" in stored else tools)
        pq.write_table(pa.Table.from_pylist([row]), source := "a.parquet")
    else:
        source = [row] if stored == "list" else {"path": write_jsonl("a.jsonl", [row])}
    if stored == "streamed":
        source |= {"streaming": True, "max_samples": 1}
    text = brackets(first_batch(module(source, overflow="error")))
    assert ('"default": null' in text) == (stored != "parquet")
    assert "parquet" in stored or json.dumps(found) in text


@pytest.mark.parametrize(
    "part",
    [
        {"type": "tool_call", "value": '{"name": "f", "arguments": {"x": 1}}'},
        {"type": "tool_call", "tool_call": {"name": "f", "arguments": {"x": 1}}},
        {"type": "tool_use", "name": "f", "input": {"x": 1}},
    ],
    ids=["text", "mapping", "flat"],
)
def test_a_call_in_a_content_part_is_trained_on(part):
    assert marked(chat(user(), assistant([part]), *TRIP[2:])) == TRIP_TEXT
    answered = user([{"type": "tool_result", "tool_use_id": "1", "content": parts("R")}])
    assert marked(chat(user(), assistant([part]), answered, assistant())) == TRIP_TEXT
    row = chat(user(), assistant([*parts("So"), part]))
    assert marked(row).endswith(f"[So{CALLED}<end>]")
    assert '<assistant>[So\n{"name": "f", "' in marked(row, template("{{ m.content }}"))
    with pytest.raises(SamplingError, match="row 0: tool_calls is 'f.1.'"):
        marked(chat(user(), assistant([{"type": "tool_call", "value": "f(1)"}])))


def test_train_on_last_trains_the_last_answer_alone():
    assert (
        marked(TWO, train_on="last")
        == "<user>Q<end><assistant>A<end><user>Q2<end><assistant>[A2<end>]"
    )
    ends_in_question = chat(*TRIP, user())
    own = marked(ends_in_question, source={"lm": {"train_on": "last"}})
    assert own.count("[") == 1 and "<assistant>[A<end>]" in own
    assert marked(TWO, source={"lm": {"train_on": "all"}}, train_on="last") == marked(TWO)


def test_stops_after_a_call_in_plain_text_and_in_the_data():
    assert marked(chat(*TRIP[:2]), template(end="")).endswith(f"[{CALLED}<tool>]")
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    plain += "{{ 'assistant: ' if add_generation_prompt }}"
    assert (
        marked(TWO, plain)
        == "user: Q\n\nassistant: [A<eos>]\n\nuser: Q2\n\nassistant: [A2<eos>]\n\n"
    )
    for saved in ("A<end>", "A<eos>\n"):
        assert marked(chat(user(), assistant(saved))) == "<user>Q<end><assistant>[A<end>]"


def test_a_template_comes_as_text_or_a_file_and_a_change_is_not_cached():
    for end in ("<end>", "<halt>"):
        Path("mine.jinja").write_text(template(end=end), encoding="utf-8-sig")
        for given in (template(end=end), "mine.jinja", Path("mine.jinja")):
            assert marked(TWO, given).startswith(f"<user>Q{end}")
    assert tokenizer().chat_template == template()


def test_a_rows_template_arguments_override_the_modules():
    habit, lm = template(head="{{ mood }}{{ tone }}"), {"template_args": {"mood": "m", "tone": "t"}}
    assert marked(TWO, habit, **lm).startswith("mt<user>")
    for given in ({"mood": "M", "tone": None}, '{"mood": "M"}'):
        assert marked(TWO | {"chat_template_kwargs": given}, habit, **lm).startswith("Mt<user>")


def test_todays_date_is_the_same_on_any_day(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", None)
    head = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %A') }}{% endif %}"
    assert marked(TWO, template(head=head)).startswith("01 Jan 2025, Wednesday<user>")
    chosen = marked(TWO, template(head=head), template_args={"today": "2026-03-09"})
    assert chosen.startswith("09 Mar 2026, Monday<user>")


@pytest.mark.parametrize(
    ("lm", "message"),
    [
        ({"chat_template": "mine.jinja"}, "lm.chat_template: 'mine.jinja' is neither"),
        ({"chat_template": "{% for %}"}, "lm.chat_template: is not valid Jinja"),
        ({"template_args": {"tokenize": True}}, "lm.template_args.tokenize: True"),
        ({"template_args": [1]}, "lm.template_args: .* is not a mapping"),
        ({"template_args": {"today": "x"}, "chat_template": "{{ strftime_now('') }}"}, "no date"),
        ({"stop_token": "<stop>"}, "lm.stop_token: '<stop>' is not one token"),
        ({"stop_token": "x", "tokenizer": "bytes"}, "lm.stop_token: 'x' needs a transformers"),
        ({"varlen": "yes"}, "lm.varlen: 'yes' is not a choice"),
    ],
)
def test_bad_options(lm, message):
    with pytest.raises(SamplingError, match=message):
        module([TWO], **lm).setup()


def test_options_that_can_have_no_effect():
    switch = template(head="{% generation %}{{ enable_thinking }}{% endgeneration %}thinking")
    assert marked(TWO, switch, template_args={"enable_thinking": "yes"}).startswith("yes")
    for name in ("thinking", "content", "enable_thinkng"):
        with pytest.raises(
            SamplingError, match=f"template_args.{name}: .* never reads.*enable_thinking"
        ):
            marked(TWO, switch, template_args={name: True})
    with pytest.warns(UserWarning, match="lm.stop_token: '<halt>' is not used"):
        assert marked(TWO, stop_token="<halt>") == marked(TWO)
    with pytest.raises(SamplingError, match="sources.s.as_chat: True needs a tokenizer"):
        SamplingDataModule({"s": {"dataset": [TWO], "as_chat": True}})


def test_a_role_keeps_its_name_where_the_template_knows_it():
    row = chat(user(), assistant(), turn("tool_response", "R"), assistant())
    known = template(only="if m.role in ['user', 'assistant', 'tool_response']")
    assert "<tool_response>R" in marked(row, known) and "<tool>R" in marked(row)


@pytest.mark.parametrize(
    "data", [{}, [], {"type": "video", "title": "A"}, [{"type": "text", "text": "A", "url": "B"}]]
)
def test_data_that_looks_like_parts_is_rendered_whole(data):
    assert f"<tool>{json.dumps(data)}<end>" in marked(chat(*TRIP[:2], result(data), assistant()))


def test_a_stop_tokens_text_in_the_arguments_does_not_end_the_call():
    assert marked(chat(user(), call({"x": "a<end>b"}))).endswith(
        '[<call>f {"x": "a<end>b"}</call><end>]'
    )


def test_a_tag_that_is_no_token_stays_whole_and_gets_an_eos_and_a_warning():
    habit = template(end="<|done|>{{ '<|last|>' if loop.last else '<|more|>' }}")
    with pytest.warns(UserWarning, match="closes with a tag that is no token.*lm.stop_token"):
        assert "<assistant>[A<|done|><eos>]<|more|><user>" in marked(TWO, habit)
    assert "<assistant>[A<|done|>]<|more|>" in marked(TWO, habit, stop_token="<|done|>")


def test_what_follows_the_prompt_is_trained_after_a_turn_that_is_rewritten():
    body = "{{ m.reasoning_content if loop.revindex < 3 }}{{ '<go>' if m.role == 'assistant' }}"
    row = chat(user(), call(reasoning_content="T"), *TRIP[2:])
    text = marked(row, template(body + "{{ m.content }}" + CALLS))
    assert text.endswith("<assistant>[<go>A<end>]")


def test_a_rows_arguments_decide_its_stop_and_its_date():
    habit = template(head="{{ strftime_now('%Y') }}", end="{{ closing or '<end>' }}")
    row = TWO | {"chat_template_kwargs": {"closing": "<halt>", "today": "2030-01-01"}}
    assert marked(row, habit).startswith("2030<user>Q<halt><assistant>[A<halt>]<user>")


def test_an_empty_turn_after_an_answer_with_no_stop_is_not_trained():
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    plain += "{{ 'assistant: ' if add_generation_prompt }}"
    assert marked(chat(user(), assistant(), user("")), plain).endswith("[A<eos>]\nuser: \n")


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(20))
def test_random_conversations_of_confusing_texts(seed):
    rng, turns, expected = random.Random(seed), [], ""
    for role in ["user", *rng.choices(["user", "assistant", "assistant", "tool"], k=9)]:
        text = rng.choice(["a", "assistant", "user", " a ", "7002", "<tool>", "a\nb", ""])
        is_trained, calls = rng.random() < 0.7, role == "assistant" and rng.random() < 0.3
        turns.append((call(content=text) if calls else turn(role, text)) | {"train": is_trained})
        shown = text + CALLED * calls
        is_answer = role == "assistant" and is_trained and shown
        expected += f"<{role}>" + (f"[{shown}<end>]" if is_answer else f"{shown}<end>")
    assert marked(chat(*turns, assistant())) == expected + "<assistant>[A<end>]"


def chats_on_two_ranks():
    def make():
        sources = {
            "s": {"path": "rows.jsonl", "weight": 1},
            "t": {"path": "rows.jsonl", "weight": 2, "streaming": True},
        }
        lm = {"tokenizer": tokenizer(), "max_length": 64, "packing": "best_fit", "varlen": True}
        lm |= {"chat_template": template(LAST_THINKS, end=""), "overflow": "truncate"}
        options = {"epoch_size": 8, "weigh_by": "trained_tokens", "num_workers": 2}
        return SamplingDataModule(sources, 2, lm=lm, **options)

    warnings.simplefilter("ignore")
    return check_every_resume(make, devices=2, limit_val_batches=0)


@pytest.mark.slow
def test_chats_with_two_ranks_workers_a_stream_packing_and_a_resume():
    write_jsonl(
        "rows.jsonl", [chat(user("Q" * n), call('{"x": 1}'), *TRIP[2:]) for n in range(1, 30)]
    )
    first, second = on_ranks(2, chats_on_two_ranks)
    texts = [tokenizer().decode(row) for step in first + second for row in step["values"]]
    assert len(texts) == 16 and all(f"{CALLED}<tool>R" in text for text in texts)
