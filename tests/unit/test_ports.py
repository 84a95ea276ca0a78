import socket

from tests.support.ports import free_port


def test_a_port_is_not_given_twice_nor_from_the_kernels_own_range():
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    assert max(ports) < 32768


def test_a_port_in_use_is_passed_over(monkeypatch):
    taken, spare = free_port(), free_port()
    monkeypatch.setattr("tests.support.ports._ports", iter([taken, spare]))
    with socket.create_server(("127.0.0.1", taken)):
        assert free_port() == spare
