"""Start the `kvrelay` that is installed beside this Python, and chat with it over gRPC."""

import subprocess
import sys
import time
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay.core.addresses import bind_port
from kvrelay.v1 import inference_pb2, inference_pb2_grpc

_START_SECONDS = 600


def wait_until_serving(server: "subprocess.Popen[bytes]", channel: grpc.Channel) -> None:
    deadline = time.monotonic() + _START_SECONDS
    health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if health.Check(health_pb2.HealthCheckRequest(), timeout=5).status == serving:
                return
        except grpc.RpcError:
            pass  # not listening yet
        time.sleep(0.5)
    sys.exit("The server did not start.")


def chat(channel: grpc.Channel) -> None:
    request = inference_pb2.GenerateRequest(
        chat={"messages": [{"role": "user", "content": "What is the capital of France?"}]},
        sampling={"temperature": 0, "max_new_tokens": 20},
    )
    responses = list(inference_pb2_grpc.InferenceStub(channel).Generate(request, timeout=120))
    text, pulled = "".join(each.text for each in responses), responses[-1].route.transferred_tokens
    print(f"{text!r}, after pulling {pulled} tokens of KV")
    if "Paris" not in text or not pulled:
        sys.exit("That is not the expected answer.")


def main() -> None:
    with bind_port("127.0.0.1", 0) as http, bind_port("127.0.0.1", 0) as rpc:
        port, grpc_port = (each.getsockname()[1] for each in (http, rpc))
        kvrelay = Path(sys.executable).with_name("kvrelay")
        flags = [f"--port={port}", f"--grpc-port={grpc_port}", "--backend=cpu", "--transport=nixl"]
        with (
            subprocess.Popen([kvrelay, "serve", *flags]) as server,
            grpc.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
        ):
            try:
                wait_until_serving(server, channel)
                chat(channel)
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
