"""Importing this makes a process's reads fail as the files in $FAULTS say. See faulty.py."""

import os
import time
from pathlib import Path

from pdmesh.kv_transfer.transport.base import Transport, TransportError

FAULTS = Path(os.environ["FAULTS"])
real_link = Transport.link


def link(transport, peer):
    result = real_link(transport, peer)
    real_read = result._read

    def read(plan):
        while (FAULTS / "hold").exists():
            (FAULTS / "holding").touch()
            time.sleep(0.01)
        if (FAULTS / "down").exists():
            raise TransportError("injected")
        if (FAULTS / "fail").exists():
            (FAULTS / "fail").unlink()
            raise TransportError("injected")
        real_read(plan)
        for ranges in plan if (FAULTS / "spoil").exists() else []:
            for start, length in zip(ranges.local_offsets, ranges.lengths, strict=True):
                landed = transport.memory[ranges.local_region][start : start + length]
                landed.copy_(landed.roll(16))

    result._read = read
    return result


Transport.link = link
