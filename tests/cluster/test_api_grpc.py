"""Real clients against the real model, over gRPC."""

import grpc
import pytest
from google.protobuf import descriptor_pool, message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvrelay.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def channel(served):
    with grpc.insecure_channel(served.grpc_target, [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel


def test_grpc_and_http_give_the_same_answer(served, channel):
    sampling = {"temperature": 0.7, "top_p": 0.9, "seed": 5}
    request = inference_pb2.GenerateRequest(
        chat={"messages": QUESTION}, sampling={**sampling, "max_new_tokens": 24}, logprobs={}
    )
    responses = list(inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120))
    body = {"messages": QUESTION, **sampling, "max_tokens": 24, "logprobs": True}
    [choice] = served.http.post("/v1/chat/completions", json=body).json()["choices"]

    assert "".join(response.text for response in responses) == choice["message"]["content"]
    logprobs = [each.chosen.logprob for response in responses for each in response.output_logprobs]
    assert logprobs == [entry["logprob"] for entry in choice["logprobs"]["content"]]


def test_cancelling_stops_the_work(served, channel):
    before = served.worker("decode")["decode_rows"]
    request = inference_pb2.GenerateRequest(text="Hello", sampling={"ignore_eos": True})
    call = inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120)
    next(call)
    call.cancel()
    served.wait_until_idle()
    assert served.worker("decode")["decode_rows"] - before < 1000


def test_health_and_admin_report_the_cluster(served, channel):
    health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=30)
    listed = admin_pb2_grpc.AdminStub(channel).ListWorkers(
        admin_pb2.ListWorkersRequest(), timeout=30
    )
    assert health.status == health.SERVING
    assert [(worker.id, worker.pid) for worker in listed.workers] == [
        (worker["id"], worker["pid"]) for worker in served.workers()
    ]


def test_a_client_without_stubs_can_generate_through_reflection(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"kvrelay.v1.Inference", "kvrelay.v1.Admin"} <= set(database.get_services())
    pool = descriptor_pool.DescriptorPool(database)
    method = pool.FindServiceByName("kvrelay.v1.Inference").FindMethodByName("Generate")
    request_type = message_factory.GetMessageClass(method.input_type)
    response_type = message_factory.GetMessageClass(method.output_type)
    generate = channel.unary_stream(
        "/kvrelay.v1.Inference/Generate", request_type.SerializeToString, response_type.FromString
    )
    request = request_type(
        text="The capital of France is", sampling={"temperature": 0, "max_new_tokens": 1}
    )
    assert [response.text for response in generate(request, timeout=120)] == [" Paris"]
