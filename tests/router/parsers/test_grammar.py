"""Grammars as llguidance runs them, on SmolLM2's vocabulary with and without marker tokens."""

import json
import random

import jsonschema
import llguidance
import numpy as np
import pytest
import tokenizers

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar.matcher import Matcher
from kvrelay.sampling.grammar.vocabulary import GrammarVocabulary
from kvrelay_router.core.chat import Tool, ToolUse
from kvrelay_router.core.constraints import schema_constraint
from kvrelay_router.parsers import formats
from kvrelay_router.parsers.formats import HERMES, LLAMA3, MISTRAL, MISTRAL_MARKED
from kvrelay_router.parsers.grammar import MAX_EMBEDDED_GBNF_CHARACTERS, output_grammar
from kvrelay_router.parsers.output_parser import OutputFormat, OutputParser
from kvrelay_router.parsers.reasoning_parser import HARMONY_CHANNELS, ReasoningMode

EOS = 2
EVERY_FORMAT = formats.FORMATS
FORMATS = pytest.mark.parametrize(
    "call_format", [HERMES, LLAMA3, MISTRAL, MISTRAL_MARKED], ids=lambda each: each.name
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
    def __init__(self, folder, has_marker_tokens, scratch):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        if has_marker_tokens:  # special or not, as in Qwen's, Llama's and Mistral's tokenizers
            self.tokenizer.add_tokens(["<think>", "</think>", *HERMES.markers])
            markers = {each for form in (*EVERY_FORMAT, HARMONY_CHANNELS) for each in form.markers}
            special = (each for each in markers if "|" in each or each.startswith(("[", "\uff5c")))
            self.tokenizer.add_special_tokens(sorted(special))
        added = self.tokenizer.get_added_tokens_decoder()
        self.added_ids = {token.content: token_id for token_id, token in added.items()}
        self.tokenizer.save(str(scratch / "tokenizer.json"))
        self._vocabulary = GrammarVocabulary(scratch, self.tokenizer.get_vocab_size())

    def matcher(self, output_format, content=None):
        grammar = output_grammar(output_format, content, self.added_ids)
        matcher = llguidance.LLMatcher(self._vocabulary.tokenizer, grammar.text, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, output_format, *pieces, content=None):
        """Each piece is tokenized on its own."""
        matcher = self.matcher(output_format, content)
        tokens = [token for piece in pieces for token in self.tokenizer.encode(piece).ids]
        for token in [*tokens, self._vocabulary.eos_token_id]:
            if not allowed(matcher)[token]:
                return False
            matcher.consume_token(token)
        return True

    def any_reply(self, output_format, chance):
        """As a worker would constrain it, with the tokens that it forces."""
        matcher, tokens = (
            Matcher(self._vocabulary, output_grammar(output_format, None, self.added_ids)),
            [],
        )
        matcher.begin([EOS])
        while EOS not in tokens:
            forced, mask = matcher.next_tokens()
            tokens += forced
            if mask:
                tokens.append(int(chance.choice(np.flatnonzero(unpacked(mask)))))
                matcher.accept(tokens[-1:])
        return self.tokenizer.decode(tokens[:-1], skip_special_tokens=False)


def allowed(matcher):
    return unpacked(matcher.compute_bitmask())


def unpacked(mask):
    return np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")


@pytest.fixture(scope="module", params=[False, True], ids=["spelled", "tokens"])
def judge(request, byte_level_folder, tmp_path_factory):
    return Judge(byte_level_folder, request.param, tmp_path_factory.mktemp("tokenizer"))


@FORMATS
def test_whatever_a_required_call_samples_parses_and_validates(judge, call_format):
    output_format = OutputFormat(tool_use=REQUIRED, call_format=call_format)
    schemas = {tool.name: tool.parameters or {"maxProperties": 0} for tool in TOOLS}
    chance, called = random.Random(0), set()
    for _ in range(15):
        parser = OutputParser(output_format)
        parts = parser.feed(judge.any_reply(output_format, chance), is_last=True)
        assert parser.made_whole_calls
        assert parts.content == ""
        for call in parts.calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            called.add(call.name)
    assert len(called) > 1


@FORMATS
def test_a_named_choice_allows_one_call_to_that_tool(judge, call_format):
    output_format = OutputFormat(
        tool_use=ToolUse(TOOLS, "required", "get"), call_format=call_format
    )
    call = call_format.write("get", GOOD)
    assert judge.accepts(output_format, call)
    for other in ("", "Hi", call_format.write("get", BAD), call_format.write("get_word", BAD)):
        assert not judge.accepts(output_format, other)


@pytest.mark.parametrize("parallel", [True, False])
def test_a_second_call_needs_parallel_calls(judge, parallel):
    output_format = OutputFormat(tool_use=ToolUse(TOOLS, "required", parallel=parallel))
    text = HERMES.write("get", GOOD) + "\n" + HERMES.write("ping", "{}")
    assert judge.accepts(output_format, text) == parallel


def test_a_schema_may_refer_to_its_own_root(judge):
    node = {"type": "object", "additionalProperties": {"$ref": "#"}}
    tree = {"$ref": "#/$defs/Node", "$defs": {"Node": node}}
    output_format = OutputFormat(tool_use=ToolUse([Tool("tree", None, tree)], "required"))
    assert judge.accepts(output_format, HERMES.write("tree", '{"a": {"b": {}}}'))
    assert not judge.accepts(output_format, HERMES.write("tree", '{"a": {"b": 1}}'))


@FORMATS
def test_strict_tools_are_optional_but_held_to_their_schemas(judge, call_format):
    strict = Tool("get", None, COUNT.parameters, strict=True)
    output_format = OutputFormat(tool_use=ToolUse([strict, WORD]), call_format=call_format)
    lead = "Let me <see>." + (call_format.opener if call_format is LLAMA3 else "\n")
    assert judge.accepts(output_format, "No call, as a < [b].")
    for before in ("", lead):
        assert judge.accepts(output_format, before + call_format.write("get", GOOD))
        assert judge.accepts(output_format, before + call_format.write("get_word", GOOD))
        assert not judge.accepts(output_format, before + call_format.write("get", BAD))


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
    output_format = OutputFormat(
        ReasoningMode.OPTIONAL, ToolUse(TOOLS), has_constrained_content=True
    )
    for before in ("", thought):
        assert judge.accepts(output_format, before + good, content=content)
        assert judge.accepts(output_format, before + HERMES.write("ping", "{}"), content=content)
        assert not judge.accepts(output_format, before + bad, content=content)
    assert not judge.accepts(output_format, "<think>\nunfinished", content=content)


def test_a_llama_call_beside_constrained_content_has_its_tag(judge):
    output_format = OutputFormat(
        tool_use=ToolUse(TOOLS), call_format=LLAMA3, has_constrained_content=True
    )
    content = Grammar("json_schema", json.dumps(COUNT.parameters))
    call = LLAMA3.write("ping", "{}")
    assert judge.accepts(output_format, GOOD, content=content)
    assert judge.accepts(output_format, LLAMA3.opener + call, content=content)
    assert not judge.accepts(output_format, call, content=content)


@pytest.mark.parametrize("reasoning_mode", [ReasoningMode.ASSUMED, ReasoningMode.OPENED])
def test_reasoning_that_has_begun_ends_at_its_first_closer(judge, reasoning_mode):
    output_format, call = OutputFormat(reasoning_mode, REQUIRED), HERMES.write("get", GOOD)
    assert judge.accepts(output_format, f"Hm.</think>{call}")
    assert not judge.accepts(output_format, call)
    assert not judge.accepts(output_format, "Hm.</", "think>", f"More.</think>{call}")


def test_assumed_reasoning_may_still_write_its_opener(judge):
    output_format = OutputFormat(ReasoningMode.ASSUMED, REQUIRED)
    assert judge.accepts(output_format, f"<think>Hm.</think>\n{HERMES.write('get', GOOD)}")


def test_a_reply_that_needs_no_grammar_of_its_own_keeps_the_callers():
    regex = Grammar("regex", "a+")
    assert output_grammar(OutputFormat(ReasoningMode.OPTIONAL, ToolUse(TOOLS)), None, {}) is None
    assert output_grammar(OutputFormat(tool_use=ToolUse(TOOLS, "none")), regex, {}) is regex


@pytest.mark.parametrize(
    ("rules", "complaint"),
    [("root ::= (", "not a valid grammar"), (" " * (MAX_EMBEDDED_GBNF_CHARACTERS + 1), "at most")],
    ids=["broken", "large"],
)
def test_gbnf_that_cannot_be_embedded_is_the_callers_fault(rules, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        output_grammar(OutputFormat(ReasoningMode.OPENED), Grammar("ebnf", rules), {})


def test_a_workers_masks_lead_through_reasoning_into_a_call(judge):
    output_format = OutputFormat(reasoning_mode=ReasoningMode.OPTIONAL, tool_use=REQUIRED)
    reply = f"<think>Is it <b>?</think>\n\n{HERMES.write('get', GOOD)}"
    matcher = Matcher(judge._vocabulary, output_grammar(output_format, None, judge.added_ids))
    matcher.begin([EOS])
    tokens = []
    while EOS not in tokens:
        forced, mask = matcher.next_tokens()
        tokens += forced
        if mask:
            wanted = reply.removeprefix(judge.tokenizer.decode(tokens))
            tokens.append(judge.tokenizer.encode(wanted).ids[0] if wanted else EOS)
            assert unpacked(mask)[tokens[-1]], wanted
            matcher.accept(tokens[-1:])
    assert judge.tokenizer.decode(tokens) == reply


FORM = {
    "$defs": {"Spot": {"type": "object", "properties": {"x": {"type": "integer"}}}},
    "properties": {
        "note": {"type": "string"},
        "code": {"type": "string", "pattern": r"^\d+$", "maxLength": 3},
        "unit": {"enum": ["c", "f"]},
        "days": {"anyOf": [{"type": "integer", "maximum": 9}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "spot": {"$ref": "#/$defs/Spot"},
    },
    "required": ["unit"],
    "additionalProperties": False,
}
FILLED = {"note": "a <b>\n", "code": "12", "unit": "c", "days": 3, "tags": ["t"], "spot": {"x": 1}}
NOT_JSON = [formats.QWEN3_CODER, formats.GLM47, formats.DEEPSEEK_V32, formats.GEMMA4, formats.LFM2]


def spells(judge, output_format, text, content=None):
    """As `accepts`, without computing masks."""
    tokens = [*judge.tokenizer.encode(text).ids]
    matcher = judge.matcher(output_format, content)
    return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()


@pytest.mark.parametrize("call_format", EVERY_FORMAT, ids=lambda each: each.name)
@pytest.mark.parametrize("mode", ["required", "auto"])
def test_every_format_holds_its_calls_to_the_schema(judge, call_format, mode):
    use = ToolUse([Tool("get", None, FORM, strict=True), Tool("get_word")], mode)
    output_format = OutputFormat(tool_use=use, call_format=call_format)
    calls = [("get", json.dumps({"note": "a <b>", "unit": "c", "days": 3})), ("get_word", "{}")]
    text = call_format.write_all(calls[: 1 if call_format.separator is None else 2])
    assert spells(judge, output_format, text)
    assert not spells(judge, output_format, call_format.write("get", '{"unit": "k"}'))
    assert spells(judge, output_format, "Hello.") == (mode == "auto")


@pytest.mark.parametrize("call_format", NOT_JSON, ids=lambda each: each.name)
def test_arguments_that_are_not_json_are_held_to_each_keyword(judge, call_format):
    output_format = OutputFormat(
        tool_use=ToolUse([Tool("get", None, FORM)], "required"), call_format=call_format
    )

    def allows(arguments):
        return spells(judge, output_format, call_format.write("get", json.dumps(arguments)))

    # Gemma's grammar takes the object behind a `$ref` only as JSON.
    good = {key: FILLED[key] for key in FILLED if key != "spot" or call_format.name != "gemma4"}
    assert allows(good)
    assert allows({"unit": "f"})
    for change in ({"code": "1234"}, {"code": "a"}, {"days": 10}, {"other": 1}):
        assert not allows(good | change), change
    assert not allows({"note": "no unit"})


@pytest.mark.parametrize("call_format", NOT_JSON, ids=lambda each: each.name)
def test_sampled_arguments_that_are_not_json_validate(judge, call_format):
    digits = {"type": "string", "pattern": "^[0-9]{1,2}$"}
    properties = {"code": digits, "on": {"type": "boolean"}, **COUNT.parameters["properties"]}
    schema = {**COUNT.parameters, "properties": properties, "required": list(properties)}
    use = ToolUse([Tool("get", None, schema)], "required", "get")
    output_format = OutputFormat(tool_use=use, call_format=call_format)
    reply = judge.any_reply(output_format, random.Random(0))
    [call] = OutputParser(output_format).feed(reply, is_last=True).calls
    jsonschema.validate(json.loads(call.arguments), schema)


def test_harmony_reasons_and_then_answers_in_its_final_channel_or_calls(judge):
    output_format = OutputFormat(
        ReasoningMode.OPTIONAL,
        ToolUse(TOOLS),
        formats.HARMONY,
        has_constrained_content=True,
        reasoning_format=HARMONY_CHANNELS,
    )
    thought, digit = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", r"\d"
    for answer, is_good in [
        ("<|channel|>final<|message|>1", True),
        (formats.HARMONY.write("ping", "{}"), True),
        ("1", False),
    ]:
        assert spells(judge, output_format, thought + answer, Grammar("regex", digit)) == is_good


@pytest.mark.parametrize("call_format", [HERMES, formats.QWEN3_CODER], ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("keyword", "schema", "value"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}, [1, 1]),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
        ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 1}}, {"ab": 1}),
        ("pattern", {"type": "string", "pattern": "(?=a)a"}, "b"),
    ],
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(
    judge, call_format, keyword, schema, value
):
    def output_format(strict):
        tool = Tool("odd", None, {"properties": {"x": schema}, "required": ["x"]}, strict)
        return OutputFormat(tool_use=ToolUse([COUNT, tool], "required"), call_format=call_format)

    assert spells(judge, output_format(False), call_format.write("odd", json.dumps({"x": value})))
    assert not spells(judge, output_format(False), call_format.write("odd", "{}"))
    with pytest.raises(InvalidRequest, match=rf"\bodd\b.*{keyword}"):
        Matcher(judge._vocabulary, output_grammar(output_format(True), None, judge.added_ids))


def test_an_unknown_format_is_never_an_error(judge):
    kinds = {"format": "colour", "day": "date"}
    schema = {"properties": {key: {"type": "string", "format": kinds[key]} for key in kinds}}
    use = ToolUse([Tool("get", None, schema, strict=True)], "required")
    assert spells(judge, OutputFormat(tool_use=use), HERMES.write("get", '{"format": "x"}'))
    assert not spells(judge, OutputFormat(tool_use=use), HERMES.write("get", '{"day": "x"}'))
    Matcher(judge._vocabulary, schema_constraint("response_format", schema).grammar)


def test_references_cannot_multiply_a_grammar_without_bound():
    properties = {f"key{number}": {"$ref": "#/$defs/Big"} for number in range(100)}
    schema = {"$defs": {"Big": {"const": "x" * 100_000}}, "properties": properties}
    use = ToolUse([Tool("get", None, schema)], "required")
    with pytest.raises(InvalidRequest, match="too large"):
        output_grammar(OutputFormat(tool_use=use, call_format=formats.GLM47), None, {})
