"""PEM files as Windows saves them."""

import asyncio
import codecs
from pathlib import Path

import grpc

from kvrelay.security.certificates import read_certificates, read_identity
from tests.support.security import Authority


async def test_marked_files_and_a_bundle_of_them_give_a_mutual_handshake(tmp_path):
    files = Authority(tmp_path / "own").issue("a.example")
    other, bundle = Path(Authority(tmp_path / "other").path), tmp_path / "bundle.pem"
    for path in map(Path, (files.tls_cert, files.tls_key, files.tls_ca, other)):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    bundle.write_bytes(b"".join(map(Path.read_bytes, (other, Path(files.tls_ca)))))
    trusted = read_certificates("--tls-ca", str(bundle))
    own = read_identity(files.tls_cert, files.tls_key, ("--tls-cert", "--tls-key"))

    server = grpc.aio.server()
    port = server.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([(own.key, own.chain)], trusted, True)
    )
    await server.start()
    credentials = grpc.ssl_channel_credentials(trusted, own.key, own.chain)
    options = [("grpc.ssl_target_name_override", "a.example")]
    try:
        async with grpc.aio.secure_channel(f"127.0.0.1:{port}", credentials, options) as channel:
            await asyncio.wait_for(channel.channel_ready(), 30)
            assert channel.get_state() is grpc.ChannelConnectivity.READY
    finally:
        await server.stop(None)
