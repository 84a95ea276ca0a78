"""Simulated hosts on one switch: network namespaces on a bridge, with no route out."""

import contextlib
import subprocess

import psutil
import pytest

from tests.support.processes import PDMESH, Process

SWITCH = "10.78.0.1"
# UCX finds interfaces in /sys, which shows the interfaces of the namespace that mounted it.
WITH_OWN_SYSFS = ["unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"]


def ip(command, prefix=()):
    subprocess.run([*prefix, "ip", *command.split()], check=True)


def need_own_network():
    if list(psutil.net_if_stats()) != ["lo"]:
        pytest.skip("needs a network namespace of its own, which `make` creates where it can")


class Host:
    def __init__(self, stack, number):
        holder = stack.enter_context(
            Process(["unshare", "--net", "sh", "-c", "echo made; exec sleep 9999"])
        )
        holder.expect("made")
        self.enter_network = ["nsenter", f"--net=/proc/{holder.popen.pid}/ns/net"]
        self._port = f"port{number}"
        self.address = f"10.78.0.{10 + number}"
        self.enter = [*self.enter_network, *WITH_OWN_SYSFS]
        self.program = [*self.enter, *PDMESH]
        ip(f"link add {self._port} type veth peer name eth0 netns {holder.popen.pid}")
        stack.callback(ip, f"link delete {self._port}")
        ip(f"link set {self._port} master switch up")
        for command in (
            f"address add {self.address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            ip(command, self.enter_network)

    @contextlib.contextmanager
    def cut_off(self):
        """Drops all of this host's packets. Neither end gets an error."""
        ip(f"link set {self._port} nomaster")
        yield
        ip(f"link set {self._port} master switch")

    @contextlib.contextmanager
    def cut_from(self, address):
        """Drops only this host's packets to `address`."""
        ip(f"route add blackhole {address}/32", self.enter_network)
        yield
        ip(f"route delete blackhole {address}/32", self.enter_network)


@contextlib.contextmanager
def hosts(count):
    need_own_network()
    for command in (
        "link add switch type bridge",
        f"address add {SWITCH}/24 dev switch",
        "link set switch up",
    ):
        ip(command)
    with contextlib.ExitStack() as stack:
        stack.callback(ip, "link delete switch")
        yield [Host(stack, number) for number in range(count)]
