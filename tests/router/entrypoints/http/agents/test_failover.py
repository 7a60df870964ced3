"""A tool call on real workers, of which the one that writes it dies."""

import asyncio
import json
import shutil

import pytest

from kvrelay.config.settings import ModelSettings
from kvrelay_router.entrypoints.server import serve_entrypoints
from tests.router.harness import EOS, clients_of, router_settings
from tests.support.fleets import site_of
from tests.support.gates import StepGate
from tests.support.tiny_models import save_tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

SCHEMA = {
    "type": "object",
    "properties": {"code": {"type": "string", "pattern": "^[0-9]{40}$"}},
    "required": ["code"],
    "additionalProperties": False,
}
# Random weights that begin to reason would never end.
SAMPLED = {"temperature": 1.0, "seed": 3, "chat_template_kwargs": {"enable_thinking": False}}
MESSAGES = {
    "messages": [{"role": "user", "content": "Hi"}],
    "max_tokens": 200,
    "tools": [{"name": "dial", "input_schema": SCHEMA}],
    "tool_choice": {"type": "tool", "name": "dial"},
}
RESPONSES = {
    "input": "Hi",
    "tools": [{"type": "function", "name": "dial", "parameters": SCHEMA}],
    "tool_choice": {"type": "function", "name": "dial"},
}


async def arguments_across_a_death(site, http):
    """The worker is stopped once the client has some of the code's digits."""
    gates = {StepGate(worker, 1): worker for worker in site.workers}
    arguments = ""

    async def step_then_kill():
        while not any(map(str.isdigit, arguments)):
            await asyncio.sleep(0.01)
            for gate in gates:
                gate.allow(1 if gate.held else 0)
        busy = next(w for w in site.workers if not w.engine.loop.scheduler.is_idle)
        await site.stop(busy)
        for gate, worker in gates.items():
            gate.allow(0 if worker is busy else float("inf"))

    killing = asyncio.create_task(step_then_kill())
    async with http.stream(
        "POST", "/v1/messages", json=MESSAGES | SAMPLED | {"stream": True}
    ) as stream:
        async for line in stream.aiter_lines():
            event = json.loads(line.removeprefix("data: ")) if line.startswith("data: ") else {}
            if event.get("type") == "content_block_delta":
                arguments += event["delta"].get("partial_json", "")
    await killing
    return json.loads(arguments)


async def test_a_workers_death_in_mid_call_changes_nothing(agent_folder, tokenizer, tmp_path):
    model = save_tiny_model(tmp_path, vocab_size=tokenizer.get_vocab_size(), eos_token_id=EOS)
    shutil.copytree(agent_folder, model, dirs_exist_ok=True)
    settings = router_settings()
    async with site_of(model, "decode", "decode") as site:
        cluster = (await site.router()).dispatcher
        async with (
            serve_entrypoints(cluster, ModelSettings(str(model)), settings),
            clients_of(cluster, settings) as router,
        ):
            whole = await router.post("/v1/responses", **RESPONSES, **SAMPLED)
            expected = json.loads(whole["output"][-1]["arguments"])
            assert len(expected["code"]) == 40
            http = router.http
            assert await arguments_across_a_death(site, http) == expected
            assert (await http.get(f"/v1/responses/{whole['id']}")).json() == whole
