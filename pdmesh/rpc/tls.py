"""Reads and checks TLS certificates at start-up."""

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
    """With a certificate authority, both ends must show a certificate that it has signed."""

    @classmethod
    def read(cls, **paths: str | None) -> Self | None:
        """`paths` are the settings for this class's fields, in order. All are set, or none is."""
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
        _check_pem_files(given)
        return cls(*contents)

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.certificate)], self.authority, self.authority is not None
        )

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)


def _check_pem_files(paths_by_flag: dict[str, str]) -> None:
    """Has the ssl module load the files, since gRPC wouldn't say which of them is at fault."""
    certificate_flag, key_flag, *authority_flags = paths_by_flag
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(
            paths_by_flag[certificate_flag], paths_by_flag[key_flag], password=""
        )
    except ssl.SSLError:
        raise StartupError(
            f"{certificate_flag} and {key_flag} are not a PEM certificate and its unencrypted key"
        ) from None
    for authority_flag in authority_flags:
        try:
            context.load_verify_locations(paths_by_flag[authority_flag])
        except ssl.SSLError:
            raise StartupError(f"{authority_flag} holds no PEM certificate") from None
