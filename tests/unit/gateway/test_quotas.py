"""Tenants share the gateway's places and memory."""

import contextlib

import pytest
from pdmesh.gateway import limits
from pdmesh.gateway.quotas import Quotas, Reservation

from pdmesh.errors import Code, RequestError

NUM_PLACES = 1088
MB = 1 << 20


@pytest.fixture
def quotas():
    return Quotas(lambda: NUM_PLACES)


def admit(quotas, stack, tenant, num_answers=1, num_bytes=0):
    reservation = Reservation(quotas, tenant)
    with contextlib.ExitStack() as own:
        own.callback(reservation.release)
        own.enter_context(reservation.answering())
        reservation.hold_answers(num_answers, num_bytes)
        stack.push(own.pop_all())
    return reservation


def count_until_refused(take):
    for count in range(100_000):
        try:
            take()
        except RequestError as error:
            if error.code is not Code.OVERLOADED:
                raise
            return count
    pytest.fail("nothing was refused")


def stall_upload(quotas, tenant, num_bytes):
    Reservation(quotas, tenant).hold_body(num_bytes - 1, num_bytes)


@pytest.mark.parametrize(
    ("num_answers", "num_bytes", "num_admitted"), [(1, 0, 1088), (128, 0, 8), (1, 64 * MB, 8)]
)
async def test_a_flooding_tenant_leaves_another_its_share_of_places_and_memory(
    quotas, num_answers, num_bytes, num_admitted
):
    with contextlib.ExitStack() as stack:

        def flood(tenant):
            return count_until_refused(lambda: admit(quotas, stack, tenant, num_answers, num_bytes))

        assert [flood("a"), flood("b"), flood("a")] == [num_admitted, num_admitted // 2, 0]
    assert (quotas.num_answers, quotas.places.total, quotas.answer_bytes.total) == (0, 0, 0)


async def test_an_idle_gateway_takes_a_request_of_any_size_and_still_serves_another_tenant():
    quotas = Quotas(lambda: 4)
    with contextlib.ExitStack() as stack:
        admit(quotas, stack, "a", num_answers=512, num_bytes=4096 * MB)
        assert count_until_refused(lambda: admit(quotas, stack, "a")) == 0
        assert count_until_refused(lambda: admit(quotas, stack, "b", 1, MB)) == 2
        assert quotas.num_answers == 514


def test_stalled_uploads_leave_room_for_smaller_bodies_and_for_other_tenants(quotas):
    for num_bytes in (limits.MAX_BODY_BYTES, MB, 100_000, 3000):
        assert count_until_refused(lambda size=num_bytes: stall_upload(quotas, "a", size)) >= 7
    assert quotas.body_bytes.total <= limits.MAX_BUFFERED_BYTES
    Reservation(quotas, "a").hold_body(3000, 3000)
    assert count_until_refused(lambda: stall_upload(quotas, "b", limits.MAX_BODY_BYTES)) >= 7


async def test_a_reply_may_grow_after_new_requests_are_refused_but_not_without_end(quotas):
    with contextlib.ExitStack() as stack:
        running = admit(quotas, stack, "a")
        count_until_refused(lambda: admit(quotas, stack, "a", 1, MB))
        assert count_until_refused(lambda: running.hold_reply(MB)) == quotas.max_answer_bytes // MB
