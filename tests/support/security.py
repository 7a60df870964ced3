"""Certificates, security settings for services in this process, and every RPC there is."""

import contextlib
import importlib
import os
import pkgutil
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import grpc
import trustme

import kvrelay.v1
from kvrelay.config.settings import environment_with
from kvrelay.security.bearer import bearer_metadata

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@dataclass(frozen=True)
class Files:
    tls_cert: str
    tls_key: str
    tls_ca: str


class Authority:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self._ca, self._folder = trustme.CA(), folder
        self.path = str(folder / "ca.pem")
        self._ca.cert_pem.write_to_path(self.path)

    def issue(self, name, **options) -> Files:
        cert, key = (str(self._folder / f"{name}.{kind}") for kind in ("crt", "key"))
        issued = self._ca.issue_cert(name, **options)
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return Files(cert, key, self.path)


@contextlib.contextmanager
def handing_over(*groups):
    """Servers and channels that are made inside the block get these settings."""
    with mock.patch.dict(os.environ, environment_with(*groups)):
        yield


def every_method():
    """The path of each method of each service in protos/."""
    names = [each.name for each in pkgutil.iter_modules(kvrelay.v1.__path__)]
    files = [importlib.import_module(f"kvrelay.v1.{name}") for name in names if name[-4:] == "_pb2"]
    services = [each for file in files for each in file.DESCRIPTOR.services_by_name.values()]
    return [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]


async def status_of(channel, method, secret=None, message=b"\xff"):
    """How a call ends. The default message is malformed, so an admitted call does nothing."""
    call = channel.unary_stream(method)(message, metadata=bearer_metadata(secret), timeout=30)
    with contextlib.suppress(grpc.aio.AioRpcError):
        async for _ in call:
            pass
    return await call.code()
