"""Choosing an adapter, and changing the adapters and the weights."""

import grpc
import pytest

from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from kvrelay.v1 import inference_pb2 as pb
from kvrelay_router.core.cluster import ModelCatalog
from kvrelay_router.core.request_state import RequestStats
from tests.router.harness import MODEL_NAME, VERSION, error_of, rpc_failure

pytestmark = pytest.mark.asyncio(loop_scope="module")

ADAPTERS = {"sql": "/adapters/sql", "v1:fr": "/adapters/fr"}
UPDATE = "/update_weights_from_disk"


@pytest.fixture
def adapted(router):
    router.cluster.current_catalog = ModelCatalog(adapters=ADAPTERS)
    return router


@pytest.mark.parametrize(
    ("fields", "adapter"),
    [
        ({"model": MODEL_NAME, "lora_path": ""}, ""),
        ({"model": "sql"}, "sql"),
        ({"model": f"{MODEL_NAME}:sql", "lora_path": "sql"}, "sql"),
        ({"model": f"{MODEL_NAME}:v1:fr"}, "v1:fr"),
        ({"model": MODEL_NAME, "lora_path": "sql"}, "sql"),
    ],
)
async def test_an_adapter_is_chosen_by_model_or_lora_path(adapted, fields, adapter):
    completion = await adapted.post("/v1/completions", prompt="Hi", **fields)
    embeddings = await adapted.post("/v1/embeddings", input="Hi", **fields)
    request = pb.GenerateRequest(text="Hi", model=fields["model"], adapter=fields.get("lora_path"))
    await inference_pb2_grpc.InferenceStub(adapted.channel).Generate(request).read()
    ran = adapted.cluster.requests + adapted.cluster.pooled
    assert [each.adapter for each in ran] == [adapter] * 3
    assert completion["model"] == embeddings["model"] == fields["model"]


async def test_each_prompt_of_a_batch_has_its_own_adapter(adapted):
    await adapted.post("/generate", input_ids=[[5], [6], [7]], lora_path=["sql", None, "v1:fr"])
    ran = {each.prompt[0]: each.adapter for each in adapted.cluster.requests}
    assert ran == {5: "sql", 6: "", 7: "v1:fr"}


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({"lora_path": "other"}, 404, "lora_path"),
        ({"model": f"{MODEL_NAME}:other"}, 404, "model"),
        ({"model": f"{MODEL_NAME}:"}, 404, "model"),
        ({"model": "other:sql"}, 404, "model"),
        ({"model": "sql", "lora_path": "v1:fr"}, 400, "lora_path"),
    ],
)
async def test_a_wrong_adapter_never_falls_back_to_the_base_model(adapted, fields, status, field):
    response = await adapted.http.post("/v1/completions", json={"prompt": "Hi", **fields})
    assert (error_of(response, status)["param"], adapted.cluster.requests) == (field, [])


async def test_adapters_are_loaded_listed_and_unloaded(router):
    loaded = await router.post("/load_lora_adapter", lora_name="a", lora_path="/a", pinned=True)
    assert loaded == {"success": True, "error_message": "", "loaded_adapters": {"a": "/a"}}
    _, card = (await router.http.get("/v1/models")).json()["data"]
    assert (card["id"], card["root"], card["parent"]) == ("a", "/a", MODEL_NAME)
    assert (await router.http.get(f"/v1/models/{MODEL_NAME}:a")).json() == card
    assert (await router.post("/unload_lora_adapter", lora_name="a"))["loaded_adapters"] == {}
    again = await router.http.post("/unload_lora_adapter", json={"lora_name": "a"})
    assert again.json()["error_message"] == error_of(again, 400)["message"]
    assert again.json()["success"] is False


@pytest.mark.parametrize("name", ["", MODEL_NAME, "default", "two\nlines", "x" * 257])
async def test_an_adapters_name_must_be_usable(router, name):
    response = await router.http.post(
        "/load_lora_adapter", json={"lora_name": name, "lora_path": "/a"}
    )
    assert error_of(response, 400)["param"] == "lora_name"
    assert not router.cluster.catalog().adapters


async def test_new_weights_show_in_the_models_description(router):
    sglangs_defaults = {
        "load_format": None,
        "is_async": False,
        "token_step": 0,
        "flush_cache": True,
    }
    reply = await router.post(UPDATE, model_path="/new", weight_version="v2", **sglangs_defaults)
    assert (reply["success"], reply["weight_version"]) == (True, "v2")
    for wrong, param in (({"model_path": "/broken"}, None), ({"keep_pause": True}, "keep_pause")):
        refusal = await router.http.post(UPDATE, json={"model_path": "/newer", **wrong})
        assert (error_of(refusal, 400)["param"], refusal.json()["success"]) == (param, False)
    info = (await router.http.get("/model_info")).json()
    assert (info["model_path"], info["weight_version"]) == ("/new", "v2")


async def test_the_admin_service_makes_the_same_changes(router):
    admin = admin_pb2_grpc.AdminStub(router.channel)
    loaded = await admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="a", path="/a"))
    update = admin_pb2.UpdateWeightsRequest(model_path="/new", weight_version="v2")
    assert (await admin.UpdateWeights(update)).weight_version == "v2"
    assert router.cluster.catalog() == ModelCatalog("/new", "v2", dict(loaded.adapters))
    assert not (await admin.UnloadAdapter(admin_pb2.UnloadAdapterRequest(name="a"))).adapters
    failure = await rpc_failure(admin.LoadAdapter(admin_pb2.LoadAdapterRequest(name="a")))
    assert failure[:2] == (grpc.StatusCode.INVALID_ARGUMENT, "path")


async def test_answers_carry_the_version_of_their_weights(router):
    router.cluster.route = RequestStats("decode-1", weight_version="v7")
    assert (await router.post("/generate", text="Hi"))["meta_info"]["weight_version"] == "v7"
    assert (await router.post("/v1/completions", prompt="Hi"))["metadata"]["weight_version"] == "v7"
    scored = await router.post("/generate", input_ids=[5, 6], sampling_params={"max_new_tokens": 0})
    assert scored["meta_info"]["weight_version"] == VERSION.weight_version


async def test_choices_are_bound_to_the_weights_that_scored_their_prompt(adapted):
    await adapted.post("/v1/completions", prompt=[5, 6], echo=True, logprobs=0, n=2, model="sql")
    assert [each.model_version for each in adapted.cluster.requests] == [VERSION] * 2
    assert adapted.cluster.scored[0].adapter == "sql"
