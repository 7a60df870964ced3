"""Sampling, constraint and text options: what reaches the cluster, and what the text becomes."""

import dataclasses
import json
import re

import pytest

from kvrelay.core.sampling_params import Grammar, ProcessorCall, SamplingParams
from kvrelay.errors import SetupError
from kvrelay_router.serving.served_model import read_sampling_defaults
from tests.router.harness import EOS, ROUTE, running_router

pytestmark = pytest.mark.asyncio(loop_scope="module")

SCHEMA = {"type": "object", "properties": {"z": {"const": "é"}, "a": {}}}
SCHEMA_TEXT = json.dumps(SCHEMA, ensure_ascii=False)
START = 1  # <|im_start|>


async def complete(router, **options):
    """The choice of an unstreamed completion, after checking that a stream says the same."""
    events = await router.stream("/v1/completions", prompt="Hi", **options)
    [choice] = (await router.post("/v1/completions", prompt="Hi", **options))["choices"]
    assert "".join(event["choices"][0]["text"] for event in events) == choice["text"]
    return choice


async def test_penalties_biases_and_processors_reach_the_cluster(router):
    options = {
        "frequency_penalty": 0.5,
        "presence_penalty": -1,
        "repetition_penalty": 1.1,
        "logit_bias": {"7": -100, "5": 2},
        "custom_params": {"id": 3},
    }
    named = {"custom_logit_processor": "ban"}
    await router.post("/v1/completions", prompt="Hi", seed=1, min_tokens=20, **options, **named)
    own = {"sampling_seed": 1, "min_new_tokens": 20, "max_new_tokens": 20}
    await router.post("/generate", text="Hi", sampling_params=options | own, **named)
    expected = SamplingParams(
        max_new_tokens=20,  # the default of 16 grows to min_tokens
        temperature=1,
        seed=1,
        stop_token_ids=frozenset({EOS}),
        min_new_tokens=20,
        logit_bias=((5, 2), (7, -100)),
        frequency_penalty=0.5,
        presence_penalty=-1,
        repetition_penalty=1.1,
        processor=ProcessorCall("ban", '{"id": 3}'),
    )
    assert [request.sampling for request in router.cluster.requests] == [expected] * 2


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"json_schema": SCHEMA}, "json_schema", SCHEMA_TEXT),
        ({"json_schema": SCHEMA_TEXT}, "json_schema", SCHEMA_TEXT),
        ({"json_schema": {}}, "json_schema", "{}"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "x", "schema": SCHEMA},
                }
            },
            "json_schema",
            SCHEMA_TEXT,
        ),
        ({"response_format": {"type": "json_object"}}, "json_schema", '{"type": "object"}'),
        ({"regex": r"\([(]" * 200, "response_format": {"type": "text"}}, "regex", r"\([(]" * 200),
        ({"ebnf": 'root ::= "(" [(] # (\n' * 200}, "ebnf", 'root ::= "(" [(] # (\n' * 200),
    ],
    ids=range(7),
)
async def test_a_constraint_becomes_a_grammar_that_eos_can_end(router, options, kind, text):
    await router.post("/v1/completions", prompt="Hi", ignore_eos=True, **options)
    sampling = router.cluster.requests[0].sampling
    assert (sampling.grammar, sampling.stop_token_ids) == (Grammar(kind, text), {EOS})


async def test_choices_match_only_themselves(router):
    choices = ["a.c", "x|y", "(1+1)*[2]?", "\\d {2}$"]
    await router.post("/v1/completions", prompt="Hi", choices=choices)
    pattern = router.cluster.requests[0].sampling.grammar.text
    tried = [*choices, "abc", "x", "", "a.cx|y"]
    assert [text for text in tried if re.fullmatch(pattern, text)] == choices


@pytest.mark.parametrize("group", [1, 100])
@pytest.mark.parametrize(("least", "text"), [(1, "a"), (2, "a b c"), (4, "a b c b")])
async def test_stop_strings_wait_for_min_tokens(router, oracle, group, least, text):
    ids = [*oracle.encode("a b c b"), EOS]
    router.cluster.script = [ids[start : start + group] for start in range(0, len(ids), group)]
    assert (await complete(router, stop=[" b", " bb"], min_tokens=least))["text"] == text


@pytest.mark.parametrize("flag", ["no_stop_trim", "include_stop_str_in_output"])
async def test_the_stop_can_stay_in_the_text(router, oracle, flag):
    ids = oracle.encode("one two three")
    router.cluster.script = [[each] for each in ids]
    assert (await complete(router, stop="e tw", **{flag: True}))["text"] == "one tw"
    choice = await complete(router, stop="one!", stop_token_ids=ids[1:2], **{flag: True})
    assert (choice["text"], choice["matched_stop"]) == ("one two", ids[1])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"skip_special_tokens": True, "no_stop_trim": True}, "a"),
        ({}, "<|im_start|><|im_start|>a"),
        ({"spaces_between_special_tokens": True}, "<|im_start|> <|im_start|>a"),
        ({"no_stop_trim": True}, "<|im_start|><|im_start|>a<|im_end|>"),
    ],
)
async def test_special_tokens_can_be_spelled_out(router, oracle, options, text):
    router.cluster.script = [[START], [START], [*oracle.encode("a"), EOS]]
    assert (await complete(router, **{"skip_special_tokens": False, **options}))["text"] == text


async def test_logprobs_false_asks_a_completion_for_none(router):
    assert (await complete(router, logprobs=False))["logprobs"] is None
    assert (await complete(router, logprobs=0))["logprobs"] is not None


async def test_speculation_is_reported(router):
    router.cluster.route = dataclasses.replace(ROUTE, verify_steps=4)
    assert (await router.post("/generate", text="Hi"))["meta_info"]["spec_verify_ct"] == 4


@pytest.mark.parametrize(
    ("source", "expected"),
    [("model", (0.6, 20, 1.1)), ("openai", (1, 0, 1))],
)
async def test_the_model_sets_the_defaults(tmp_path, tokenizer_folder, source, expected):
    config = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1, "top_p": None}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    (tmp_path / "config.json").write_text("{}")
    async with running_router(tmp_path, str(tokenizer_folder), sampling_defaults=source) as router:
        await router.post("/v1/completions", prompt="Hi")
        await router.post(
            "/v1/completions", prompt="Hi", temperature=0, top_k=0, repetition_penalty=1
        )
    asked = [request.sampling for request in router.cluster.requests]
    assert [(s.temperature, s.top_k, s.repetition_penalty) for s in asked] == [expected, (0, 0, 1)]


@pytest.mark.parametrize("wrong", [{"top_p": 2}, {"top_k": "all"}])
async def test_a_default_that_no_request_could_use_stops_the_start(tmp_path, wrong):
    (tmp_path / "generation_config.json").write_text(json.dumps(wrong))
    with pytest.raises(SetupError, match=rf"{min(wrong)} .* --sampling-defaults openai"):
        read_sampling_defaults(tmp_path)
