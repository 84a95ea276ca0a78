"""The cluster token and TLS, by which the mesh's processes authenticate each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import grpc

from pdmesh.config.settings import ClusterSettings
from pdmesh.config.values import split_address
from pdmesh.rpc import token_file
from pdmesh.rpc.addresses import is_this_machine
from pdmesh.rpc.auth import ApiKeys
from pdmesh.rpc.options import CHANNEL_OPTIONS, DEFAULT_HEARTBEAT, Heartbeat, Options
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

    def channel(self, address: str, heartbeat: Heartbeat = DEFAULT_HEARTBEAT) -> grpc.aio.Channel:
        return cast(grpc.aio.Channel, self._dial(grpc.aio, address, heartbeat))

    def blocking_channel(self, address: str) -> grpc.Channel:
        return cast(grpc.Channel, self._dial(grpc, address, DEFAULT_HEARTBEAT))

    def _dial(self, api: Any, address: str, heartbeat: Heartbeat) -> object:
        """`api` is the module grpc or grpc.aio."""
        target = f"dns:///{address}"  # So a peer's address can't pick a scheme such as unix:.
        options: Options = [*CHANNEL_OPTIONS, *heartbeat.options]
        if self.tls:
            options.append(("grpc.ssl_target_name_override", self.tls_name))
            channel = api.secure_channel(target, self.tls.for_client(), options)
        else:
            channel = api.insecure_channel(target, options)
        return _TokenChannel(channel, self.token) if self.token else channel


class _TokenChannel:
    """A channel whose calls carry the token.

    gRPC's call credentials need TLS, and its interceptors add a cost to every message.
    """

    def __init__(self, channel: Any, token: str) -> None:
        self._channel = channel
        self._header = "authorization", f"Bearer {token}"
        self.close = channel.close

    def _with_token(self, start_call: Callable[..., object]) -> Callable[..., object]:
        def call(*request: object, metadata: Sequence[object] = (), **options: object) -> object:
            return start_call(*request, metadata=(*metadata, self._header), **options)

        return call

    def unary_unary(self, method: str, **codecs: object) -> object:
        return self._with_token(self._channel.unary_unary(method, **codecs))

    def unary_stream(self, method: str, **codecs: object) -> object:
        return self._with_token(self._channel.unary_stream(method, **codecs))

    def stream_stream(self, method: str, **codecs: object) -> object:
        return self._with_token(self._channel.stream_stream(method, **codecs))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
