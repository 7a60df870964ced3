"""The generated stubs, as in any other language: python examples/grpc_stubs.py [HOST:PORT]"""

import sys

import grpc

from kvrelay.v1 import inference_pb2, inference_pb2_grpc

target = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:30001"

request = inference_pb2.GenerateRequest(
    text="The capital of France is",
    sampling=inference_pb2.SamplingParams(temperature=0, max_new_tokens=8),
)
with grpc.insecure_channel(target) as channel:
    for response in inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120):
        print(response.text, end="", flush=True)
print()
