"""A limit that tenants share, so that one of them can't shut the others out by filling it."""

from collections import Counter

OVERDRAFT = 2
"""Tenants that are within their shares may take the total to this multiple of the limit."""


class FairQuota:
    """Counts what each tenant holds of something, such as places in a queue or bytes.

    Any tenant may take what is free. Once the limit is reached, a tenant may still fill its equal
    share of it. Nothing is taken back, so the total is over the limit until the others' requests
    end. With one tenant the limit is exact.
    """

    def __init__(self) -> None:
        self.total = 0
        self._held: Counter[str] = Counter()

    def has_room(self, tenant: str, amount: int, limit: int) -> bool:
        if self.total + amount <= limit:
            return True
        num_tenants = len(self._held) if tenant in self._held else len(self._held) + 1
        is_within_share = self._held[tenant] + amount <= -(-limit // num_tenants)
        return is_within_share and self.total + amount <= OVERDRAFT * limit

    def take(self, tenant: str, amount: int = 1) -> None:
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]

    def give_back(self, tenant: str, amount: int = 1) -> None:
        self.take(tenant, -amount)
