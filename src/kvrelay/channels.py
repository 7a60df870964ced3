"""gRPC channels between the processes of a cluster."""

import grpc

MAX_MESSAGE_BYTES = 64 << 20


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(
        address,
        options=[
            ("grpc.enable_http_proxy", 0),
            ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
            # Channels otherwise share connections, and with them the back-off from a dead peer.
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 250),
        ],
    )
