"""The cluster token and TLS, by which the mesh's processes authenticate each other."""

from dataclasses import dataclass, field
from typing import Any, Self, cast

import grpc

from pdmesh.config.settings import ClusterSettings
from pdmesh.config.values import split_address
from pdmesh.rpc import token_file
from pdmesh.rpc.addresses import is_this_machine
from pdmesh.rpc.auth import ApiKeys
from pdmesh.rpc.channel import ClusterChannel
from pdmesh.rpc.options import CHANNEL_OPTIONS, DEFAULT_HEARTBEAT, Heartbeat, Options, last_wins
from pdmesh.rpc.tls import Tls

REFUSAL = "the cluster token is missing or wrong; give every process the same PDMESH_CLUSTER_TOKEN"


@dataclass(frozen=True)
class ClusterCredentials:
    token: str = field(default="", repr=False)
    tls: Tls | None = None
    tls_name: str = ""

    @classmethod
    def of(cls, settings: ClusterSettings, bootstrap: str | None = None) -> Self:
        """If no token is set, uses the one that this user's `pdmesh up` left for `bootstrap`."""
        token = settings.cluster_token.get_secret_value() if settings.cluster_token else ""
        if bootstrap and not token:
            host, port = split_address(bootstrap)
            token = token_file.read(port) if is_this_machine(host) else ""
        tls = Tls.read(
            cluster_tls_cert=settings.cluster_tls_cert,
            cluster_tls_key=settings.cluster_tls_key,
            cluster_tls_ca=settings.cluster_tls_ca,
        )
        return cls(token, tls, settings.cluster_tls_name)

    @property
    def is_open(self) -> bool:
        """Whether anyone may call, since there is neither a token nor TLS."""
        return not (self.token or self.tls)

    @property
    def api_keys(self) -> ApiKeys:
        return ApiKeys((self.token,) if self.token else (), REFUSAL)

    def channel(
        self,
        address: str,
        heartbeat: Heartbeat = DEFAULT_HEARTBEAT,
        options: Options | None = None,
    ) -> grpc.aio.Channel:
        """`options` win over the usual ones, and over the heartbeat's."""
        own_options = [*heartbeat.options, *(options or [])]
        return cast(grpc.aio.Channel, self._dial(grpc.aio, address, own_options))

    def blocking_channel(self, address: str) -> grpc.Channel:
        return cast(grpc.Channel, self._dial(grpc, address, DEFAULT_HEARTBEAT.options))

    def _dial(self, api: Any, address: str, own_options: Options) -> object:
        """`api` is the module grpc or grpc.aio."""
        target = f"dns:///{address}"  # So a peer's address can't pick a scheme such as unix:.
        options = last_wins([*CHANNEL_OPTIONS, *own_options])
        if self.tls:
            options.append(("grpc.ssl_target_name_override", self.tls_name))
            channel = api.secure_channel(target, self.tls.for_client(), options)
        else:
            channel = api.insecure_channel(target, options)
        return ClusterChannel(channel, self.token)
