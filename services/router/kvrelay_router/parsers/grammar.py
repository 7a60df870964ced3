"""Constrains reasoning and tool calls to their format, with a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.core.sampling_params import JSON_SPACING, Grammar
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.chat import Tool
from kvrelay_router.parsers.output_parser import OutputFormat
from kvrelay_router.parsers.reasoning_parser import THINK_CLOSER, THINK_OPENER, ReasoningMode
from kvrelay_router.parsers.tool_call_parser import ARGUMENTS_MARKER, ID_MARKER

# The converter is Python, and quadratic in the number of rules.
MAX_EMBEDDED_GBNF_CHARACTERS = 16 * 2**10

_ANY_TEXT = "(?s:.*)"
_TEXT_THAT_IS_NO_OBJECT = r"[ \t\r\n]*([^{ \t\r\n](?s:.*))?"
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
_MAX_QUOTED_CHARACTERS = 300


def output_grammar(
    output_format: OutputFormat, content: Grammar | None, added_ids: Mapping[str, int]
) -> Grammar | None:
    """`content` is the caller's own grammar, which leaves the reasoning and the calls free.

    `added_ids` are the tokenizer's added tokens. llguidance matches those only by id.
    """
    use = output_format.tool_use
    rules = _Rules(output_format, added_ids)
    if use.mode == "required":
        answer = rules.calls()
    elif content and use.shown:
        answer = f"{rules.calls()} | {rules.content(content)}"
    elif content and output_format.reasoning_mode is not ReasoningMode.NEVER:
        answer = rules.content(content)
    elif any(tool.strict for tool in use.shown):
        answer = rules.text_then_any_calls()
    else:
        return content
    return Grammar("lark", rules.grammar_of(f"{rules.reasoning()} ({answer})"))


class _Rules:
    """Each method returns an expression, and records the rules that it refers to."""

    def __init__(self, output_format: OutputFormat, added_ids: Mapping[str, int]) -> None:
        self._output = output_format
        self._format = output_format.call_format
        self._added_ids = added_ids
        self._rules: list[str] = []

    def grammar_of(self, start: str) -> str:
        return "\n".join([f"start: {start.strip()}", *self._rules])

    def reasoning(self) -> str:
        mode = self._output.reasoning_mode
        if mode is ReasoningMode.NEVER:
            return ""
        opener, text = "", _ANY_TEXT
        if THINK_OPENER in self._added_ids and mode is not ReasoningMode.OPENED:
            opener = self._marker(THINK_OPENER) + ("?" if mode is ReasoningMode.ASSUMED else "")
        elif mode is ReasoningMode.OPTIONAL:
            text = _escaped(THINK_OPENER) + text
        thought = f"{opener} {self._text_through('thought', text, THINK_CLOSER)} /\\n{{1,2}}/?"
        return f"({thought})?" if mode is ReasoningMode.OPTIONAL else thought

    def content(self, grammar: Grammar) -> str:
        if grammar.kind == "json_schema":
            return self._rule("content", _json_rule(json.loads(grammar.text)))
        if grammar.kind == "regex":
            return self._rule("content", f"/{regex_to_lark(grammar.text, '')}/")
        lark = _from_gbnf(grammar.text) if grammar.kind == "ebnf" else grammar.text
        return self._rule("content", f"%lark {{\n{lark}\n}}")

    def calls(self) -> str:
        opener = "" if self._output.may_omit_opener else self._marker(self._format.opener)
        return f"{opener} {self._calls_after_opener()}"

    def text_then_any_calls(self) -> str:
        text = _TEXT_THAT_IS_NO_OBJECT if self._output.may_omit_opener else _ANY_TEXT
        preamble = self._text_through("preamble", text, self._format.opener)
        calls = self._calls_after_opener()
        self._rule("ONLY_TEXT", _without(text, self._format.opener))
        return f"ONLY_TEXT | {preamble}{'?' if self._output.may_omit_opener else ''} {calls}"

    def _calls_after_opener(self) -> str:
        use, opener = self._output.tool_use, self._marker(self._format.opener)
        choices = [self._call(number, tool) for number, tool in enumerate(use.callable)]
        self._rule("call", " | ".join(choices))
        tagged = f'"\\n" call "\\n" {self._marker(self._format.closer)}'
        first, further, end = {
            "tagged": (tagged, f'"\\n" {opener} {tagged}', ""),
            "single": ("call", "", ""),  # its templates refuse a history with more in one turn
            "listed": ('("[" | " [") call', '", " call', '"]"'),
            "marked": ("call", f"{opener} call", ""),
        }[self._format.layout]
        more = f"({further})*" if further and use.allows_several else ""
        return self._rule("calls", f"{first} {more} {end}")

    def _call(self, number: int, tool: Tool) -> str:
        # A rule of its own keeps each schema the root of its `$ref`s.
        arguments = self._rule(f"arguments_{number}", _json_rule(self._schema(tool)))
        if self._format.layout != "marked":
            return f'{json.dumps(self._format.object_head(tool.name))} {arguments} "}}"'
        call_id = f"({self._marker(ID_MARKER)} /[A-Za-z0-9]{{9}}/)?"
        return f"{json.dumps(tool.name)} {call_id} {self._marker(ARGUMENTS_MARKER)} {arguments}"

    def _schema(self, tool: Tool) -> dict[str, Any]:
        is_enforced = tool.strict or self._output.tool_use.mode == "required"
        schema = (tool.parameters or _NO_ARGUMENTS) if is_enforced else {}
        # llguidance refuses a constraint beside a recursive `$ref`.
        kind = {} if "$ref" in schema else {"type": "object"}
        return {**kind, **schema}

    def _text_through(self, name: str, text: str, marker: str) -> str:
        """Text that ends at the first `marker`, as the parser sees it: however it is spelled."""
        if marker not in self._added_ids:
            self._rule(f"{name}[lazy]", f"/{text}{_escaped(marker)}/")
            return name
        before = self._rule(name.upper(), _without(text, marker))
        return self._rule(name, f"{before} {self._marker(marker)}")

    def _marker(self, marker: str) -> str:
        token_id = self._added_ids.get(marker)
        return json.dumps(marker) if token_id is None else f"<[{token_id}]>"

    def _rule(self, name: str, body: str) -> str:
        self._rules.append(f"{name}: {body}")
        return name


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({"x-guidance": JSON_SPACING, **schema})


def _without(text: str, marker: str) -> str:
    return f"/{text}/ & ~/{_ANY_TEXT}{_escaped(marker)}{_ANY_TEXT}/"


def _escaped(literal: str) -> str:
    return regex_to_lark(re.escape(literal), "")


def _from_gbnf(text: str) -> str:
    if len(text) > MAX_EMBEDDED_GBNF_CHARACTERS:
        raise InvalidRequest(
            f"With reasoning or tools, ebnf may hold at most {MAX_EMBEDDED_GBNF_CHARACTERS} "
            f"characters, not {len(text)}.",
            "ebnf",
        )
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises plain Exception
        reason = " ".join(str(error).split())[:_MAX_QUOTED_CHARACTERS]
        raise InvalidRequest(f"ebnf is not a valid grammar: {reason}", "ebnf") from error
