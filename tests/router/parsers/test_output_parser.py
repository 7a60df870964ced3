import json
import random
import sys
from itertools import combinations, pairwise

import pytest

from kvrelay_router.core.chat import Tool, ToolUse
from kvrelay_router.parsers.cursor import Cursor
from kvrelay_router.parsers.formats import HERMES, LLAMA3, MISTRAL
from kvrelay_router.parsers.output_parser import OutputFormat, OutputParser, join_parsed
from kvrelay_router.parsers.reasoning_parser import ReasoningMode

TOOLS = [Tool("f"), Tool("f.g")]
F = ("f", '{"a": 1}')
G = ("f.g", '{"b": {"c": "}"}}')
F_OBJECT = '{"name": "f", "arguments": {"a": 1}}'
G_OBJECT = '{"name": "f.g", "arguments": {"b": {"c": "}"}}}'
F_TAGGED = f"<tool_call>\n{F_OBJECT}\n</tool_call>"
G_TAGGED = f"<tool_call>\n{G_OBJECT}\n</tool_call>"


def with_tools(call_format, *, parallel=True, **options):
    use = ToolUse(TOOLS, parallel=parallel)
    return OutputFormat(tool_use=use, call_format=call_format, **options)


def parse(output_format, pieces):
    parser = OutputParser(output_format)
    parts = join_parsed([*map(parser.feed, pieces), parser.feed("", is_last=True)])
    return parts.reasoning, parts.content, [(call.name, call.arguments) for call in parts.calls]


def cut(text, places):
    return [text[start:end] for start, end in pairwise([0, *places, len(text)])]


def parse_however_split(output_format, text):
    """Whole, by characters, with every single cut, and with many cuts at random."""
    whole = parse(output_format, [text])
    places = range(len(text) + 1)
    chance = random.Random(0)
    splits = [places, *([place] for place in places)]
    splits += [[place for place in places if chance.random() < 0.3] for _ in range(10)]
    for split in splits:
        assert parse(output_format, cut(text, split)) == whole, cut(text, split)
    return whole


