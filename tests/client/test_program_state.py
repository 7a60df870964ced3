"""How programs turn into requests, before a cluster that plays back a script."""

import asyncio

import pytest

import kvrelay
from kvrelay import assistant, gen, select, user
from kvrelay.errors import InvalidRequest, SetupError, TimedOut
from tests.router.harness import EOS, STALL, running_router, until
from tests.support.processes import wait_for

pytestmark = pytest.mark.asyncio(loop_scope="module")

HELLO = 19556


@pytest.fixture
def backend(target, cluster):
    cluster.script = [[HELLO, EOS]]
    with kvrelay.Client(target, timeout=30) as client:
        kvrelay.set_default_backend(client)
        yield client
        kvrelay.set_default_backend(None)


def run(body, *args, **kwargs):
    return asyncio.to_thread(kvrelay.function(body).run, *args, **kwargs)


async def test_keywords_go_to_the_body_if_it_names_them_and_else_to_every_gen(backend, cluster):
    @kvrelay.function
    def part(s, text):
        s += text + gen("second", top_k=7)

    def body(s, first, stop):
        s += first + gen("first", max_tokens=5)
        part(s, stop)
        return len(s["second"])

    state = await run(body, "A: ", stop="ell", top_k=3)
    assert (state.text(), state.ret_value) == ("A: HelloellHello", 5)
    assert [(each.sampling.top_k, each.sampling.max_new_tokens) for each in cluster.requests] == [
        (3, 5),
        (7, 128),
    ]


async def test_join_gathers_new_variables_and_leaves_the_parents_text(backend):
    def body(s):
        s += "A" + gen("old")
        forks = s.fork(2)
        forks += gen("both")
        forks[1] += "B" + gen("one")
        forks.join()
        return [branch.text() for branch in forks]

    state = await run(body)
    assert state.variables() == {"old": "Hello", "both": ["Hello", "Hello"], "one": ["Hello"]}
    assert state.text() == "AHello"
    assert state.ret_value == ["AHelloHello", "AHelloHelloBHello"]


async def test_branches_of_a_seeded_run_get_repeatable_seeds_of_their_own(backend, cluster):
    def body(s):
        for outer in s.fork(2):
            for inner in outer.fork(2):
                inner += "A" + gen()

    await run(body, seed=3)
    await run(body, seed=3)
    seeds = [request.sampling.seed for request in cluster.requests]
    assert len(set(seeds[:4])) == 4
    assert set(seeds[:4]) == set(seeds[4:])


async def test_branches_run_together_and_one_failure_cancels_the_rest(backend, cluster):
    def body(s):
        for branch, timeout in zip(s.fork(3), (None, 1, None), strict=True):
            branch += "A" + gen(timeout=timeout)

    cluster.script = [STALL]
    running = asyncio.ensure_future(run(body))
    await until(lambda: cluster.running == 3)
    with pytest.raises(TimedOut):
        await asyncio.wait_for(running, 10)
    await until(lambda: not cluster.running)


async def test_ctrl_c_in_a_run_of_a_batch_cancels_the_branches_of_the_others(backend, cluster):
    @kvrelay.function
    def branching(s, is_interrupted=False):
        if is_interrupted:
            wait_for(lambda: cluster.running == 2)
            raise KeyboardInterrupt
        forks = s.fork(2)
        forks += "A" + gen()

    def run_batch():
        with pytest.raises(KeyboardInterrupt):
            branching.run_batch([{}, {"is_interrupted": True}])

    cluster.script = [STALL]
    await asyncio.wait_for(asyncio.to_thread(run_batch), 10)
    await until(lambda: not cluster.running)


async def test_a_failed_append_leaves_the_state_as_it_was(backend):
    def body(s):
        s += user("Hi")
        with pytest.raises(InvalidRequest, match="top_p"):
            s += assistant(gen(top_p=2))
        s += assistant(gen())

    assert (await run(body)).text() == "user: Hi\nassistant: Hello"


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("plain" + user("Hi"), "either plain text or turns"),
        (user("Hi") + "plain", "either plain text or turns"),
        (user("Hi") + gen(), "inside assistant"),
        (user("Hi" + gen()), "inside assistant"),
        (user(assistant("Hi")), "do not nest"),
        (user("Hi") + assistant(gen(tools=[{"name": "add"}])), "Client.chat"),
        (select("first", ["a", "b"]), "needs a token before it"),
    ],
)
async def test_what_has_no_prompt_is_refused(backend, expression, words):
    def body(s):
        s += expression

    with pytest.raises(InvalidRequest, match=words):
        await run(body)


async def test_what_a_template_adds_to_a_written_turn_is_not_scored(real_model, tmp_path):
    template = tmp_path / "thinking.jinja"
    template.write_text(
        "{% for turn in messages %}{{ turn.role }}\n"
        "{% if turn.role == 'assistant' %}<think></think>\n{% endif %}{{ turn.content }}\n"
        "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
    )

    def body(s):
        s += user("Hi") + assistant(select("reply", ["Hello", "Good day"]))

    async with running_router(real_model, chat_template=str(template)) as router:
        with kvrelay.Client(f"127.0.0.1:{router.settings.grpc_port}") as client:
            state = await run(body, backend=client)
    scored = state.get_meta_info("reply")["input_token_logprobs"]
    assert [[token.text for token in each] for each in scored] == [["Hello"], ["Good", " day"]]


async def test_common_mistakes_are_caught():
    with pytest.raises(TypeError, match="f-string"):
        f"The answer is {gen()}"
    with pytest.raises(InvalidRequest, match="choices"):
        select("answer", "yes")
    with pytest.raises(InvalidRequest, match="regex"):
        gen(choices=["a"], regex="b")
    with pytest.raises(SetupError, match="backend"):
        await run(lambda s: None)
