"""Programs against the real model."""

import re
import statistics
import uuid

import pytest
from transformers import AutoTokenizer

import kvrelay
from kvrelay import assistant, gen, select, system, user

STORY = "Ada keeps the lighthouse on a small island, and her only company is a cat. " * 8


@pytest.fixture
def client(served):
    with kvrelay.Client(served.grpc_target, timeout=120) as client:
        yield client


def prompt_rows(client):
    return sum(worker.prompt_rows for worker in client.workers())


def test_text_around_gens_keeps_the_models_template(client, real_model):
    @kvrelay.function
    def capitals(s):
        s += user("Name the capitals of France and Italy.")
        with s.assistant():
            s += "The capital of France is" + gen("france", max_tokens=1)
            s += ". The capital of Italy is" + gen("italy", max_tokens=3, return_logprob=True)

    state = capitals.run(backend=client, temperature=0)

    tokenizer = AutoTokenizer.from_pretrained(real_model)
    opening = tokenizer.apply_chat_template(
        state.messages()[:1], tokenize=False, add_generation_prompt=True
    )
    written = "The capital of France is Paris. The capital of Italy is"
    expected = client.generate(
        tokenizer.encode(opening + written), temperature=0, max_tokens=3, return_logprob=True
    )
    assert state.messages()[1] == {"role": "assistant", "content": written + expected.text}
    assert state.get_meta_info("italy")["output_token_logprobs"] == expected.logprobs


def test_select_takes_the_highest_mean_logprob_of_the_tokens_a_choice_adds(client):
    choices = ["cheese", "Paris, a city on the Seine", "Rome"]

    @kvrelay.function
    def capital(s):
        s += "The capital of France is " + select("city", choices)

    state = capital.run(backend=client)

    scored = state.get_meta_info("city")["input_token_logprobs"]
    # The space before a choice is a part of its first token.
    assert ["".join(token.text for token in tokens) for tokens in scored] == [
        " " + choice for choice in choices
    ]
    whole = client.score("The capital of France is " + choices[1]).positions
    assert state.get_meta_info("city")["normalized_prompt_logprobs"][1] == pytest.approx(
        statistics.fmean(token.logprob for token in whole[-len(scored[1]) :]), abs=1e-4
    )
    assert state.text() == "The capital of France is " + choices[1]


def test_branches_compute_their_shared_prompt_once(client):
    questions = ["Who is Ada?", "Where is she?", "What is her pet?", "Is she alone?"]

    @kvrelay.function
    def ask(s):
        s += system(STORY)
        forks = s.fork(len(questions))
        forks += lambda index: user(questions[index])
        forks += assistant(gen("answer", max_tokens=2))
        return [branch.get_meta_info("answer") for branch in forks]

    shared = len(client.tokenize(STORY)) // 16 * 16
    before = prompt_rows(client)
    counts = ask.run(backend=client, cache_salt=uuid.uuid4().hex).ret_value

    unshared = sum(count["prompt_tokens"] - shared for count in counts)
    assert shared <= prompt_rows(client) - before <= shared + unshared
    assert sum(count["cached_tokens"] >= shared for count in counts) >= len(questions) - 1


def test_choices_compute_their_shared_prompt_once(client):
    @kvrelay.function
    def pet(s):
        s += user(STORY + "What pet does Ada have?")
        s += assistant("She has a " + gen("pet", choices=["dog", "cat", "parrot", "horse"]))

    before = prompt_rows(client)
    state = pet.run(backend=client, cache_salt=uuid.uuid4().hex)
    assert state["pet"] == "cat"
    assert prompt_rows(client) - before < 2 * len(client.tokenize(state.messages()[:1]))


def test_a_batch_of_runs_obeys_each_gens_constraint(client):
    @kvrelay.function
    def code(s, digits):
        s += "The secret code is " + gen("code", regex=f"[0-9]{{{digits}}}")

    states = code.run_batch([{"digits": count} for count in (1, 4, 2)], backend=client, seed=1)
    assert [len(re.fullmatch("[0-9]+", state["code"])[0]) for state in states] == [1, 4, 2]
