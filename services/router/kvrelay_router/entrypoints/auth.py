"""Which key a call needs, over HTTP or gRPC."""

import enum
import logging

from kvrelay.config.settings import AccessSettings, SecuritySettings
from kvrelay.core.addresses import is_loopback
from kvrelay.errors import Unauthorized
from kvrelay.security.bearer import KeyRing, fingerprint
from kvrelay_router.core.request import current_tenant, has_admin_key

log = logging.getLogger(__name__)

# Any other method is an admin's.
_USER_METHODS = frozenset(
    {
        "/kvrelay.v1.Inference/Generate",
        "/kvrelay.v1.Inference/Embed",
        "/kvrelay.v1.Inference/Classify",
        "/kvrelay.v1.Inference/Rerank",
        "/kvrelay.v1.Inference/Tokenize",
        "/kvrelay.v1.Inference/Detokenize",
        "/kvrelay.v1.Inference/Abort",
        "/kvrelay.v1.Inference/GetModelInfo",
        "/kvrelay.v1.Inference/GetServerInfo",
        "/kvrelay.v1.Admin/ListWorkers",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
        # Not served. Clients ask for it first, and go on only if it is UNIMPLEMENTED.
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
    }
)


class Level(enum.Enum):
    METRICS = enum.auto()
    USER = enum.auto()
    ADMIN = enum.auto()


class Access:
    def __init__(self, host: str, keys: AccessSettings, security: SecuritySettings) -> None:
        self._host = host
        self._is_encrypted = security.has_public_tls
        self._users = KeyRing(keys.api_key or ())
        self._admins = KeyRing([keys.admin_api_key])
        self._scrapers = KeyRing([security.metrics_key])

    @property
    def admins_need_no_key(self) -> bool:
        return not (self._admins or self._users)

    def admit(self, level: Level, key: str) -> None:
        """Names the current task's tenant, or raises `Unauthorized`."""
        is_admin = key in self._admins
        is_known = is_admin or key in self._users
        if level is Level.ADMIN and self._admins:
            if not is_admin:
                raise Unauthorized("This call needs the admin key as a bearer token.")
        elif level is Level.METRICS and self._scrapers:
            if not (is_known or key in self._scrapers):
                raise Unauthorized("This call needs the metrics key as a bearer token.")
        elif self._users and not is_known:
            raise Unauthorized(
                "The API key is not valid." if key else "Send an API key as a bearer token."
            )
        elif level is Level.ADMIN and not is_loopback(self._host):
            raise Unauthorized(
                "Admin calls work only while the router listens on loopback, "
                "unless it has an --admin-api-key."
            )
        current_tenant.set(fingerprint(key) if self._users and is_known else "")
        has_admin_key.set(is_admin)

    def admit_rpc(self, method: str, key: str) -> None:
        self.admit(Level.USER if method in _USER_METHODS else Level.ADMIN, key)

    def warn_if_exposed(self) -> None:
        if is_loopback(self._host):
            return
        if not self._users:
            log.warning(
                "NO API KEY: anyone who can reach %s can use this server. Set --api-key.",
                self._host or "this host",
            )
        if not (self.admins_need_no_key or self._is_encrypted):
            log.warning(
                "Keys and prompts cross the network unencrypted on their way to this router. "
                "Set --tls-cert, without --tls-internal-only."
            )
