"""Constrained output on the real model, checked by `jsonschema` and `re`."""

import asyncio
import contextlib
import json
import re

import jsonschema
import pytest
from tokenizers import Tokenizer

from kvrelay.core.sampling_params import Grammar
from kvrelay.errors import InvalidRequest
from kvrelay.sampling.grammar import compiler
from kvrelay_decode.service import DECODE
from tests.support.gates import StepGate
from tests.support.in_process import counters, in_process_cluster, routed, running_worker, until

EOS = 2


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SHORT = {"type": "string", "maxLength": 12}
AGE = {"type": "integer", "minimum": 18, "maximum": 99}
PERSON = record(full_name=SHORT, age_in_years=AGE, is_currently_employed={"type": "boolean"})
SCHEMAS = [
    PERSON,
    {
        "type": "array",
        "items": {"enum": ["red", "grün", "青", 3, None]},
        "minItems": 2,
        "maxItems": 4,
    },
    record(
        day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{3}$"}
    ),
    {"anyOf": [record(ok={"const": True}), record(error=SHORT)]},
    {
        "$defs": {"age": AGE},
        **record(ages={"type": "array", "items": {"$ref": "#/$defs/age"}, "maxItems": 3}),
    },
    {"type": "array", "prefixItems": [AGE, {"type": "null"}, SHORT], "items": False, "minItems": 3},
]
PATTERNS = {
    Grammar("regex", r"\d{1,3}(\.\d{1,3}){3}"): r"\d{1,3}(\.\d{1,3}){3}",
    Grammar("regex", "(yes|no) 🙂{2}"): "(yes|no) 🙂{2}",
    Grammar("ebnf", 'root ::= digit (" + " digit)? "."\ndigit ::= [0-9]'): r"[0-9]( \+ [0-9])?\.",
    Grammar("regex", r"<\|im_end\|>a <filename>"): r"<\|im_end\|>a <filename>",
    Grammar("lark", 'start: "id=" /[a-f]{4}/'): "id=[a-f]{4}",
}
PERSON_GRAMMAR = Grammar("json_schema", json.dumps(PERSON))
PROMPT = [4093, 198]


def constrained(cluster, grammar, tokens=120, **options):
    options = {"temperature": 1.0, "stop_token_ids": frozenset([EOS]), **options}
    return cluster.generate(PROMPT, tokens, grammar=grammar, **options)


@pytest.fixture(scope="module")
def text_of(real_model):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    return lambda answer: tokenizer.decode([token.id for token in answer.tokens])


async def test_answers_validate_and_jump_forward_changes_no_bit(real_model, text_of):
    every = [*(Grammar("json_schema", json.dumps(schema)) for schema in SCHEMAS), *PATTERNS]
    runs, steps = [], []
    for options in ({}, {"colocated": True, "disable_jump_forward": True}):
        async with in_process_cluster(real_model, **options) as cluster:
            alone = await constrained(cluster, PERSON_GRAMMAR, top_logprobs=2)
            steps.append(counters(cluster.decode).steps)
            batch = await asyncio.gather(*(constrained(cluster, each, seed=1) for each in every))
        runs.append([answer.tokens for answer in (alone, *batch)])
    assert runs[0] == runs[1]
    assert steps[0] < 0.7 * steps[1]

    assert all((answer.finish, answer.tokens[-1].id) == ("stop", EOS) for answer in batch)
    for answer, schema in zip(batch, SCHEMAS, strict=False):
        checker = jsonschema.FormatChecker()
        jsonschema.validate(json.loads(text_of(answer)), schema, format_checker=checker)
    for answer, pattern in zip(batch[len(SCHEMAS) :], PATTERNS.values(), strict=True):
        assert re.fullmatch(pattern, text_of(answer))


async def test_where_answers_end(real_model, text_of):
    forced = Grammar("regex", "one two three four five six")
    async with in_process_cluster(real_model, colocated=True) as cluster:
        whole = await constrained(cluster, forced)
        cut = await constrained(cluster, forced, tokens=3)
        stopped = await constrained(
            cluster, forced, stop_token_ids=frozenset([EOS, whole.tokens[3].id])
        )
        single = await constrained(cluster, Grammar("regex", "A"), min_new_tokens=5)
    assert (cut.tokens, cut.finish) == (whole.tokens[:3], "length")
    assert (stopped.tokens, stopped.finish) == (whole.tokens[:4], "stop")
    assert (text_of(single), len(single.tokens), single.finish) == ("A", 2, "stop")


@pytest.mark.slow
async def test_a_worker_lost_inside_a_schema_is_resumed_there(real_model):
    options = {
        "frequency_penalty": 0.5,
        "presence_penalty": 0.5,
        "repetition_penalty": 1.1,
        "seed": 2,
    }
    first_life = contextlib.AsyncExitStack()
    old = await first_life.enter_async_context(running_worker(DECODE, real_model))
    async with first_life, routed(None, old) as cluster:
        undisturbed = await constrained(cluster, PERSON_GRAMMAR, **options)
        gate = StepGate(old, allowed=4)
        request = asyncio.create_task(constrained(cluster, PERSON_GRAMMAR, **options))
        await until(lambda: gate.held)
        await first_life.aclose()
        port = int(old.address.rpartition(":")[2])
        async with running_worker(DECODE, real_model, port=port) as new:
            answer = await request
    assert (answer.tokens, answer.route.migrations) == (undisturbed.tokens, 1)
    assert 0 < counters(new).decode_rows < len(answer.tokens)


async def test_a_long_chain_of_rules_does_not_overflow_the_stack(real_model, text_of):
    links = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(5000)} | {"5000": {"const": 1}}
    chain = Grammar("json_schema", json.dumps({"$defs": links, "$ref": "#/$defs/0"}))
    async with in_process_cluster(real_model, colocated=True) as cluster:
        assert text_of(await constrained(cluster, chain)) == "1"


async def test_a_broken_grammar_fails_alone(real_model):
    broken = {
        Grammar("regex", "(unclosed"): "unclosed",
        Grammar("json_schema", "{not json"): "grammar cannot be used",
        Grammar("json_schema", '{"type": "strnig"}'): "strnig",
        Grammar("json_schema", '{"type": "integer", "minimum": 5, "maximum": 1}'): "minimum",
        Grammar("ebnf", "root ::= missing"): "missing",
        Grammar("regex", "a" * (compiler.MAX_CHARACTERS + 1)): "characters",
    }
    async with in_process_cluster(real_model, colocated=True) as cluster:
        for grammar, words in broken.items():
            with pytest.raises(InvalidRequest, match=words):
                await constrained(cluster, grammar)
        with pytest.raises(InvalidRequest, match="end-of-sequence"):
            await constrained(cluster, PERSON_GRAMMAR, stop_token_ids=frozenset())
