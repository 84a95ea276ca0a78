"""Certificates, read and checked at start-up."""

import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from pdmesh.config.settings import flag
from pdmesh.errors import StartupError


@dataclass(frozen=True)
class Tls:
    certificate: bytes
    key: bytes = field(repr=False)
    authority: bytes | None = None
    """With one, both ends must show a certificate that it signed."""

    @classmethod
    def read(cls, **paths: str | None) -> Self | None:
        """`paths` are the settings for the fields above, in order. Give all of them, or none."""
        given = {flag(name): path for name, path in paths.items() if path}
        if not given:
            return None
        if missing := [flag(name) for name, path in paths.items() if not path]:
            raise StartupError(f"{next(iter(given))} also needs {' and '.join(missing)}")
        contents = []
        for name, path in given.items():
            try:
                contents.append(Path(path).read_bytes())
            except OSError as error:
                raise StartupError(f"can't read {name} {path}: {error.strerror}") from None
        names, files = list(given), list(given.values())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(files[0], files[1], password="")
        except ssl.SSLError:
            raise StartupError(
                f"{names[0]} and {names[1]} are not a PEM certificate and its unencrypted key"
            ) from None
        try:
            for path in files[2:]:
                context.load_verify_locations(path)
        except ssl.SSLError:
            raise StartupError(f"{names[2]} holds no PEM certificate") from None
        return cls(*contents)

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.authority, self.authority is not None
        )

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)
