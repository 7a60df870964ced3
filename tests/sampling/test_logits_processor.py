"""Bias, penalties, minimum lengths and processors, across the split."""

import asyncio
from collections import Counter

import pytest
import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from kvrelay.core.sampling_params import ProcessorCall
from kvrelay.errors import InvalidRequest, RequestError, SetupError
from kvrelay.sampling.custom_processors import load_processors
from tests.support.gates import decoded_together
from tests.support.in_process import in_process_cluster
from tests.support.tiny_models import random_tokens, transformers_logits

PROMPT = random_tokens(30, seed=4)
PROCESSORS = [f"{name}={__name__}:{name}" for name in ("count_up", "rule_all_out", "crash")]


def count_up(logits, prompt, output, parameters):
    logits[(output or prompt)[-1] + parameters["step"]] += 1000


def rule_all_out(logits, prompt, output, parameters):
    return torch.full_like(logits, -torch.inf)


def crash(logits, prompt, output, parameters):
    if len(output) == 3:
        raise KeyError("as arranged")


def openai_penalties(frequency, presence):
    """The formula of OpenAI's API reference."""

    def process(tokens, logits):
        for token, count in Counter(tokens[0, len(PROMPT) :].tolist()).items():
            logits[0, token] -= count * frequency + presence
        return logits

    return process


def greedy_with_transformers(folder, processors, count, stop=None):
    """The tokens, each with its logprob before any processor."""
    tokens, answer = list(PROMPT), []
    while len(answer) < count and stop not in tokens[len(PROMPT) :]:
        raw = transformers_logits(folder, tokens)[-1:]
        logits = raw.clone()
        for processor in processors:
            logits = processor(torch.tensor([tokens]), logits)
        tokens.append(logits.argmax().item())
        answer.append((tokens[-1], raw.log_softmax(dim=-1)[0, tokens[-1]].item()))
    return answer


BIAS = ((7, 6.0), (8, 5.0), (PROMPT[0], 7.0))
HF_BIAS = SequenceBiasLogitsProcessor([[[token], amount] for token, amount in BIAS])
CASES = {
    "bias": ({"logit_bias": BIAS}, [HF_BIAS]),
    "repetition": (
        {"repetition_penalty": 1.7},
        [RepetitionPenaltyLogitsProcessor(1.7)],
    ),
    "encouraged": (
        {"frequency_penalty": -1.0, "presence_penalty": -2.0},
        [openai_penalties(-1.0, -2.0)],
    ),
    "all": (
        {
            "logit_bias": BIAS,
            "frequency_penalty": 0.4,
            "presence_penalty": 0.9,
            "repetition_penalty": 1.2,
        },
        [HF_BIAS, RepetitionPenaltyLogitsProcessor(1.2), openai_penalties(0.4, 0.9)],
    ),
}


async def test_penalties_and_bias_match_transformers_in_one_batch(tiny_model):
    async with in_process_cluster(tiny_model, dtype="float32") as cluster:
        plain, *answers = await asyncio.gather(
            cluster.generate(PROMPT, 60),
            *(cluster.generate(PROMPT, 60, **options) for options, _ in CASES.values()),
        )
    for answer, (_, processors) in zip(answers, CASES.values(), strict=True):
        ids, logprobs = zip(*greedy_with_transformers(tiny_model, processors, 60), strict=True)
        assert [token.id for token in answer.tokens] == list(ids)
        assert [token.logprob for token in answer.tokens] == pytest.approx(logprobs, abs=0.005)
        assert answer.tokens != plain.tokens


async def test_min_new_tokens_matches_transformers(tiny_model):
    options = {"logit_bias": ((9, 100.0),), "stop_token_ids": frozenset([9]), "min_new_tokens": 5}
    async with in_process_cluster(tiny_model, dtype="float32") as cluster:
        answer = await cluster.generate(PROMPT, 20, **options)
    processors = [
        SequenceBiasLogitsProcessor([[[9], 100.0]]),
        MinNewTokensLengthLogitsProcessor(len(PROMPT), 5, 9),
    ]
    expected = greedy_with_transformers(tiny_model, processors, 20, stop=9)
    assert [token.id for token in answer.tokens] == [token for token, _ in expected]
    assert (len(answer.tokens), answer.finish) == (6, "stop")


async def test_placement_changes_no_bit_of_an_answer_with_logits_processors(tiny_model):
    options = {"temperature": 0.9, "top_k": 30, "min_new_tokens": 9, **CASES["all"][0]}
    requests = [(PROMPT[:n], 70) for n in (30, 20, 3)]
    async with in_process_cluster(
        tiny_model, colocated=True, disable_overlap_schedule=True
    ) as cluster:
        alone = [(await cluster.generate(*request, **options)).tokens for request in requests]
    async with in_process_cluster(tiny_model, max_total_tokens=160) as cluster:
        calls = (cluster.generate(*request, **options) for request in requests)
        together = await decoded_together(cluster.decode, *calls)
    assert [answer.tokens for answer in together] == alone
    assert sum(answer.route.retractions for answer in together) > 0


async def test_a_processor_is_chosen_by_name_and_its_faults_are_its_own(tiny_model):
    async with in_process_cluster(tiny_model, logit_processor=PROCESSORS) as cluster:
        calls = [ProcessorCall("count_up", '{"step": 2}')]
        calls += [ProcessorCall(name) for name in ("crash", "rule_all_out", "os.system")]
        counted, crashed, ruled_out, unknown = await asyncio.gather(
            *(cluster.generate([10], 6, processor=call) for call in calls), return_exceptions=True
        )
    assert [token.id for token in counted.tokens] == [12, 14, 16, 18, 20, 22]
    assert isinstance(crashed, InvalidRequest) and "as arranged" in crashed.message
    assert isinstance(ruled_out, RequestError) and "every token" in ruled_out.message
    assert isinstance(unknown, InvalidRequest) and unknown.param == "custom_logit_processor"


async def test_a_fault_in_the_step_after_the_last_fails_nothing(tiny_model):
    async with in_process_cluster(
        tiny_model, colocated=True, logit_processor=PROCESSORS
    ) as cluster:
        plain = await cluster.generate([10], 3)
        executor = cluster.decode.engine.loop._executor
        launch = executor.launch

        def launch_and_wait(step):  # so that step n + 1 has run before step n is committed
            result = launch(step)
            result.result()
            return result

        executor.launch = launch_and_wait
        stream = cluster.stream([10], 9, processor=ProcessorCall("crash"))
        tokens = []
        with pytest.raises(InvalidRequest):
            async for update in stream:
                tokens += update.tokens
        last = frozenset([plain.tokens[-1].id])
        stopped = await cluster.generate(
            [10], 9, processor=ProcessorCall("crash"), stop_token_ids=last
        )
    assert tokens == stopped.tokens == plain.tokens


@pytest.mark.parametrize("registration", ["nameless", "a=no_such_module:f", "a=json:no_such"])
def test_a_processor_that_cannot_be_loaded_stops_the_start(registration):
    with pytest.raises(SetupError, match="--logit-processor"):
        load_processors([registration])
