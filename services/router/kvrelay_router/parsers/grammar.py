"""Constrains reasoning and tool calls to their format, with a grammar in llguidance's Lark."""

import json
from collections.abc import Mapping

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay_router.core.chat import Tool
from kvrelay_router.parsers.arguments_grammar import ArgumentsGrammar
from kvrelay_router.parsers.lark import ANY_TEXT, Lark, escaped, quoted, without
from kvrelay_router.parsers.output_parser import OutputFormat
from kvrelay_router.parsers.reasoning_parser import ReasoningMode

# The converter is Python, and quadratic in the number of rules.
MAX_EMBEDDED_GBNF_CHARACTERS = 16 * 2**10

_MAX_QUOTED_CHARACTERS = 300


def output_grammar(
    output_format: OutputFormat, content: Grammar | None, added_ids: Mapping[str, int]
) -> Grammar | None:
    """`content` is the caller's own grammar, which leaves the reasoning and the calls free.

    `added_ids` are the tokenizer's added tokens. llguidance matches those only by id.
    """
    use = output_format.tool_use
    lark = Lark({each: added_ids[each] for each in output_format.markers if each in added_ids})
    rules = _Rules(output_format, lark)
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
    return Grammar("lark", lark.grammar(f"{rules.reasoning()} ({answer})"))


class _Rules:
    """Each method returns an expression, and records the rules that it refers to."""

    def __init__(self, output_format: OutputFormat, lark: Lark) -> None:
        self._output = output_format
        self._format = output_format.call_format
        self._lark = lark
        reasons = output_format.reasoning_mode is not ReasoningMode.NEVER
        self._content_tags = output_format.reasoning_format.content_tags if reasons else ()

    def reasoning(self) -> str:
        lark, mode, tags = self._lark, self._output.reasoning_mode, self._output.reasoning_format
        if mode is ReasoningMode.NEVER:
            return ""
        opener, text = "", ANY_TEXT
        if not lark.is_spelled(tags.opener) and mode is not ReasoningMode.OPENED:
            opener = f"({lark.literal(tags.opener)})" + (
                "?" if mode is ReasoningMode.ASSUMED else ""
            )
        elif mode is ReasoningMode.OPTIONAL:
            text = escaped(tags.opener) + text
        after = lark.literal(tags.after_closer) or r"/\n{1,2}/?"
        thought = f"{opener} {lark.text_through(text, tags.closer)} {after}"
        return f"({thought})?" if mode is ReasoningMode.OPTIONAL else thought

    def content(self, grammar: Grammar) -> str:
        lark = self._lark
        if grammar.kind == "json_schema":
            rule = lark.json(json.loads(grammar.text))
        elif grammar.kind == "regex":
            rule = lark.rule("content", f"/{regex_to_lark(grammar.text, '')}/")
        else:
            text = _from_gbnf(grammar.text) if grammar.kind == "ebnf" else grammar.text
            rule = lark.rule("content", f"%lark {{\n{text}\n}}")
        return self._between_content_tags(rule)

    def calls(self) -> str:
        trigger = "" if self._output.may_omit_opener else self._lark.literal(self._format.trigger)
        return f"{trigger} {self._calls_after_trigger()}"

    def text_then_any_calls(self) -> str:
        lark, trigger, text = self._lark, self._format.trigger, ANY_TEXT
        if may_omit_opener := self._output.may_omit_opener:
            text = rf"[ \t\r\n]*([^{escaped(self._format.bare_start)} \t\r\n]{ANY_TEXT})?"
        only_text = lark.rule("ONLY_TEXT", without(f"/{text}/", trigger))
        if self._content_tags:
            return f"{self._between_content_tags(only_text)} | {self.calls()}"
        preamble = lark.text_through(text, trigger) + ("?" if may_omit_opener else "")
        return f"{only_text} | {preamble} {self._calls_after_trigger()}"

    def _between_content_tags(self, content: str) -> str:
        literal = self._lark.literal
        options = [
            f"{literal(start)} {content} {literal(end)}" for start, end in self._content_tags
        ]
        return " | ".join(options) or content

    def _calls_after_trigger(self) -> str:
        lark, form, use = self._lark, self._format, self._output.tool_use
        literal = lark.literal
        after_name = lark.rule(
            "head", " | ".join(literal(each) or '""' for each in form.after_name)
        )
        named = " | ".join(self._named(tool, after_name) for tool in use.callable)
        call = lark.rule("call", f"{literal(form.before_name)} ({named}) {literal(form.tail)}")
        start, end = literal(form.after_trigger), literal(form.closer)
        if form.is_object and form.after_trigger == "[":
            start = f'" "? {start}'  # as SentencePiece writes it
        if self._output.may_omit_opener and form.bare_closer != form.closer:
            end = f"{literal(form.bare_closer)} ({literal(form.closer[len(form.bare_closer) :])})?"
        if form.separator is None or not use.allows_several:
            return f"{start} {call} {end}"
        if form.shares_opener:
            return f"{start} {call} ({literal(form.separator)} {call})* {end}"
        return f"{start} {call} {end} ({literal(form.separator + form.opener)} {call} {end})*"

    def _named(self, tool: Tool, after_name: str) -> str:
        self._lark.subject = f"tool {tool.name}"
        is_enforced = tool.strict or self._output.tool_use.mode == "required"
        arguments = ArgumentsGrammar(self._lark, tool, is_enforced).build(self._format.arguments)
        self._lark.subject = ""
        return f"{quoted(tool.name)} {after_name} {arguments}"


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
