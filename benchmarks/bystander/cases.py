"""Large requests: each is near a limit of docs/api.md, or past one."""

import base64
import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.bystander.senders import Call, GrpcCall, HttpCall, RawHttpCall, post, rpc
from kvrelay.v1 import inference_pb2 as pb

_MEGABYTE = 10**6
_HIDDEN_SIZE = 64
_FORCED = 'root ::= ("a"|"b") "-" w{20000}\nw ::= "hello "'
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[], Call]
    is_legal: bool = True
    needs_vision: bool = False


def _ids(count: int) -> list[int]:
    ids: list[int] = np.random.default_rng(0).integers(1000, 49_000, count).tolist()
    return ids


def _text(characters: int) -> str:
    sentence = "The quick brown fox jumps over the lazy dog. "
    return sentence * (characters // len(sentence))


def _messages(count: int) -> list[dict[str, str]]:
    return [{"role": ("user", "assistant")[turn % 2], "content": "Hi"} for turn in range(count)]


def _schema(properties: int) -> dict[str, Any]:
    fields = {f"field_{number}": {"type": "integer"} for number in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _tools() -> list[dict[str, Any]]:
    return [{"name": f"tool_{number}", "parameters": _schema(20)} for number in range(128)]


def _rows() -> list[list[float]]:
    rows: list[list[float]] = np.full((16_000, _HIDDEN_SIZE), 0.25).tolist()
    return rows


def _bitmap() -> bytes:
    """Just under the default --max-media-mb."""
    file = io.BytesIO()
    Image.new("RGB", (5500, 4000), "teal").save(file, "BMP")
    return file.getvalue()


def _generate(sampling: dict[str, Any], **fields: Any) -> Call:
    prompt = {} if fields.keys() & {"input_ids", "input_embeds"} else {"text": "Hello"}
    sampling = {"max_new_tokens": 1, "ignore_eos": True, **sampling}
    return post("/generate", sampling_params=sampling, **prompt, **fields)


def _generate_rpc(sampling: dict[str, Any], **fields: Any) -> Call:
    prompt: Any = {} if fields.keys() & {"input_ids", "input_embeds", "chat"} else {"text": "Hello"}
    params = pb.SamplingParams(**{"max_new_tokens": 1, "ignore_eos": True, **sampling})
    return rpc("Generate", pb.GenerateRequest(sampling=params, **prompt, **fields))


def _picture_chat(file: bytes) -> Call:
    url = f"data:image/bmp;base64,{base64.b64encode(file).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return post(_CHAT, messages=[{"role": "user", "content": content}], max_tokens=1)


def _picture_rpc(file: bytes) -> Call:
    message = {"role": "user", "content": "What?", "media": [{"data": file}]}
    return _generate_rpc({}, chat={"messages": [message]})


def _field(number: int, content: bytes) -> bytes:
    """A length-delimited protobuf field, for messages that are too slow to build as objects."""
    return bytes([number << 3 | 2]) + pb.Media(data=content).SerializeToString()[1:]


_EMPTY_MESSAGES = _field(1, b"") * (4 * _MEGABYTE)

_LEGAL: dict[str, Callable[[], Call]] = {
    # First, since a worker's first grammar is a case of its own.
    "http first grammar": lambda: _generate({"regex": "(yes|no)", "max_new_tokens": 4}),
    "http forced grammar, n=64": lambda: _generate({"ebnf": _FORCED, "n": 64, "max_new_tokens": 4}),
    "http schema of 4,000 fields": lambda: _generate({"json_schema": _schema(4000)}),
    "http 10,000 choices": lambda: _generate({"choices": [f"choice {i}" for i in range(10_000)]}),
    "http prompt of 16,000 tokens": lambda: post(_COMPLETIONS, prompt=_text(72_000), max_tokens=1),
    "http 1,024 prompts of 900 ids": lambda: _generate({}, input_ids=[_ids(900)] * 1024),
    "http 4,096 answers": lambda: post(_COMPLETIONS, prompt=["Hi"] * 1024, n=4, max_tokens=2),
    "http n=128, biases and stops": lambda: _generate(
        {
            "n": 128,
            "max_new_tokens": 16,
            "logit_bias": {str(token): 1 for token in range(4096)},
            "stop": [f"{number:04}" * 256 for number in range(64)],
        }
    ),
    "http n=128 of a long prompt": lambda: _generate({"n": 128}, input_ids=_ids(16_000)),
    "http 10,000 messages": lambda: post("/tokenize", messages=_messages(10_000)),
    "http 128 tools": lambda: post(
        "/tokenize",
        messages=_messages(1),
        tools=[{"type": "function", "function": tool} for tool in _tools()],
    ),
    "http input_embeds": lambda: _generate({}, input_embeds=_rows()),
    "http 1.9 million prompt logprobs": lambda: _generate(
        {},
        input_ids=_ids(1850),
        return_logprob=True,
        logprob_start_len=0,
        token_ids_logprob=_ids(1024),
    ),
    "http 1.9 million output logprobs": lambda: _generate(
        {"n": 32, "max_new_tokens": 58}, return_logprob=True, token_ids_logprob=_ids(1024)
    ),
    "http top logprobs, n=128": lambda: post(
        _CHAT, messages=_messages(1), n=128, max_tokens=16, logprobs=True, top_logprobs=64
    ),
    "http hidden states": lambda: _generate({}, input_ids=_ids(16_000), return_hidden_states=True),
    "http 2,048 embeddings": lambda: post("/v1/embeddings", input=[_text(200)] * 2048),
    "http tokenize 8 MB": lambda: post("/tokenize", prompt=_text(8 * _MEGABYTE)),
    "http detokenize a million ids": lambda: post("/detokenize", tokens=[_ids(250_000)] * 4),
    "grpc forced grammar, n=64": lambda: _generate_rpc(
        {"n": 64, "max_new_tokens": 4}, constraint={"ebnf": _FORCED}
    ),
    "grpc schema of 4,000 fields": lambda: _generate_rpc(
        {}, constraint={"json_schema": json.dumps(_schema(4000))}
    ),
    "grpc 10,000 messages": lambda: rpc(
        "Tokenize", pb.TokenizeRequest(chat={"messages": _messages(10_000)})
    ),
    "grpc input_embeds": lambda: _generate_rpc(
        {}, input_embeds={"rows": [{"values": row} for row in _rows()]}
    ),
    "grpc 1.9 million prompt logprobs": lambda: _generate_rpc(
        {}, input_ids={"ids": _ids(1850)}, logprobs={"prompt_start": 1, "token_ids": _ids(1024)}
    ),
    "grpc hidden states": lambda: _generate_rpc(
        {}, input_ids={"ids": _ids(16_000)}, hidden_states={"prompt": True}
    ),
    "grpc 2,048 embeddings": lambda: rpc(
        "Embed", pb.EmbedRequest(inputs=[pb.Input(text=_text(200))] * 2048)
    ),
    "grpc tokenize 8 MB": lambda: rpc("Tokenize", pb.TokenizeRequest(text=_text(8 * _MEGABYTE))),
    "grpc detokenize 250,000 ids": lambda: rpc(
        "Detokenize", pb.DetokenizeRequest(token_ids=_ids(250_000))
    ),
}

_OVER_LIMIT: dict[str, Callable[[], Call]] = {
    "http 200 MB of headers": lambda: RawHttpCall(
        b"GET /health HTTP/1.1\r\n" + b"x: %b\r\n" % (b"y" * 4000) * 50_000 + b"\r\n"
    ),
    "http body of 90 MB": lambda: post(_COMPLETIONS, prompt=_text(90 * _MEGABYTE)),
    "http prompt of 8 MB": lambda: post(_COMPLETIONS, prompt=_text(8 * _MEGABYTE)),
    "http prompt of a million ids": lambda: _generate({}, input_ids=_ids(_MEGABYTE)),
    "http 4 million numbers": lambda: _generate({}, input_ids=[1] * (4 * _MEGABYTE)),
    "http 2 million objects": lambda: post(_CHAT, messages=[{}] * (2 * _MEGABYTE)),
    "http 8 MB of escapes": lambda: post(_COMPLETIONS, prompt="Hi", stop="\n" * (4 * _MEGABYTE)),
    "http 8 MB of brackets": lambda: HttpCall(_COMPLETIONS, b"[" * (8 * _MEGABYTE)),
    "http 90,000 unknown fields": lambda: post(
        _COMPLETIONS, prompt="Hi", **{f"field_{number}": 1 for number in range(90_000)}
    ),
    "http 8 million logprobs": lambda: _generate(
        {"n": 128, "max_new_tokens": 64}, return_logprob=True, token_ids_logprob=_ids(1024)
    ),
    "grpc message of 90 MB": lambda: rpc(
        "Generate", pb.GenerateRequest(text=_text(90 * _MEGABYTE))
    ),
    "grpc prompt of 8 MB": lambda: rpc("Generate", pb.GenerateRequest(text=_text(8 * _MEGABYTE))),
    "grpc 8 million ids": lambda: rpc("Generate", _field(2, _field(1, b"\1" * (8 * _MEGABYTE)))),
    "grpc 4 million messages": lambda: rpc("Generate", _field(3, _EMPTY_MESSAGES)),
    "grpc 4 million rows": lambda: rpc("Generate", _field(11, _EMPTY_MESSAGES)),
    "grpc 4 million inputs": lambda: rpc("Embed", _EMPTY_MESSAGES),
    "grpc 8 MB to the health service": lambda: GrpcCall(
        "/grpc.health.v1.Health/Check", _field(1, b"x" * (8 * _MEGABYTE))
    ),
}

CASES = [
    *(Case(name, build) for name, build in _LEGAL.items()),
    *(Case(name, build, is_legal=False) for name, build in _OVER_LIMIT.items()),
    Case("http picture in 88 MB", lambda: _picture_chat(_bitmap()), needs_vision=True),
    Case("grpc picture of 66 MB", lambda: _picture_rpc(_bitmap()), needs_vision=True),
    Case(
        "http 90 MB of text, to a vision model",
        _OVER_LIMIT["http body of 90 MB"],
        is_legal=False,
        needs_vision=True,
    ),
    Case(
        "grpc 48 million messages, to a vision model",
        lambda: rpc("Generate", _field(3, _EMPTY_MESSAGES * 12)),
        is_legal=False,
        needs_vision=True,
    ),
]
