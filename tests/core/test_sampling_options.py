"""What must be written by hand for a declared sampling option: its proto fields and its type."""

import pytest
from google.protobuf.descriptor import FieldDescriptor

from kvrelay.client.options import Options
from kvrelay.core.sampling_params import SAMPLING_OPTIONS, SamplingParams
from kvrelay.rpc.convert import decode_sampling, encode_sampling
from kvrelay.v1 import inference_pb2, worker_pb2

pytestmark = pytest.mark.parametrize("name", SAMPLING_OPTIONS)

# The first of each is the one to suggest. A proto `float` would round the caller's value.
PROTO_TYPES = {float: ["double"], int: ["int32", "uint32", "int64", "uint64"]}


@pytest.mark.parametrize(
    "message", [inference_pb2.SamplingParams, worker_pb2.TokenSampling], ids=["public", "internal"]
)
def test_the_proto_has_the_option(name, message):
    option, descriptor = SAMPLING_OPTIONS[name], message.DESCRIPTOR
    types = PROTO_TYPES[option.type]
    advice = (
        f"message {descriptor.name} in protos/{descriptor.file.name} needs the field "
        f"`optional {types[0]} {name}`. Then run `make stubs`."
    )
    field = descriptor.fields_by_name.get(name)
    assert field, advice
    assert field.type in [getattr(FieldDescriptor, f"TYPE_{t.upper()}") for t in types], advice
    # Without `optional`, an explicit 0 cannot be told from a field that was left out.
    assert field.has_presence or not (option.default or option.from_model), advice


def test_the_client_types_the_option(name):
    kind = SAMPLING_OPTIONS[name].type
    assert Options.__annotations__.get(name) == kind | None, (
        f"class Options in src/kvrelay/client/options.py needs `{name}: {kind.__name__} | None`."
    )


def test_the_option_survives_the_trip_to_a_worker(name):
    option = SAMPLING_OPTIONS[name]
    for value in (option.default, option.high, max(option.low, 0)):
        params = SamplingParams(1, **{name: option.type(value)})
        received = worker_pb2.TokenSampling.FromString(encode_sampling(params).SerializeToString())
        assert decode_sampling(received) == params
