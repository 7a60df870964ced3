"""Reading from a real gRPC call, while the reader is cancelled."""

import asyncio

import grpc

from kvrelay.rpc.channels import open_channel, read_response


async def refuse(requests, context):
    await context.abort(grpc.StatusCode.NOT_FOUND, "no such ticket")


async def test_a_cancelled_reader_never_sees_the_calls_error_instead():
    server = grpc.aio.server()
    handlers = {"Lease": grpc.stream_stream_rpc_method_handler(refuse)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with open_channel(f"127.0.0.1:{port}") as channel:
        await channel.channel_ready()
        for turns in list(range(60)) * 5:  # the cancellation falls at every point of the call
            reading = asyncio.create_task(read_response(channel.stream_stream("/test/Lease")()))
            for _ in range(turns):
                await asyncio.sleep(0)
            was_running = reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)
            assert reading.cancelled() == was_running
    await server.stop(None)
