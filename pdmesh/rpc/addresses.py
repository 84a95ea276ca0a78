"""Chooses and checks the address that a process advertises to the rest of the mesh."""

import ipaddress
import socket

import psutil

from pdmesh.config.settings import ServingSettings
from pdmesh.config.values import split_address
from pdmesh.errors import StartupError

IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address


def _resolve(host: str) -> IpAddress | None:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0])
    except (OSError, UnicodeError):
        return None  # The name may resolve later, or only on other hosts.


def _datagram_socket(address: IpAddress) -> socket.socket:
    family = socket.AF_INET if address.version == 4 else socket.AF_INET6
    return socket.socket(family, socket.SOCK_DGRAM)


def is_this_machine(host: str) -> bool:
    if (address := _resolve(host)) is None:
        return False
    try:
        with _datagram_socket(address) as probe:
            probe.bind((str(address), 0))
    except OSError:
        return False
    return True


def is_wildcard(host: str) -> bool:
    return (address := _resolve(host)) is not None and address.is_unspecified


def is_loopback(host: str) -> bool:
    return (address := _resolve(host)) is not None and address.is_loopback


def interface_of(host: str) -> str | None:
    """Returns the network interface that has this address, or None for a wildcard."""
    address = str(socket.getaddrinfo(host, None)[0][4][0])
    if ipaddress.ip_address(address).is_loopback:
        return "lo"
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None


def advertised_host(settings: ServingSettings) -> str:
    """A process that listens on a wildcard advertises the address that faces the bootstrap."""
    if settings.advertise_host:
        return settings.advertise_host
    if not is_wildcard(settings.host):
        return settings.host
    host, port = split_address(settings.bootstrap)
    try:
        if (bootstrap := _resolve(host)) is None:
            raise OSError("the name doesn't resolve")
        with _datagram_socket(bootstrap) as probe:
            probe.connect((str(bootstrap), port))  # This picks a route, and sends nothing.
            return str(probe.getsockname()[0])
    except OSError as error:
        raise StartupError(
            f"can't tell which address faces the bootstrap at {settings.bootstrap} ({error}); "
            "set --advertise-host"
        ) from None


def check_reachable(advertised: str, settings: ServingSettings) -> None:
    """Refuses a worker address that the rest of a mesh on other hosts couldn't dial."""
    if is_this_machine(split_address(settings.bootstrap)[0]):
        return
    address = _resolve(advertised)
    if address is not None and (address.is_loopback or address.is_unspecified):
        raise StartupError(
            f"the bootstrap at {settings.bootstrap} is on another host, where {advertised} doesn't "
            "reach this worker; set --host or --advertise-host to this machine's address"
        )
    if is_loopback(settings.host):
        raise StartupError(
            f"this worker advertises {advertised} and listens only on {settings.host}; set --host"
        )
