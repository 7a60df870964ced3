"""Every public RPC's message is received under a bound, and measured before it is parsed."""

import asyncio
import gc
from contextlib import AsyncExitStack, asynccontextmanager

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from kvrelay.v1 import admin_pb2
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceStub
from kvrelay_router.entrypoints.grpc import gate as grpc_gate
from kvrelay_router.entrypoints.grpc import reads as grpc_reads
from kvrelay_router.entrypoints.grpc import scan as grpc_scan
from kvrelay_router.entrypoints.grpc.gate import READS_AT_ONCE
from kvrelay_router.entrypoints.grpc.reads import ReadSlots
from tests.router.harness import rpc_failure, until

pytestmark = pytest.mark.asyncio(loop_scope="module")

INFERENCE = "/kvrelay.v1.Inference/"
HEALTH = "/grpc.health.v1.Health/Check"
INVALID, EXHAUSTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED
HI = pb.TokenizeRequest(text="Hi")


def field(number, content=b""):
    return bytes([number << 3 | 2]) + pb.Media(data=content).SerializeToString()[1:]


@pytest.fixture
def parsed(monkeypatch):
    """The sizes of the messages that reached the parser."""
    sizes, parse = [], grpc_gate._parsed
    monkeypatch.setattr(
        grpc_gate, "_parsed", lambda how, raw: sizes.append(len(raw)) or parse(how, raw)
    )
    return sizes


@pytest.fixture
def reading(monkeypatch):
    """The calls whose message is being received or waited for."""
    calls, read = set(), ReadSlots.read

    async def counted(slots, context):
        calls.add(context)
        try:
            return await read(slots, context)
        finally:
            calls.remove(context)

    monkeypatch.setattr(ReadSlots, "read", counted)
    return calls


def set_patience(monkeypatch, seconds):
    monkeypatch.setattr(ReadSlots, "_patience", property(lambda _: seconds), raising=False)


def new_connection(router):
    address = f"127.0.0.1:{router.settings.rpc_port}"
    return grpc.aio.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)])


@asynccontextmanager
async def stalled(router, reading, count, method=INFERENCE + "Tokenize", connections=2):
    """Calls that have sent their headers and no message."""
    calls = []
    async with AsyncExitStack() as stack:
        channels = [
            await stack.enter_async_context(new_connection(router)) for _ in range(connections)
        ]
        for number in range(count):
            calls.append(channels[number % connections].stream_stream(method)())
            await until(lambda: len(reading) == len(calls))
        yield calls
    await until(lambda: not reading)


async def finish(call):
    await call.write(HI.SerializeToString())
    assert pb.TokenizeResponse.FromString(await call.read()).token_ids


async def test_four_million_empty_messages_are_refused_unparsed_also_many_at_once(router, parsed):
    generate = router.channel.unary_stream(INFERENCE + "Generate")
    raw = field(3, field(1) * 4_000_000)
    for code, _, words in await asyncio.gather(*(rpc_failure(generate(raw)) for _ in range(3))):
        assert (code, words) == (INVALID, "The request holds more than 300000 messages.")
    assert not parsed