@pytest.mark.parametrize(
    ("call_format", "text", "content", "calls"),
    [
        (HERMES, F_TAGGED, "", [F]),
        (HERMES, f"Let me see.\n{F_TAGGED}\n{G_TAGGED}\n", "Let me see.", [F, G]),
        (HERMES, f"One {F_TAGGED} two", "One two", [F]),
        (HERMES, f"<tool_call>{F_OBJECT}", "", [F]),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', "", [F]),
        (HERMES, r'<tool_call>{"name":"f","arguments":"{\"a\": 1}"}</tool_call>', "", [F]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', "", [("f", "{}")]),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', "", [F]),
        (HERMES, f"<tool_call>{F_TAGGED}", "<tool_call>", [F]),
        (
            HERMES,
            r'<tool_call>{"name": "f", "arguments": {"a": "\"</tool_call>\\"}}</tool_call>',
            "",
            [("f", r'{"a": "\"</tool_call>\\"}')],
        ),
        (LLAMA3, ' {"name": "f", "parameters": {"a": 1}}', "", [F]),
        (LLAMA3, '{"type": "function", "name": "f", "parameters": {"a": 1}}', "", [F]),
        (LLAMA3, f"Sure. <|python_tag|>{F_OBJECT}; {G_OBJECT}", "Sure.", [F, G]),
        (LLAMA3, f"{F_OBJECT}\n{G_OBJECT}", "", [F, G]),
        (MISTRAL, f"[TOOL_CALLS] [{F_OBJECT}, {G_OBJECT}]", "", [F, G]),
        (MISTRAL, f'Hm[TOOL_CALLS][{F_OBJECT[:-1]}, "id": "abcDEF123"}}]', "Hm", [F]),
        (MISTRAL, f"[TOOL_CALLS]f[ARGS]{F[1]}[TOOL_CALLS]f.g[ARGS]{G[1]}", "", [F, G]),
        (MISTRAL, f"[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{F[1]}", "", [F]),
    ],
)
def test_calls_are_found_however_the_text_is_split(call_format, text, content, calls):
    assert parse_however_split(with_tools(call_format), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("call_format", "text"),
    [
        (HERMES, " a < b, <tool_calm>, <tool_ \n"),
        (HERMES, "It ends in <tool_ca"),
        (HERMES, "Write <tool_call> and then JSON.</tool_call>"),
        (HERMES, '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>'),
        (HERMES, "<tool_call>{'name': 'f'}</tool_call>"),
        (HERMES, '<tool_call>{"arguments": {"a": 1}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (HERMES, r'<tool_call>{"name": "f", "arguments": "\ud800"}</tool_call>'),
        (LLAMA3, '{"name": "f", "age": 3}'),
        (LLAMA3, f"For example {F_OBJECT}"),
        (LLAMA3, '<|python_tag|>brave_search.call(query="x")'),
        (MISTRAL, "[TOOL_CALLS]other[ARGS]{}"),
        (MISTRAL, "[1, 2] [TOOL_CALLS][]"),
    ],
)
def test_what_is_no_call_stays_in_the_content(call_format, text):
    assert parse_however_split(with_tools(call_format), text) == ("", text, [])


def test_a_call_cut_off_anywhere_loses_no_text():
    text = f"Well {G_TAGGED}"
    start = text.index(G[1])
    for length in range(start + len(G[1])):
        parser = OutputParser(with_tools(HERMES))
        parts = parser.feed(text[:length], is_last=True)
        found = (parts.content, [call.arguments for call in parts.calls])
        assert found == ((text[:length], []) if length <= start else ("Well", [text[start:length]]))
        assert not parser.made_whole_calls


def test_unbalanced_arguments_end_at_the_closing_tag():
    text = f'<tool_call>{{"name": "f", "arguments": {{"a": {{</tool_call>{G_TAGGED}'
    assert parse_however_split(with_tools(HERMES), text) == ("", "", [("f", '{"a": {'), G])


def test_arguments_stream_and_parse_when_the_last_token_closes_everything():
    parser = OutputParser(with_tools(LLAMA3))
    tokens = ['{"name": "f", "parameters": {"', "city", '": "', "Paris", '"}}']
    calls = [call for token in tokens for call in parser.feed(token).calls]
    assert [call.arguments for call in calls] == ['{"', "city", '": "', "Paris", '"}']
    assert [call.name for call in calls] == ["f", None, None, None, None]
    assert json.loads("".join(call.arguments for call in calls)) == {"city": "Paris"}


def test_without_parallel_calls_the_first_completes_the_reply():
    output_format = with_tools(MISTRAL, parallel=False)
    assert parse_however_split(output_format, f"[TOOL_CALLS][{F_OBJECT}, {G_OBJECT}]") == (
        "",
        "",
        [F],
    )
    parser = OutputParser(output_format)
    parser.feed(f"[TOOL_CALLS][{F_OBJECT}")
    assert parser.is_complete


@pytest.mark.parametrize(("call_format", "text"), [(LLAMA3, F_OBJECT), (HERMES, f"[{F_TAGGED}]")])
def test_constrained_content_never_holds_a_call(call_format, text):
    output_format = with_tools(call_format, has_constrained_content=True)
    assert parse_however_split(output_format, text) == ("", text, [])


@pytest.mark.parametrize(
    ("reasoning_mode", "text", "reasoning", "content"),
    [
        (ReasoningMode.OPTIONAL, "<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c"),
        (ReasoningMode.OPTIONAL, "\n<think></think>c</think>", "", "c</think>"),
        (ReasoningMode.OPTIONAL, " <thin <think>a</think>", "", " <thin <think>a</think>"),
        (ReasoningMode.OPTIONAL, "<think>cut off\n</thi", "cut off\n</thi", ""),
        (ReasoningMode.ASSUMED, "a</think>c", "a", "c"),
        (ReasoningMode.ASSUMED, "<think>a</think>c", "a", "c"),
        (ReasoningMode.OPENED, " a < b</think>c", " a < b", "c"),
        (ReasoningMode.NEVER, "<think>a</think>c", "", "<think>a</think>c"),
    ],
)
@pytest.mark.parametrize("streams", [True, False])
def test_reasoning_is_split_off(reasoning_mode, text, reasoning, content, streams):
    output_format = OutputFormat(reasoning_mode, stream_reasoning=streams)
    assert parse_however_split(output_format, text) == (reasoning, content, [])


def test_every_possible_split_of_a_short_reply_agrees():
    text = "a\n</think>\nb"
    places = range(1, len(text))
    for count in range(len(text)):
        for split in combinations(places, count):
            assert parse(OutputFormat(ReasoningMode.OPENED), cut(text, split)) == ("a", "b", [])


def test_reasoning_streams_unless_told_not_to():
    assert OutputParser(OutputFormat(ReasoningMode.OPENED)).feed("so").reasoning == "so"
    holding = OutputParser(OutputFormat(ReasoningMode.OPENED, stream_reasoning=False))
    assert [holding.feed(piece).reasoning for piece in ("so", "</think>")] == ["", "so"]


def test_a_call_that_the_model_only_thinks_about_is_not_made():
    thought = f"<think>\nMaybe {G_TAGGED}\n</think>\n\n"
    output_format = with_tools(HERMES, reasoning_mode=ReasoningMode.OPTIONAL)
    assert parse_however_split(output_format, thought + F_TAGGED) == (f"Maybe {G_TAGGED}", "", [F])
    output_format = with_tools(
        HERMES, reasoning_mode=ReasoningMode.OPTIONAL, separate_reasoning=False
    )
    assert parse_however_split(output_format, thought + F_TAGGED) == ("", thought, [F])


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "  \n "), ("", "<tool_call>{"), ('<tool_call>{"arguments": {"a": "', "word")],
)
def test_work_is_linear_in_text_that_must_be_held(start, piece):
    def work(count):
        """Lines run, and characters in each cursor's buffer as a piece is added to it."""
        total = 0

        def trace(frame, event, _):
            nonlocal total
            total += 1
            if event == "call" and frame.f_code is Cursor.append.__code__:
                total += len(frame.f_locals["self"]._text)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            parse(with_tools(HERMES), [start, *[piece] * count])
        finally:
            sys.settrace(before)
        return total

    assert work(1000) < 11 * work(100)
