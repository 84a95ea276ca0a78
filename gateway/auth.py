"""Checks the API keys of clients and of operators, and holds the gateway's TLS certificate."""

import logging

from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import split_keys
from pdmesh.errors import Code, RequestError, StartupError
from pdmesh.rpc.addresses import is_loopback
from pdmesh.rpc.auth import ApiKeys
from pdmesh.rpc.tls import Tls

from .http.cors import ANY_ORIGIN, parse_origins

log = logging.getLogger(__name__)

REFUSAL = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


class GatewayAuth:
    def __init__(self, settings: GatewaySettings) -> None:
        keys = split_keys(settings.api_key)
        admin_keys = split_keys(settings.admin_api_key)
        if set(keys) & set(admin_keys):
            raise StartupError("--api-key and --admin-api-key must have no key in common")
        # An admin key also works as a client key. Without client keys, the client APIs are open.
        self.client_keys = ApiKeys(keys + admin_keys if keys else (), REFUSAL)
        self._admin_keys = ApiKeys(admin_keys)
        self.tls = Tls.read(tls_cert=settings.tls_cert, tls_key=settings.tls_key)
        self._allows_any_origin = ANY_ORIGIN in parse_origins(settings.cors_origins)
        self._is_on_loopback = is_loopback(settings.host)

    def warn_if_exposed(self, host: str) -> None:
        if self._allows_any_origin and not self.client_keys.keys:
            log.warning("any web page can use this gateway; set PDMESH_API_KEY, or name origins")
        if is_loopback(host):
            return
        if not self.client_keys.keys:
            log.warning("whoever reaches %s can use this gateway; set PDMESH_API_KEY", host)
        elif not self.tls:
            log.warning("API keys and prompts cross the network unencrypted; see --tls-cert")

    def check_client(self, authorization: str | bytes | None) -> str:
        """Returns the client's tenant, which is the same on all gateways with the same keys."""
        tenant = self.client_keys.tenant(authorization)
        if tenant is None:
            raise RequestError(Code.UNAUTHENTICATED, REFUSAL)
        return tenant

    def describe_access(self, authorization: str | None) -> dict[str, str]:
        """Says of each kind of route whether it is `open`, `granted`, `locked` or `closed`."""
        is_closed = bool(self.client_keys.keys) and not self._admin_keys.keys
        return {
            "client": _access(self.client_keys, authorization),
            "admin": "closed" if is_closed else _access(self._admin_keys, authorization),
        }

    def check_admin(self, authorization: str | bytes | None) -> None:
        self.check_client(authorization)
        if self.client_keys.keys and not self._admin_keys.keys:
            raise RequestError(Code.FORBIDDEN, "admin routes are closed; see --admin-api-key")
        if not self._admin_keys.accepts(authorization):
            code = Code.FORBIDDEN if self.client_keys.keys else Code.UNAUTHENTICATED
            raise RequestError(code, "this route needs the admin key (PDMESH_ADMIN_API_KEY)")

    def check_operator(self, authorization: str | bytes | None, is_browser: bool = False) -> None:
        """Without an admin key, only this host's programs may change the mesh, and no web page."""
        self.check_admin(authorization)
        if not self._admin_keys.keys and (is_browser or not self._is_on_loopback):
            source = (
                "from a web page" if is_browser else "on a gateway that listens beyond loopback"
            )
            raise RequestError(Code.FORBIDDEN, f"a change {source} needs --admin-api-key")


def _access(keys: ApiKeys, authorization: str | None) -> str:
    if not keys.keys:
        return "open"
    return "granted" if keys.accepts(authorization) else "locked"
