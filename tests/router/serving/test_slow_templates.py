"""A caller cannot make a chat template run, or write, without end."""

import pytest
import pytest_asyncio

from kvrelay_router.serving import tokenize
from kvrelay_router.tokenizer.tokenizer import Tokenizer
from tests.router.harness import assert_runs_off_the_loop, error_of, running_router

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEMPLATE = """\
{%- for message in messages %}
    {%- for _ in range(effort | default(0)) %}
        {%- for other in messages %}{% if other.role == "tool" %}!{% endif %}{% endfor %}
    {%- endfor %}
    {{- message.content }}{{ eos_token }}
{%- endfor %}"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_router(tokenizer_folder, tmp_path_factory):
    file = tmp_path_factory.mktemp("template") / "chat.jinja"
    file.write_text(TEMPLATE)
    async with running_router(tokenizer_folder, chat_template=str(file)) as router:
        yield router


def chat(count, **variables):
    messages = [{"role": "user", "content": "Hi"}] * count
    return {"messages": messages, "chat_template_kwargs": variables}


async def test_a_slow_template_is_stopped_and_the_next_chat_is_right(router, oracle, monkeypatch):
    monkeypatch.setattr(tokenize, "MAX_RENDER_SECONDS", 0.4)
    response = await router.http.post("/tokenize", json=chat(100, effort=100_000))
    assert "took the model's chat template more than 0.4 s" in error_of(response, 400)["message"]
    reply = await router.post("/tokenize", **chat(2, effort=1))
    assert reply["tokens"] == oracle.encode("Hi<|im_end|>" * 2)


async def test_a_template_that_is_slower_than_it_looked_moves_to_a_longer_lane(
    router, oracle, monkeypatch
):
    allowances, render = [], tokenize.render_within
    monkeypatch.setattr(tokenize, "LANE_SECONDS", (0.01,))
    monkeypatch.setattr(
        tokenize, "render_within", lambda *given: allowances.append(given[1]) or render(*given)
    )
    reply = await router.post("/tokenize", **chat(2, effort=10_000))
    assert reply["tokens"] == oracle.encode("Hi<|im_end|>" * 2)
    assert allowances == [0.01, tokenize.MAX_RENDER_SECONDS]


async def test_a_variable_that_is_written_after_every_message_cannot_fill_the_memory(router):
    response = await router.http.post("/tokenize", json=chat(200, eos_token="x" * 500_000))
    assert "has more than 32768 characters" in error_of(response, 400)["message"]


async def test_many_messages_are_rendered_off_the_loop(router, monkeypatch):
    await assert_runs_off_the_loop(router, monkeypatch, Tokenizer, "render", "/tokenize", chat(200))
