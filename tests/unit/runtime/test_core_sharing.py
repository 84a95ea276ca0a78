import os

import psutil
import pytest
import torch

from pdmesh.launch.plan import UpOptions, make_plan
from pdmesh.runtime.core_sharing import CoreSharing, arrange
from pdmesh.runtime.cores import Machine
from tests.support.processes import borrowed_threads, eventually

SIX_CORES = Machine(tuple((core,) for core in range(6)))


def terms(*overrides, **options):
    return arrange(
        make_plan(UpOptions(**options, overrides=overrides), SIX_CORES, {}).core_sharing_workers
    )


def shared_cores(*overrides):
    return [CoreSharing.of(own.environment) for own in terms(*overrides).values()]


def test_no_core_has_two_borrowers():
    found = {name: (own.cpus, own.num_threads) for name, own in terms(prefill=2).items()}
    assert found == {"prefill-0": ("2,3", 2), "prefill-1": ("4,5", 2), "decode-0": ("0,1", 2)}


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        (["decode.cpus=0"], {}),
        (["prefill.num_threads=2"], {}),
        (["prefill.tp_size=2"], {}),
        ([], {"prefill": 0}),
        ([], {"prefill": 6}),
    ],
)
def test_nothing_is_lent_when_cores_are_short_or_placed_by_hand(overrides, options):
    assert terms(*overrides, **options) == {}


def test_a_worker_that_does_not_borrow_still_lends():
    prefill, decode = shared_cores("decode.borrow_cores=false")
    assert prefill.num_borrowed_threads == 0
    with prefill.lending(), decode.lending():
        assert (prefill.num_borrowed_threads, decode.num_borrowed_threads) == (3, 0)
    assert prefill.num_borrowed_threads == 0


def test_a_restarted_worker_takes_its_cores_back():
    prefill, decode = shared_cores()
    with decode.lending():
        CoreSharing(decode.terms)
        assert prefill.num_borrowed_threads == 0


def test_borrowed_threads_run_only_while_the_lender_is_idle_and_change_no_bit(builds):
    (prefill, decode) = shared_cores()
    kernels = builds[0]
    layer = kernels.linear(torch.randn(1024, 512), None)
    x = torch.randn(100, 512)
    alone = layer(x)
    kernels.borrow(prefill.lender_idle_flag, (), 1)
    thread = psutil.Process(*eventually(lambda: borrowed_threads(os.getpid())))

    def has_computed():
        assert torch.equal(layer(x), alone)
        return next(t.user_time for t in psutil.Process().threads() if t.id == thread.pid)

    with decode.lending():
        eventually(has_computed)
    eventually(lambda: thread.status() == psutil.STATUS_SLEEPING)
    switches = thread.num_ctx_switches()
    for _ in range(20):
        has_computed()
    assert (thread.num_ctx_switches(), thread.status()) == (switches, psutil.STATUS_SLEEPING)
