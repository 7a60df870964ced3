"""How a client reaches a router: its keys, its TLS and its channel."""

import os
from typing import Any, TypedDict

import grpc

from kvrelay.errors import SetupError
from kvrelay.security.bearer import Metadata, bearer_metadata, check_secret
from kvrelay.security.certificates import read_certificates, read_identity

_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 1 << 30),  # a long prompt's logprobs are one message
    # A router that was down is retried within 500 ms, not after gRPC's usual two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]

_File = str | os.PathLike[str]


class Credentials(TypedDict, total=False):
    """Any of the `tls_` ones turns TLS on."""

    api_key: str | None  # default: KVRELAY_API_KEY
    admin_api_key: str | None  # default: KVRELAY_ADMIN_API_KEY
    tls: bool  # for a router whose certificate a public authority signed
    tls_ca: _File | None
    tls_server_name: str | None  # default: the host in the target
    tls_cert: _File | None  # the client's own, for a router with --tls-client-ca
    tls_key: _File | None


class Connection:
    def __init__(self, target: str, given: Credentials) -> None:
        if unknown := given.keys() - Credentials.__optional_keys__:
            raise TypeError(f"A client has no argument {min(unknown)}.")
        user = _key("api_key", given.get("api_key"))
        admin = _key("admin_api_key", given.get("admin_api_key"))
        self.user_metadata: Metadata = bearer_metadata(user or admin)
        self.admin_metadata: Metadata = bearer_metadata(admin or user)
        self._target = target
        self._tls = _tls(given)
        self._options = list(_CHANNEL_OPTIONS)
        if name := given.get("tls_server_name"):
            self._options.append(("grpc.ssl_target_name_override", name))

    def blocking_channel(self) -> grpc.Channel:
        if self._tls is None:
            return grpc.insecure_channel(self._target, self._options)
        return grpc.secure_channel(self._target, self._tls, self._options)

    def asyncio_channel(self) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(self._target, self._options)
        return grpc.aio.secure_channel(self._target, self._tls, self._options)


def _key(name: str, given: str | None) -> str | None:
    listed = os.environ.get(f"KVRELAY_{name.upper()}", "").split()  # a router's may hold several
    key = listed[0] if given is None and listed else given
    if key is not None:
        check_secret(name, key)
    return key


def _tls(given: Credentials) -> grpc.ChannelCredentials | None:
    ca, cert, key = given.get("tls_ca"), given.get("tls_cert"), given.get("tls_key")
    if not given.get("tls") and (ca, cert, key, given.get("tls_server_name")) == (None,) * 4:
        return None
    trusted = None if ca is None else read_certificates("tls_ca", os.fspath(ca))
    if cert is None and key is None:
        return grpc.ssl_channel_credentials(trusted)
    if cert is None or key is None:
        raise SetupError("tls_cert and tls_key go together: give both.")
    own = read_identity(os.fspath(cert), os.fspath(key), ("tls_cert", "tls_key"))
    return grpc.ssl_channel_credentials(trusted, own.key, own.chain)
