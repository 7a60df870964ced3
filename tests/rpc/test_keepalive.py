"""A gRPC port answers clients' keepalive pings, and drops a flood of them."""

import asyncio

from tests.rpc.test_service_ports import HTTP2_GREETING, connection_to, public_port

PING, GOAWAY, ACK = 6, 7, 1
PING_FRAME = bytes.fromhex("000008060000000000") + b"kvrelay!"


async def answered_pings(count, interval):
    """Pings on a connection with no call, until the server says to go away."""
    async with (
        public_port() as (server, _),
        connection_to(server.port, HTTP2_GREETING) as (reader, writer),
    ):
        for answered in range(count):
            writer.write(PING_FRAME)
            kind = flags = None
            while (kind, flags) != (PING, ACK):
                header = await reader.readexactly(9)
                await reader.readexactly(int.from_bytes(header[:3]))
                kind, flags = header[3:5]
                if kind == GOAWAY:
                    return answered
            await asyncio.sleep(interval)
    return count


async def test_keepalive_pings_are_answered():
    assert await answered_pings(6, interval=0.6) == 6


async def test_a_flood_of_pings_is_dropped():
    assert await answered_pings(50, interval=0) < 50
