"""Tests the allocation of ports for test servers."""

import socket

from tests.support.ports import free_port


def test_free_port_never_repeats_and_stays_below_the_ephemeral_range():
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    assert max(ports) < 32768


def test_free_port_skips_a_port_that_is_in_use(monkeypatch):
    taken = free_port()
    spare = free_port()
    monkeypatch.setattr("tests.support.ports._ports", iter([taken, spare]))
    with socket.create_server(("127.0.0.1", taken)):
        assert free_port() == spare
