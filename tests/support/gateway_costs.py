"""Tells the CPU time of a mesh's gateway, which every stream needs, from that of its large jobs."""

import contextlib
from dataclasses import dataclass

import psutil
from pdmesh.gateway.limits import SMALL_BODY_BYTES


@dataclass
class GatewayCost:
    cpu_s: float = 0.0
    background_cpu_s: float = 0.0

    @property
    def total_cpu_s(self):
        return self.cpu_s + self.background_cpu_s


def _running(module, processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] if module in process.cmdline() else []
    return found


def gateway_process(mesh):
    (process,) = _running("pdmesh.gateway", psutil.Process(mesh.popen.pid).children())
    return process


def background_processes(mesh):
    return _running("pdmesh.gateway.background", gateway_process(mesh).children())


def start_background_process(mesh):
    """Keeps the cost of its start, which all large requests share, out of the next one's."""
    assert mesh.post("/tokenize", prompt="a " * SMALL_BODY_BYTES).status_code == 200


@contextlib.contextmanager
def gateway_cpu_s(mesh):
    """Yields a `GatewayCost`, which is complete once the block has ended."""
    gateway = gateway_process(mesh)

    def so_far():
        times = gateway.cpu_times()
        running_s = sum(sum(each.cpu_times()[:2]) for each in background_processes(mesh))
        return times.user + times.system, times.children_user + times.children_system + running_s

    cost = GatewayCost()
    own_before_s, background_before_s = so_far()
    yield cost
    own_s, background_s = so_far()
    cost.cpu_s = own_s - own_before_s
    cost.background_cpu_s = background_s - background_before_s
