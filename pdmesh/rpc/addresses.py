"""Chooses and checks the address that a process advertises to the rest of the mesh."""

import ipaddress
import socket

import psutil

from pdmesh.config.settings import ServingSettings, WorkerSettings
from pdmesh.config.values import join_address, split_address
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


def address_facing(host: str, port: int = 1) -> str:
    """Returns this machine's address on the route to that host, or raises OSError."""
    if (address := _resolve(host)) is None:
        raise OSError("the name doesn't resolve")
    with _datagram_socket(address) as probe:
        probe.connect((str(address), port))  # This picks a route, and sends nothing.
        return str(probe.getsockname()[0])


def _first_contact(settings: ServingSettings) -> tuple[str, str, int]:
    """Returns the name, host and port of what this process dials in order to join the mesh."""
    if isinstance(settings, WorkerSettings) and settings.node_rank:
        return "the first node", *settings.first_node
    return "the bootstrap", *split_address(settings.bootstrap)


def advertised_host(settings: ServingSettings) -> str:
    """A process that listens on a wildcard advertises the address that faces its first contact."""
    if settings.advertise_host:
        return settings.advertise_host
    if not is_wildcard(settings.host):
        return settings.host
    name, host, port = _first_contact(settings)
    try:
        return address_facing(host, port)
    except OSError as error:
        raise StartupError(
            f"can't tell which address faces {name} at {join_address(host, port)} ({error}); "
            "set --advertise-host"
        ) from None


def check_reachable(advertised: str, settings: ServingSettings) -> None:
    """Refuses a worker address that the rest of a mesh on other hosts couldn't dial."""
    name, host, port = _first_contact(settings)
    if is_this_machine(host):
        return
    address = _resolve(advertised)
    if address is not None and (address.is_loopback or address.is_unspecified):
        raise StartupError(
            f"{name} at {join_address(host, port)} is on another host, where {advertised} doesn't "
            "reach this worker; set --host or --advertise-host to this machine's address"
        )
    if is_loopback(settings.host):
        raise StartupError(
            f"this worker advertises {advertised} and listens only on {settings.host}; set --host"
        )
