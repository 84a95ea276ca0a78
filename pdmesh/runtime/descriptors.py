"""How many files and sockets a process may have open, and how a gateway shares them out."""

import contextlib
import resource
from dataclasses import dataclass
from typing import Self

MAX_DESCRIPTORS = 1 << 20
"""Some libraries walk every possible descriptor, so a higher hard limit is left unused."""


def _soft_limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return MAX_DESCRIPTORS if soft == resource.RLIM_INFINITY else soft


def raise_descriptor_limit() -> None:
    """Raises the soft limit to the hard one. Its usual 1,024 is fewer than a gateway admits."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, MAX_DESCRIPTORS)
    if wanted > _soft_limit():
        with contextlib.suppress(ValueError):  # macOS allows less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@dataclass(frozen=True)
class DescriptorShares:
    """A gateway keeps the last quarter of its descriptors from the HTTP clients that it serves.

    gRPC clients may take half of that quarter, and HTTP clients that are being refused a fourth.
    The rest is always free for the gateway's own calls to workers.
    """

    limit: int

    @classmethod
    def of_this_process(cls) -> Self:
        return cls(_soft_limit())

    @property
    def first_reserved(self) -> int:
        return self.limit - self.limit // 4

    @property
    def grpc_connections(self) -> int:
        return self.limit // 8

    @property
    def refusals(self) -> int:
        return self.limit // 16
