"""A limit that tenants share."""

from pdmesh.quota import FairQuota

LIMIT = 12


def fill(quota, tenant):
    """Returns how much the tenant could take."""
    taken = 0
    while quota.has_room(tenant, 1, LIMIT):
        quota.take(tenant)
        taken += 1
    return taken


def test_a_lone_tenant_gets_exactly_the_limit():
    assert fill(FairQuota(), "a") == LIMIT


def test_a_full_quota_still_gives_each_newcomer_its_equal_share():
    quota = FairQuota()
    assert [fill(quota, tenant) for tenant in "abc"] == [12, 6, 4]


def test_a_tenant_over_its_share_gets_nothing_until_the_total_is_under_the_limit():
    quota = FairQuota()
    fill(quota, "a")
    fill(quota, "b")
    quota.give_back("a", 5)
    assert fill(quota, "a") == 0
    quota.give_back("b", 6)
    assert fill(quota, "a") == 5


def test_many_tenants_together_never_hold_more_than_twice_the_limit():
    quota = FairQuota()
    assert sum(fill(quota, str(tenant)) for tenant in range(100)) == 2 * LIMIT == quota.total