@pytest.mark.parametrize(
    ("method", "raw", "words"),
    [
        ("Tokenize", field(2, field(1) * 2000), "1000 messages"),
        ("Embed", field(1) * 2000, "1000 messages"),
        ("Classify", field(1, field(4) * 2000), "1000 messages"),
        ("Generate", field(11, field(1) * 2000), "1000 messages"),
        ("Generate", field(4, field(15) * 2000), "1000 messages"),
        ("Generate", field(3, field(2, field(1, field(2, field(6, field(1) * 2000))))), "1000 mes"),
        ("Generate", field(3) * 2000, "1000 messages"),
        ("Generate", field(4, field(7) * 4000), "3000 values"),
        ("Detokenize", b"\x08\x01" * 4000, "3000 values"),
        ("Generate", field(2, field(1, b"\x81\x01" * 4000)), "3000 values"),
        ("Generate", field(3, field(1, field(14))), "does not have"),
        ("Generate", b"\x0b\x0c", "does not have"),
        ("Generate", field(3, b"\x0a\x05") + field(6, b"abcdef"), "not a valid protobuf"),
        ("Generate", b"\x0a", "not a valid protobuf"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_no_kind_of_field_escapes_the_count(router, parsed, monkeypatch, method, raw, words):
    monkeypatch.setattr(grpc_scan, "MAX_NESTED_MESSAGES", 1000)
    monkeypatch.setattr(grpc_scan, "MAX_VALUES", 3000)
    code, _, details = await rpc_failure(router.channel.unary_stream(INFERENCE + method)(raw))
    assert code is INVALID and words in details
    assert not parsed


async def test_every_rpc_passes_the_gate(router, parsed):
    services = [
        *pb.DESCRIPTOR.services_by_name.values(),
        admin_pb2.DESCRIPTOR.services_by_name["Admin"],
    ]
    for service in services:
        for method in service.methods:
            call = router.channel.unary_stream(f"/{service.full_name}/{method.name}")
            assert "does not have" in (await rpc_failure(call(b"\xf8\x7f\x01")))[2]
    assert not parsed


async def test_the_scan_takes_every_field_that_protobuf_writes():
    """With a type that it does not know, such as fixed32, a new field would be refused."""
    kinds = descriptor_pb2.FieldDescriptorProto
    samples = {kinds.TYPE_STRING: "a", kinds.TYPE_BYTES: b"a", kinds.TYPE_BOOL: True}
    for module in (pb, admin_pb2):
        for name, described in module.DESCRIPTOR.message_types_by_name.items():
            for each in (each for each in described.fields if not each.message_type):
                value = samples.get(each.type, 1)
                message = getattr(module, name)(
                    **{each.name: [value] if each.is_repeated else value}
                )
                assert grpc_scan.scan_message(message.SerializeToString(), described).bytes > 0


async def test_the_longest_chat_and_unpacked_ids_are_still_taken(router, oracle):
    call = {"id": "a", "name": "f", "arguments_json": "{}"}
    turn = {"role": "assistant", "content": "Hi", "name": "n", "tool_calls": [call]}
    longest = pb.TokenizeRequest(chat={"messages": [turn] * 10_000})
    assert grpc_scan.scan_message(longest.SerializeToString(), longest.DESCRIPTOR)
    reply = await router.channel.unary_unary(INFERENCE + "Detokenize")(b"\x08\x64" * 2000)
    assert pb.DetokenizeResponse.FromString(reply).text == oracle.decode([100] * 2000)


async def test_text_that_is_no_utf8_and_a_call_without_a_message_are_the_callers_fault(router):
    tokenize = router.channel.stream_stream(INFERENCE + "Tokenize")
    for messages, words in (
        ([field(1, b"\xff")], "not a valid protobuf"),
        ([], "without a request"),
    ):
        code, _, details = await rpc_failure(tokenize(iter(messages)))
        assert code is INVALID and words in details


async def test_health_and_reflection_take_only_small_messages(router, parsed):
    health = health_pb2_grpc.HealthStub(router.channel)
    reflect = reflection_pb2_grpc.ServerReflectionStub(router.channel).ServerReflectionInfo
    large = health_pb2.HealthCheckRequest(service="x" * 5000)
    asked = reflection_pb2.ServerReflectionRequest(list_services="x" * 5000)
    for call in (health.Check(large), health.Watch(large), reflect(iter([asked]))):
        code, _, words = await rpc_failure(call)
        assert code is EXHAUSTED and "at most 4096 bytes" in words
    assert not parsed
    asked.list_services = ""
    assert len([reply async for reply in reflect(iter([asked] * 2))]) == 2
    watch = health.Watch(health_pb2.HealthCheckRequest())
    assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
    watch.cancel()


async def test_a_message_stays_with_its_sender_until_a_read_slot_is_free(
    router, reading, monkeypatch
):
    set_patience(monkeypatch, 60)
    tokenize = router.channel.stream_stream(INFERENCE + "Tokenize")
    large = field(9, bytes(2**20))

    async with stalled(router, reading, READS_AT_ONCE) as calls:
        waiting = tokenize()
        sending = asyncio.create_task(waiting.write(large))
        await until(lambda: len(reading) > READS_AT_ONCE)
        for _ in range(20):  # round trips on the same connection, with reads of their own
            await router.channel.unary_unary(HEALTH)(b"")
        assert not sending.done()
        calls[0].cancel()
        assert "does not have" in (await rpc_failure(waiting))[2]
        await asyncio.wait([sending])


async def test_stalled_senders_make_way_but_the_oldest_may_finish(router, reading, monkeypatch):
    set_patience(monkeypatch, 0)
    async with stalled(router, reading, READS_AT_ONCE) as calls:
        assert (await InferenceStub(router.channel).Tokenize(HI)).token_ids
        assert (await rpc_failure(calls[READS_AT_ONCE // 2]))[0] is EXHAUSTED
        await finish(calls[0])
        await finish(calls[-1])


async def test_a_message_that_never_comes_ends_its_call_and_logs_no_error(
    router, monkeypatch, caplog
):
    monkeypatch.setattr(grpc_reads, "MAX_UPLOAD_SECONDS", 0.05)
    tokenize = router.channel.stream_stream(INFERENCE + "Tokenize")
    assert (await rpc_failure(tokenize()))[0] is grpc.StatusCode.DEADLINE_EXCEEDED
    await until(lambda: all("_receive" not in repr(task) for task in asyncio.all_tasks()))
    await InferenceStub(router.channel).GetModelInfo(pb.GetModelInfoRequest())
    gc.collect()
    assert not caplog.records


async def test_one_clients_slow_uploads_all_finish_and_hold_up_nobody(router, reading, monkeypatch):
    set_patience(monkeypatch, 0)
    async with stalled(router, reading, 2 * READS_AT_ONCE, connections=1) as calls:
        assert (await InferenceStub(router.channel).Tokenize(HI, timeout=20)).token_ids
        await asyncio.gather(*map(finish, calls))


async def test_callers_with_no_key_take_no_read_slots_from_the_others(router, reading, monkeypatch):
    set_patience(monkeypatch, 60)
    async with stalled(router, reading, READS_AT_ONCE + 1, HEALTH):
        assert (await InferenceStub(router.channel).Tokenize(HI, timeout=20)).token_ids


async def test_idle_reflection_streams_keep_no_probe_on_their_connection_out(router, reading):
    reflect = reflection_pb2_grpc.ServerReflectionStub(router.channel).ServerReflectionInfo
    streams = [reflect() for _ in range(grpc_gate.STANDARD_READS_AT_ONCE)]
    await until(lambda: len(reading) == len(streams))
    assert await router.channel.unary_unary(HEALTH)(b"", timeout=20)
    for stream in streams:
        stream.cancel()
    await until(lambda: not reading)


async def test_only_so_many_calls_wait_and_not_for_ever(router, reading, monkeypatch):
    set_patience(monkeypatch, 60)
    monkeypatch.setattr(grpc_reads, "MAX_WAITING_CALLS", 1)
    tokenize = router.channel.stream_stream(INFERENCE + "Tokenize")
    async with stalled(router, reading, READS_AT_ONCE + 1) as calls:
        newest = tokenize()
        assert (await rpc_failure(calls[-1]))[0] is EXHAUSTED
        newest.cancel()
    async with stalled(router, reading, READS_AT_ONCE):
        monkeypatch.setattr(grpc_reads, "MAX_WAIT_SECONDS", 0.05)
        assert (await rpc_failure(tokenize()))[0] is EXHAUSTED
