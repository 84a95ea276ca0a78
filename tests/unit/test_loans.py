import os

import psutil
import pytest
import torch

from pdmesh.launch.cores import Machine
from pdmesh.launch.loans import Loan, arrange
from pdmesh.launch.plan import Wishes, make_plan
from tests.support.processes import borrowed_threads, eventually

SIX_CORES = Machine(tuple((core,) for core in range(6)))


def terms(*overrides, **wishes):
    return arrange(make_plan(Wishes(**wishes, overrides=overrides), SIX_CORES, {}).lenders)


def loans(*overrides):
    return [Loan.of(own.environment) for own in terms(*overrides).values()]


def test_no_core_has_two_borrowers():
    found = {name: (own.cpus, own.num_threads) for name, own in terms(prefill=2).items()}
    assert found == {"prefill-0": ("2,3", 2), "prefill-1": ("4,5", 2), "decode-0": ("0,1", 2)}


@pytest.mark.parametrize(
    ("overrides", "wishes"),
    [
        (["decode.cpus=0"], {}),
        (["prefill.num_threads=2"], {}),
        (["prefill.tp_size=2"], {}),
        ([], {"prefill": 0}),
        ([], {"prefill": 6}),
    ],
)
def test_nothing_is_lent_when_cores_are_short_or_placed_by_hand(overrides, wishes):
    assert terms(*overrides, **wishes) == {}


def test_a_worker_that_does_not_borrow_still_lends():
    prefill, decode = loans("decode.borrow_cores=false")
    assert prefill.threads_now == 0
    with prefill.lending(), decode.lending():
        assert (prefill.threads_now, decode.threads_now) == (3, 0)
    assert prefill.threads_now == 0


def test_a_restarted_worker_takes_its_cores_back():
    prefill, decode = loans()
    with decode.lending():
        Loan(decode.terms)
        assert prefill.threads_now == 0


def test_borrowed_threads_run_only_while_the_lender_is_idle_and_change_no_bit(builds):
    (prefill, decode), kernels = loans(), builds[0]
    layer, x = kernels.linear(torch.randn(1024, 512), None), torch.randn(100, 512)
    alone = layer(x)
    kernels.borrow(prefill.lenders_byte, (), 1)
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
