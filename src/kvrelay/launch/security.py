"""The cluster token and TLS settings of the services that one launcher starts."""

import dataclasses
import http.client
import secrets
import ssl

from kvrelay.config.settings import AccessSettings, SecuritySettings
from kvrelay.rpc.tls import public_tls, service_tls


def local_security(
    given: SecuritySettings, access: AccessSettings, *, spans_hosts: bool
) -> SecuritySettings:
    public_tls(given, access)  # a bad file is reported before anything starts
    tls = service_tls(given)
    if tls:
        # Workers are at IP addresses, which the certificate that they all share need not name.
        given = dataclasses.replace(given, tls_server_name=given.tls_server_name or tls.own_name)
    # Or any program on this machine could bypass the router's keys by calling a worker.
    has_auth = access.api_key or access.admin_api_key or tls
    if given.cluster_token is None and (has_auth or spans_hosts):
        given = dataclasses.replace(given, cluster_token=secrets.token_urlsafe(32))
    return given


def connect_to_own_router(
    host: str, port: int, security: SecuritySettings, timeout: float
) -> http.client.HTTPConnection:
    """For a probe, which sends no secret and so need not check who answers."""
    tls = service_tls(security)
    if tls is None or not security.has_public_tls:
        return http.client.HTTPConnection(host, port, timeout)
    context = tls.identity.context(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return http.client.HTTPSConnection(host, port, timeout=timeout, context=context)
