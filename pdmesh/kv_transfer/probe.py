"""Test reads, which show that a link delivers a peer's bytes before any KV is trusted to it."""

import os
import threading

import torch

from pdmesh.kv.allocator import PageAllocator
from pdmesh.kv.device import synchronize_stream
from pdmesh.kv.memory import allocate_bytes
from pdmesh.kv_transfer.transport.base import Link, TransportError
from pdmesh.kv_transfer.transport.ranges import one_range

SLOT_BYTES = 64
NUM_SLOTS = 1024


class Probe:
    """A small registered region. Peers read the random bytes in its first slot.

    This rank's own test reads land in the other slots.
    """

    def __init__(self, device: torch.device) -> None:
        self.random_bytes = os.urandom(SLOT_BYTES)
        self.memory = allocate_bytes(NUM_SLOTS * SLOT_BYTES, device)
        self.memory[:SLOT_BYTES] = torch.tensor(list(self.random_bytes), dtype=torch.uint8)
        self._slots = PageAllocator(NUM_SLOTS)
        self._slots.allocate(1)
        self._lock = threading.Lock()

    def read(self, link: Link, remote_region: int, local_region: int, timeout_s: float) -> bytes:
        """Returns the first slot of the peer's probe. The regions are those of the two probes."""
        with self._lock:
            if not self._slots.free:
                raise TransportError("too many test reads are outstanding")
            slots = self._slots.allocate(1)
        offset = slots[0] * SLOT_BYTES
        destination = self.memory[offset : offset + SLOT_BYTES].zero_()
        synchronize_stream(self.memory.device)
        read = link.read([one_range(remote_region, local_region, 0, offset, SLOT_BYTES)])

        def release(_: object) -> None:
            with self._lock:
                self._slots.release(slots)

        try:
            read.result(timeout_s)
            return bytes(destination.tolist())
        except TimeoutError:
            read.cancel()  # This succeeds only if it is still queued behind a read that hangs.
            raise TransportError(f"the test read took over {timeout_s:g} s") from None
        finally:
            read.add_done_callback(release)  # The slot is taken until the read really ends.
