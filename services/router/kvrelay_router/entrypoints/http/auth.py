"""Checks every HTTP request's API key and origin, before any of its body is read.

A browser lets any site send requests to loopback or to a private network. Without a key, only
the headers that browsers add, and that pages cannot change, tell those from the operator's own.
"""

import base64
import ipaddress
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.core.addresses import is_loopback
from kvrelay.errors import Unauthorized
from kvrelay.security.bearer import bearer_of
from kvrelay.security.origins import ANY_ORIGIN, origin_of
from kvrelay_router.entrypoints.auth import Access, Level
from kvrelay_router.entrypoints.http.app import PROBE_PATHS, PROMPT_ROUTES, error_response_for

# A browser cannot be given a bearer token, so on these it asks for the key as a password.
_PAGE_PATHS = frozenset({"/docs", "/docs/oauth2-redirect", "/openapi.json"})
# Any other route is an admin's.
_USER_PATHS = {
    *_PAGE_PATHS,
    *PROMPT_ROUTES,
    "/v1/models",
    "/v1/tokenize",
    "/v1/detokenize",
    "/tokenize",
    "/detokenize",
    "/abort_request",
    "/health_generate",
    "/model_info",
    "/get_model_info",
    "/server_info",
    "/get_server_info",
    "/version",
    "/workers",
}
_USER_PREFIXES = {"GET": ("/v1/models/", "/v1/responses/"), "DELETE": ("/v1/responses/",)}

_BROWSER_HEADERS = ("origin", "referer", "sec-fetch-site")  # Node's fetch sends sec-fetch-mode
_NOT_BROWSERS = ("PowerShell/", "(compatible;")  # shells and monitors that also say Mozilla
_MAX_QUOTED_CHARACTERS = 100


def with_cors(app: ASGIApp, allowed_origins: Sequence[str]) -> ASGIApp:
    """Outermost, so that a preflight needs no key, and a listed page can read its refusals."""
    if not allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=["Retry-After", "X-Request-Id"],
    )


class OriginPolicy:
    def __init__(self, host: str, allowed_origins: Sequence[str]) -> None:
        self._allowed = frozenset(allowed_origins)
        listed_names = {urlsplit(origin).hostname for origin in allowed_origins}
        self._own_names = {"localhost", host.lower(), socket.gethostname().lower(), *listed_names}

    def check(self, scope: Scope) -> None:
        """Raises a 403 for a browser that calls on behalf of a site that is not listed."""
        headers = Headers(scope=scope)
        if not is_browser(headers) or ANY_ORIGIN in self._allowed:
            return
        page = _calling_page(headers)
        if page in self._allowed:
            return
        if _is_cross_origin(headers) and not _follows_link_to_docs(scope, headers):
            who = repr(page[:_MAX_QUOTED_CHARACTERS]) if page else "another site"
            raise HTTPException(
                403, f"A web page at {who} may not call this router: see --allowed-origins."
            )
        # A site that points its own name at the router (DNS rebinding) is no other origin.
        if not (self._is_own_name(_host_name(headers)) or _came_over_tls(scope, headers)):
            host = headers.get("host", "")[:_MAX_QUOTED_CHARACTERS]
            raise HTTPException(
                403,
                f"A browser may not call this router under the name {host!r}. If that name is "
                "yours, list its origin in --allowed-origins.",
            )

    def _is_own_name(self, name: str) -> bool:
        if name in self._own_names or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def is_browser(headers: Headers) -> bool:
    agent = headers.get("user-agent", "")
    if agent.startswith("Mozilla/") and not any(mark in agent for mark in _NOT_BROWSERS):
        return True
    return any(name in headers for name in _BROWSER_HEADERS)


def is_own_page_on_loopback(headers: Headers) -> bool:
    """Whether a browser calls from /docs or from its address bar, on the router's machine.

    It must say so: with none of these headers, the call may be for an <img> on any site.
    """
    names_its_origin = any(name in headers for name in _BROWSER_HEADERS)
    return names_its_origin and is_loopback(_host_name(headers)) and not _is_cross_origin(headers)


def _calling_page(headers: Headers) -> str | None:
    if "origin" in headers:
        return headers["origin"]
    return (origin_of(headers["referer"]) or "null") if "referer" in headers else None


def _is_cross_origin(headers: Headers) -> bool:
    # Unlike a comparison with Host, this holds behind a proxy that rewrites Host.
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    page, host = _calling_page(headers), headers.get("host", "")
    own_origins = (origin_of(f"http://{host}"), origin_of(f"https://{host}"))
    return page is not None and page not in own_origins


def _follows_link_to_docs(scope: Scope, headers: Headers) -> bool:
    is_whole_page = headers.get("sec-fetch-dest", "document") == "document"
    return scope["path"] == "/docs" and is_whole_page and "origin" not in headers


def _came_over_tls(scope: Scope, headers: Headers) -> bool:
    """Then the browser has checked the name against a certificate, which a rebinding site lacks.

    A page can forge X-Forwarded-Proto. But Sec-Fetch-Site is sent only over TLS or to loopback.
    """
    is_https = "https" in (scope["scheme"], headers.get("x-forwarded-proto"))
    return is_https and "sec-fetch-site" in headers


def _host_name(headers: Headers) -> str:
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


class HttpGuard:
    def __init__(self, app: Starlette, access: Access, origins: OriginPolicy | None) -> None:
        """`origins` is for a router without API keys. With them, a foreign page has no key."""
        self._app = app
        self._access = access
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._origins:
                self._origins.check(scope)
            if scope["path"] not in PROBE_PATHS:
                self._admit(scope)
        except HTTPException as error:
            await error_response_for(scope, error)(scope, receive, send)
        except Unauthorized as error:
            refusal = error_response_for(scope, error)
            scheme = "Basic" if scope["path"] in _PAGE_PATHS else "Bearer"
            refusal.headers["WWW-Authenticate"] = f'{scheme} realm="kvrelay"'
            await refusal(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> None:
        headers, level = Headers(scope=scope), self._level(scope)
        authorization = headers.get("authorization", "")
        key = bearer_of(authorization) or headers.get("x-api-key", "")  # Anthropic's clients
        # Nowhere else: a browser sends a password that it remembers on any site's behalf.
        if not key and scope["path"] in _PAGE_PATHS:
            key = _password_of(authorization)
        self._access.admit(level, key)
        is_keyless_admin = level is Level.ADMIN and self._access.admins_need_no_key
        if is_keyless_admin and is_browser(headers) and not is_own_page_on_loopback(headers):
            raise Unauthorized("A web page may make admin calls only with an --admin-api-key.")

    def _level(self, scope: Scope) -> Level:
        path = scope["path"]
        if path == "/metrics":
            return Level.METRICS
        if path in _USER_PATHS or path.startswith(_USER_PREFIXES.get(scope["method"], ())):
            return Level.USER
        is_routed = any(route.matches(scope)[0] is Match.FULL for route in self._app.routes)
        return Level.ADMIN if is_routed else Level.USER  # who then gets 404 or 405


def _password_of(authorization: str) -> str:
    scheme, _, encoded = authorization.partition(" ")
    try:
        pair = base64.b64decode(encoded).decode() if scheme.lower() == "basic" else ""
    except ValueError:
        return ""
    return pair.partition(":")[2]
