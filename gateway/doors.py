"""Which keys open which of the gateway's routes."""

import logging

from pdmesh.config.settings import GatewaySettings
from pdmesh.config.values import split_keys
from pdmesh.errors import Code, RequestError, StartupError
from pdmesh.rpc.addresses import is_loopback
from pdmesh.rpc.guard import Lock
from pdmesh.rpc.tls import Tls

log = logging.getLogger(__name__)

REFUSAL = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`"


class Doors:
    def __init__(self, settings: GatewaySettings) -> None:
        keys, admin_keys = split_keys(settings.api_key), split_keys(settings.admin_api_key)
        if set(keys) & set(admin_keys):
            raise StartupError("--api-key and --admin-api-key must have no key in common")
        self.api = Lock(keys + admin_keys if keys else (), REFUSAL)
        self._admin = Lock(admin_keys)
        self.tls = Tls.read(tls_cert=settings.tls_cert, tls_key=settings.tls_key)

    def warn_if_exposed(self, host: str) -> None:
        if is_loopback(host):
            return
        if not self.api.keys:
            log.warning("whoever reaches %s can use this gateway; set PDMESH_API_KEY", host)
        elif not self.tls:
            log.warning("API keys and prompts cross the network unencrypted; see --tls-cert")

    def check_client(self, authorization: str | None) -> None:
        if not self.api.opens_to(authorization):
            raise RequestError(Code.UNAUTHENTICATED, REFUSAL)

    def check_admin(self, authorization: str | None) -> None:
        self.check_client(authorization)
        if self.api.keys and not self._admin.keys:
            raise RequestError(Code.FORBIDDEN, "admin routes are closed; see --admin-api-key")
        if not self._admin.opens_to(authorization):
            code = Code.FORBIDDEN if self.api.keys else Code.UNAUTHENTICATED
            raise RequestError(code, "this route needs the admin key (PDMESH_ADMIN_API_KEY)")
