"""Hosts and ports."""

import errno
import ipaddress
import socket

from kvrelay.errors import SetupError


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bind_port(host: str, port: int, flag: str = "--port", shared: bool = False) -> socket.socket:
    """A socket bound to the port and not yet listening, or a `SetupError` that names `flag`.

    A `shared` port is one that `reserve_shared_port` holds. The kernel balances its connections.
    """
    bound = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if shared:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            problem = _in_use(port, flag)
        else:
            where = join_address(host, port)
            problem = f"Cannot listen on {where} ({error.strerror}): check --host and {flag}."
        raise SetupError(problem) from error
    return bound


def reserve_shared_port(host: str, port: int, flag: str) -> socket.socket:
    """Holds a free port for processes that will share it, and takes no connection itself.

    To any other server the port is in use, even while none of those processes listens.
    """
    reserved = bind_port(host, port, flag)
    try:
        reserved.listen()  # or the kernel would go on letting in whoever sets SO_REUSEADDR
    except OSError as error:
        reserved.close()
        raise SetupError(_in_use(port, flag)) from error
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    reserved.shutdown(socket.SHUT_RD)  # it stops listening, and stays bound
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return reserved


def _in_use(port: int, flag: str) -> str:
    return f"Port {port} is in use: stop what listens there, or choose another {flag}."
