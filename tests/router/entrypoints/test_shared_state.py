"""Whatever requests do, what a router shares between them stays right and does not grow."""

import gc
from collections import deque
from types import FunctionType, ModuleType

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay import errors
from kvrelay.core.clock import LOOP_CLOCK
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_router.workers.prefix_index import PrefixIndex
from tests.router.harness import EOS, VOCAB_SIZE, rpc_failure, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

CHAT = "/v1/chat/completions"
HI = [{"role": "user", "content": "Hi"}]


def entries_under(root):
    """The items of every container that can be reached through kvrelay's own objects."""
    seen, waiting, count = set(), [root], 0
    while waiting:
        if id(item := waiting.pop()) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, list | set | deque | dict):
            count += len(item)
        elif not type(item).__module__.startswith("kvrelay") and not isinstance(item, tuple):
            continue
        waiting += [vars(item)] if hasattr(item, "__dict__") else gc.get_referents(item)
    return count


async def series(router):
    families = text_string_to_metric_families((await router.http.get("/metrics")).text)
    return {(each.name, *each.labels.items()) for family in families for each in family.samples}


async def send_all_kinds(router, mark):
    """Every name that a caller chooses is new. The tokens are the same each time."""
    own = {"rid": mark, "cache_salt": mark, "user": mark}
    tool = {"type": "function", "function": {"name": mark, "description": "\n"}}
    for script in ([[5], [EOS]], [[5], errors.Unavailable(mark)]):
        router.cluster.script = script
        for more in (
            {"logprobs": True, "top_logprobs": 2, "stop": mark, "regex": mark, "stream": True},
            {"chat_template_kwargs": {mark: mark, "eos_token": mark}},
            {"tools": [tool], "tool_choice": "none"},
            {"model": mark},
            {"lora_path": mark},
            {mark: 1},
            {"messages": [{"role": mark, "content": "Hi"}]},
            {"messages": [{"role": "user", "content": "Hi" * 40_000}]},
        ):
            await router.http.post(CHAT, json={"messages": HI, **own, **more}, headers={mark: mark})
    await router.http.get(f"/{mark}")
    await router.http.post("/abort_request", json={"rid": mark})
    failing = pb.GenerateRequest(text="Hi", request_id=mark, model=mark)
    await rpc_failure(InferenceStub(router.channel).Generate(failing))
    await rpc_failure(router.channel.unary_unary(f"/kvrelay.v1.Inference/{mark}")(b""))


async def test_no_table_or_metric_keeps_what_a_caller_names(router):
    await send_all_kinds(router, "first")
    names, entries = await series(router), entries_under(router.engine)
    assert entries > 100
    for mark in ("second", "third"):
        await send_all_kinds(router, mark)
    assert await series(router) == names
    await until(lambda: entries_under(router.engine) == entries)


async def test_failures_and_variables_leave_the_tokenizer_and_the_template_as_they_were(
    router, oracle
):
    await send_all_kinds(router, "spoiler")
    await router.http.post("/tokenize", content=rb'{"prompt": "\ud83d"}')
    await router.post("/tokenize", prompt="Hi", add_special_tokens=False)
    expected = oracle.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert (await router.post("/tokenize", messages=HI))["tokens"] == expected


async def test_ids_outside_the_vocabulary_never_reach_its_caches(router):
    entries = entries_under(router.engine)
    outside = list(range(VOCAB_SIZE, VOCAB_SIZE + 100))
    labelled = {"return_logprob": True, "return_text_in_logprobs": True}
    for path, body in (
        ("/detokenize", {"tokens": outside}),
        ("/v1/completions", {"prompt": outside, "echo": True, "logprobs": 0}),
        ("/generate", {"input_ids": [5], "token_ids_logprob": outside, **labelled}),
    ):
        assert (await router.http.post(path, json=body)).status_code == 400
    assert entries_under(router.engine) == entries


async def test_the_prefix_index_forgets_the_pages_of_requests_that_no_worker_stored(monkeypatch):
    monkeypatch.setattr("kvrelay_router.workers.prefix_index._REPORT_SECONDS", 0)
    known = PrefixIndex(LOOP_CLOCK)
    empty = entries_under(known)
    prompts = [[b"shared", b"own %d" % number] for number in range(100)]
    for names in prompts:
        known.expect(names)
    assert entries_under(known) > empty + 100
    for names in prompts:
        known.stop_expecting(names)
    await until(lambda: entries_under(known) == empty)
