"""Each family's calls and reasoning, spelled out here as its models write them."""

import json

import pytest

from kvrelay.core.sampling_params import Grammar
from kvrelay_router.core.chat import Tool, ToolUse
from kvrelay_router.parsers import formats
from kvrelay_router.parsers.output_parser import OutputFormat, OutputParser, join_parsed
from kvrelay_router.parsers.reasoning_parser import (
    HARMONY_CHANNELS,
    ReasoningMode,
    detect_reasoning,
)
from kvrelay_router.parsers.schema import argument_types
from kvrelay_router.parsers.tool_call_parser import choose_tool_call_format

SCHEMA = {
    "$defs": {"Text": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}},
    "properties": {
        "s": {"$ref": "#/$defs/Text"},
        "n": {"type": "number"},
        "maybe": {"type": ["string", "null"]},
        "list": {"type": "array"},
        "flag": {"type": "boolean"},
        "loop": {"$ref": "#/$defs/Loop"},
    },
}
USE = ToolUse([Tool("f", None, SCHEMA), Tool("f:g")])
CALL = ("f", {"s": "12", "n": 12})
JSON = json.dumps(CALL[1])
HERMES_CALL = formats.HERMES.write("f", JSON)


def wide(text):
    return text.replace("|", "\uff5c")


def parse(text, call_format, use=USE, **options):
    """Whole and by characters, which must agree."""
    results = []
    for pieces in ([text], text):
        parser = OutputParser(OutputFormat(tool_use=use, call_format=call_format, **options))
        parts = join_parsed([*map(parser.feed, pieces), parser.feed("", is_last=True)])
        calls = [(call.name, json.loads(call.arguments)) for call in parts.calls]
        assert parser.made_whole_calls == bool(calls)
        results.append((parts.reasoning, parts.content, calls))
    assert results[0] == results[1]
    return results[0]


SPELLED = {
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=s>\n12\n</parameter>\n"
    "<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>",
    "seed_oss": "<seed:tool_call>\n<function=f>\n<parameter=s>12</parameter>\n"
    "<parameter=n>12</parameter>\n</function>\n</seed:tool_call>",
    "glm45": "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>12</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>12</arg_value>\n</tool_call>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="f">\n<parameter name="s">12</parameter>\n'
    '<parameter name="n">12</parameter>\n</invoke>\n</minimax:tool_call>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:7"
    f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
    "deepseek_v3": wide(
        "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>f\n"
        f"```json\n{JSON}\n```<|tool▁call▁end|><|tool▁calls▁end|>"
    ),
    "deepseekv31": wide(
        f"<|tool▁calls▁begin|><|tool▁call▁begin|>f<|tool▁sep|>{JSON}<|tool▁call▁end|>"
        "<|tool▁calls▁end|>"
    ),
    "deepseekv32": wide(
        '<|DSML|function_calls>\n<|DSML|invoke name="f">\n'
        '<|DSML|parameter name="s" string="true">12</|DSML|parameter>\n'
        '<|DSML|parameter name="n" string="false">12</|DSML|parameter>\n'
        "</|DSML|invoke>\n</|DSML|function_calls>"
    ),
    "gemma4": '<|tool_call>call:f{s:<|"|>12<|"|>,n:12}<tool_call|>',
    "gpt-oss": f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}",
    "openai": f" to=functions.f<|channel|>commentary json<|message|>{JSON}",
    "granite": f'<|tool_call|>[{{"name": "f", "arguments": {JSON}}}]',
    "cohere_command3": '<|START_ACTION|>[\n {"tool_call_id": "0", "tool_name": "f", '
    f'"parameters": {JSON}}}\n]<|END_ACTION|>',
    "pythonic": "[f(s=12, n='12')]",
    "llama4_pythonic": '<|python_start|>[f(s="12", n=12)]<|python_end|>',
    "lfm2": "<|tool_call_start|>[f(s='12', n=12)]<|tool_call_end|>",
}


@pytest.mark.parametrize("name", SPELLED)
def test_a_familys_call_is_detected_and_typed_by_the_schema(name):
    call_format = choose_tool_call_format(name, "")
    assert choose_tool_call_format("auto", SPELLED[name]) is call_format
    assert parse(SPELLED[name], call_format) == ("", "", [CALL])


@pytest.mark.parametrize("call_format", formats.FORMATS, ids=lambda each: each.name)
def test_what_is_written_parses_back(call_format):
    arguments = {
        "s": " \"é\", \\ '<a>'\n{)] \n",
        "n": -1.5,
        "maybe": None,
        "list": [{"k": ["x, y", True, None]}, []],
        "flag": False,
    }
    calls = [("f", arguments), ("f:g", {})][: 1 if call_format.separator is None else 2]
    text = call_format.write_all([(name, json.dumps(each)) for name, each in calls])
    assert parse(text, call_format) == ("", "", calls)
    unknown = call_format.write("fun", "{}")
    assert parse(unknown, call_format) == ("", unknown, [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("flag", "True", True),
        ("list", "['a', None]", ["a", None]),
        ("maybe", "None", None),
        ("maybe", "none", "none"),
        ("undeclared", "none", "none"),
        ("n", "none", None),
        ("maybe", "12", "12"),
        ("n", "many", "many"),
        ("n", "NaN", "NaN"),
        ("list", r'["\ud800"]', r'["\ud800"]'),
        ("list", "[" * 2000, "[" * 2000),
        ("loop", "1", 1),
        ("undeclared", '{"a": 1}', {"a": 1}),
    ],
    ids=lambda each: str(each)[:12],
)
def test_a_bare_value_takes_the_type_that_it_can(key, text, value):
    call = formats.QWEN3_CODER.write("f", json.dumps({key: text}))
    assert parse(call, formats.QWEN3_CODER) == ("", "", [("f", {key: value})])


