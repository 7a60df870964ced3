"""Grammars as llguidance runs them, on SmolLM2's vocabulary with and without marker tokens."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest
import tokenizers

from kvrelay.errors import InvalidRequest
from kvrelay.sampling.params import Grammar
from kvrelay.text.reply.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_MARKED, Thinking
from kvrelay.text.reply.grammar import MAX_EMBEDDED_GBNF_CHARACTERS, reply_grammar
from kvrelay.text.reply.parser import ReplyParser
from kvrelay.text.reply.shape import ReplyShape
from kvrelay.text.tools import Tool, ToolUse

EOS = 2
FORMATS = pytest.mark.parametrize(
    "call_format", [HERMES, LLAMA3, MISTRAL, MISTRAL_MARKED], ids=lambda each: each.layout
)


def schema_with_definition(definition):
    return {
        "$defs": {"Value": definition},
        "properties": {"value": {"$ref": "#/$defs/Value"}},
        "required": ["value"],
        "additionalProperties": False,
    }


# The same name means something else in each schema's $defs.
COUNT = Tool("get", None, schema_with_definition({"type": "integer", "minimum": 1, "maximum": 9}))
WORD = Tool("get_word", None, schema_with_definition({"type": "string", "maxLength": 6}))
TOOLS = [COUNT, WORD, Tool("ping")]
REQUIRED = ToolUse(TOOLS, "required")
GOOD, BAD = '{"value": 3}', '{"value": "x"}'


class Judge:
    def __init__(self, folder, has_marker_tokens):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if has_marker_tokens:  # special or not, as in Qwen's, Llama's and Mistral's tokenizers
            self.tokenizer.add_tokens(["<think>", "</think>", *HERMES.markers])
            self.tokenizer.add_special_tokens([*LLAMA3.markers, *MISTRAL.markers])
        added = self.tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self._vocabulary = llguidance.LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    def matcher(self, shape, content=None):
        grammar = reply_grammar(shape, content, self.added_ids)
        matcher = llguidance.LLMatcher(self._vocabulary, grammar.text, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, shape, *pieces, content=None):
        """Each piece is tokenized on its own."""
        matcher = self.matcher(shape, content)
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece).ids]
        for token in [*tokens, EOS]:
            if not allowed(matcher)[token]:
                return False
            matcher.consume_token(token)
        return True

    def any_reply(self, shape, chance):
        matcher, tokens = self.matcher(shape), []
        while (token := int(chance.choice(np.flatnonzero(allowed(matcher))))) != EOS:
            tokens.append(token)
            assert matcher.consume_token(token)
        return self.tokenizer.decode(tokens, skip_special_tokens=False)


def allowed(matcher):
    return np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")


@pytest.fixture(scope="module", params=[False, True], ids=["spelled", "tokens"])
def judge(request, byte_level_folder):
    return Judge(byte_level_folder, request.param)


@FORMATS
def test_whatever_a_required_call_samples_parses_and_validates(judge, call_format):
    shape = ReplyShape(tool_use=REQUIRED, call_format=call_format)
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in TOOLS}
    chance, called = random.Random(0), set()
    for _ in range(15):
        parser = ReplyParser(shape)
        parts = parser.feed(judge.any_reply(shape, chance), is_last=True)
        assert parser.made_whole_calls
        assert parts.content == ""
        for call in parts.calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            called.add(call.name)
    assert len(called) > 1


@FORMATS
def test_a_named_choice_allows_one_call_to_that_tool(judge, call_format):
    shape = ReplyShape(tool_use=ToolUse(TOOLS, "required", "get"), call_format=call_format)
    call = call_format.write("get", GOOD)
    assert judge.accepts(shape, call)
    for other in ("", "Hi", call_format.write("get", BAD), call_format.write("get_word", BAD)):
        assert not judge.accepts(shape, other)


@pytest.mark.parametrize("parallel", [True, False])
def test_a_second_call_needs_parallel_calls(judge, parallel):
    shape = ReplyShape(tool_use=ToolUse(TOOLS, "required", parallel=parallel))
    text = HERMES.write("get", GOOD) + "\n" + HERMES.write("ping", "{}")
    assert judge.accepts(shape, text) == parallel


def test_a_schema_may_refer_to_its_own_root(judge):
    node = {"type": "object", "additionalProperties": {"$ref": "#"}}
    tree = {"$ref": "#/$defs/Node", "$defs": {"Node": node}}
    shape = ReplyShape(tool_use=ToolUse([Tool("tree", None, tree)], "required"))
    assert judge.accepts(shape, HERMES.write("tree", '{"a": {"b": {}}}'))
    assert not judge.accepts(shape, HERMES.write("tree", '{"a": {"b": 1}}'))


@FORMATS
def test_strict_tools_are_optional_but_held_to_their_schemas(judge, call_format):
    strict = Tool("get", None, COUNT.parameters, strict=True)
    shape = ReplyShape(tool_use=ToolUse([strict, WORD]), call_format=call_format)
    lead = "Let me <see>." + (call_format.opener if call_format is LLAMA3 else "\n")
    assert judge.accepts(shape, "No call, as a < [b].")
    for before in ("", lead):
        assert judge.accepts(shape, before + call_format.write("get", GOOD))
        assert judge.accepts(shape, before + call_format.write("get_word", GOOD))
        assert not judge.accepts(shape, before + call_format.write("get", BAD))


@pytest.mark.parametrize(
    ("content", "good", "bad"),
    [
        (Grammar("json_schema", json.dumps({"type": "object", **COUNT.parameters})), GOOD, BAD),
        (Grammar("regex", r"\d/\d|n/a"), "1/2", "12"),
        (Grammar("ebnf", 'root ::= "(" root? ")"'), "(())", "(()"),
        (Grammar("lark", 'start: call\ncall: "yes" | "no"'), "no", "maybe"),
    ],
    ids=lambda each: getattr(each, "kind", ""),
)
def test_a_constrained_answer_may_think_first_or_be_a_call(judge, content, good, bad):
    thought = "<think>\nIs a < b? {\n</think>\n\n"
    shape = ReplyShape(Thinking.OPTIONAL, ToolUse(TOOLS), has_constrained_content=True)
    for before in ("", thought):
        assert judge.accepts(shape, before + good, content=content)
        assert judge.accepts(shape, before + HERMES.write("ping", "{}"), content=content)
        assert not judge.accepts(shape, before + bad, content=content)
    assert not judge.accepts(shape, "<think>\nunfinished", content=content)


def test_a_llama_call_beside_constrained_content_has_its_tag(judge):
    shape = ReplyShape(tool_use=ToolUse(TOOLS), call_format=LLAMA3, has_constrained_content=True)
    content = Grammar("json_schema", json.dumps(COUNT.parameters))
    call = LLAMA3.write("ping", "{}")
    assert judge.accepts(shape, GOOD, content=content)
    assert judge.accepts(shape, LLAMA3.opener + call, content=content)
    assert not judge.accepts(shape, call, content=content)


@pytest.mark.parametrize("thinking", [Thinking.ASSUMED, Thinking.OPENED])
def test_reasoning_that_has_begun_ends_at_its_first_closer(judge, thinking):
    shape, call = ReplyShape(thinking, REQUIRED), HERMES.write("get", GOOD)
    assert judge.accepts(shape, f"Hm.</think>{call}")
    assert not judge.accepts(shape, call)
    assert not judge.accepts(shape, "Hm.</", "think>", f"More.</think>{call}")


def test_assumed_reasoning_may_still_write_its_opener(judge):
    shape = ReplyShape(Thinking.ASSUMED, REQUIRED)
    assert judge.accepts(shape, f"<think>Hm.</think>\n{HERMES.write('get', GOOD)}")


def test_a_reply_that_needs_no_grammar_of_its_own_keeps_the_callers():
    regex = Grammar("regex", "a+")
    assert reply_grammar(ReplyShape(Thinking.OPTIONAL, ToolUse(TOOLS)), None, {}) is None
    assert reply_grammar(ReplyShape(tool_use=ToolUse(TOOLS, "none")), regex, {}) is regex


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [("root ::= (", "not a valid grammar"), (" " * (MAX_EMBEDDED_GBNF_CHARACTERS + 1), "at most")],
    ids=["broken", "large"],
)
def test_gbnf_that_cannot_be_embedded_is_the_callers_fault(rules, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        reply_grammar(ReplyShape(Thinking.OPENED), Grammar("ebnf", rules), {})