@pytest.mark.parametrize("text", ["a\nb", ""])
@pytest.mark.parametrize(
    "call_format",
    [each for each in formats.FORMATS if isinstance(each.arguments, formats.TaggedArguments)],
    ids=lambda each: each.name,
)
def test_a_value_without_its_closer_ends_at_the_next_argument_or_call(call_format, text):
    calls = [("f", {"s": text, "n": 12}), ("f", {"n": 1, "s": text})]
    written = call_format.write_all([(name, json.dumps(each)) for name, each in calls])
    assert parse(written.replace(call_format.arguments.value_closer, ""), call_format)[2] == calls


@pytest.mark.parametrize(
    ("text", "grammar"),
    [
        ("Write <parameter=flag> and </function></tool_call>", None),
        ("a\n<parameter=other>\nb\n<parameter=n>\n<parameter=s>\nc", None),
        ("a\n</function>\n</tool_call>\nb\n</function>\n</tool_call>", None),
        ("a\n<parameter=flag>\nb", Grammar("lark", "")),
    ],
)
def test_a_value_may_quote_its_formats_tags(text, grammar):
    arguments = {"n": 1, "s": text}
    call = formats.QWEN3_CODER.write("f", json.dumps(arguments))
    assert parse(call, formats.QWEN3_CODER, grammar=grammar) == ("", "", [("f", arguments)])


def test_python_literals_become_json():
    text = r"[f(s='it\'s \x41\d', list=[(1, 2,), {'a': None}], maybe='it's')]"
    arguments = {"s": r"it's A\d", "list": [[1, 2], {"a": None}], "maybe": "it's"}
    assert parse(text, formats.PYTHONIC) == ("", "", [("f", arguments)])


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "deepseekv32", "gemma4", "lfm2"])
def test_a_string_streams_and_a_cut_off_call_is_not_whole(name):
    text = SPELLED[name]
    parser = OutputParser(OutputFormat(tool_use=USE, call_format=choose_tool_call_format(name, "")))
    [call] = parser.feed(text[: text.index("12") + 1]).calls
    assert (call.name, call.arguments) == ("f", '{"s": "1')
    parser.feed("", is_last=True)
    assert not parser.made_whole_calls


@pytest.mark.parametrize(
    ("rest", "content", "calls"),
    [
        ("<|channel|>final<|message|>Sun, to=day.", "Sun, to=day.", []),
        (SPELLED["openai"], "", [CALL]),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant" + SPELLED["gpt-oss"],
            "Wait.",
            [CALL],
        ),
    ],
)
def test_harmonys_channels_are_told_apart(rest, content, calls):
    text = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{rest}"
    options = {"reasoning_mode": ReasoningMode.OPTIONAL, "reasoning_format": HARMONY_CHANNELS}
    assert parse(text, formats.HARMONY, **options) == ("Hm.", content, calls)


@pytest.mark.parametrize(
    "text",
    [
        "<seed:think>Hm.</seed:think>Sun.",
        "<|channel>thought\nHm.\n<channel|>Sun.",
        "[THINK]Hm.[/THINK]Sun.",
        "<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Sun.<|END_RESPONSE|>",
    ],
)
def test_a_familys_reasoning_is_detected_and_split_off(text):
    tags, mode = detect_reasoning(text)
    options = {"reasoning_mode": mode, "reasoning_format": tags}
    assert parse(text, formats.HERMES, ToolUse(), **options) == ("Hm.", "Sun.", [])


@pytest.mark.parametrize(
    ("rest", "parallel", "reasoning", "count"),
    [
        (f"\n{HERMES_CALL}\n{HERMES_CALL}\n", True, "", 2),
        (f"\n{HERMES_CALL}\n{HERMES_CALL}", False, "", 1),
        (f"{HERMES_CALL} or not", True, f"{HERMES_CALL} or not", 0),
        (f"<tool_call> is it: {HERMES_CALL}", True, "<tool_call> is it: ", 1),
        ("<tool_call>", True, "<tool_call>", 0),
    ],
)
def test_calls_that_end_unclosed_reasoning_are_made(rest, parallel, reasoning, count):
    use = ToolUse(USE.tools, parallel=parallel)
    found = parse(f"<think>So.{rest}", formats.HERMES, use, reasoning_mode=ReasoningMode.OPTIONAL)
    assert found == (f"So.{reasoning}", "", [CALL] * count)


@pytest.mark.parametrize("text", ["[f('x')]", "[f(x) for x in y] is a comprehension", "[f(x"])
def test_python_without_keyword_arguments_is_text(text):
    assert parse(text, formats.PYTHONIC) == ("", text, [])


def test_pythons_long_escape_is_read():
    text = r"[f(s='\U0001f600 \Users \Uffffffff')]"
    arguments = {"s": "\U0001f600" + r" \Users \Uffffffff"}
    assert parse(text, formats.PYTHONIC) == ("", "", [("f", arguments)])


def test_a_reference_is_not_followed_past_a_missing_key():
    steps = []

    class Reference(str):
        def __getitem__(self, _):
            return self

        def split(self, _):
            return ["#", *(Step("absent") for _ in range(500))]

    class Step(str):
        def replace(self, *_):
            steps.append(self)
            return str(self)

    assert not argument_types({"properties": {"a": {"$ref": Reference("#")}}}, "a")
    assert len(steps) == 1
