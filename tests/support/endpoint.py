"""One end of a transport in a process of its own.

Each line of standard input is a command and its arguments as a JSON list, and gets a JSON reply.
"""

import base64
import json
import os
import sys
from collections import Counter
from concurrent.futures import wait

import numpy as np
import torch

from pdmesh.kv_transfer.transport.available import candidates
from pdmesh.kv_transfer.transport.base import Network, TransportError
from pdmesh.kv_transfer.transport.ranges import Ranges
from pdmesh.kv_transfer.transport.select import Transports
from pdmesh.v1.transport_pb2 import TransportEndpoint


class Endpoint:
    def __init__(self, name, paths, ports):
        # The regions are shared files, so the test can see and set every byte.
        memory = [torch.from_numpy(np.memmap(path, mode="r+")) for path in paths]
        names = candidates(name, Counter())
        network = Network(ports=range(*ports) if ports else None)
        self.transport = Transports(names, memory, network, Counter()).start_first(names)
        self.links = []
        self.reads = []

    def endpoint(self):
        return base64.b64encode(self.transport.endpoint().SerializeToString()).decode()

    def link(self, endpoint):
        peer = TransportEndpoint.FromString(base64.b64decode(endpoint))
        self.links.append(self.transport.link(peer))
        return len(self.links) - 1

    def close(self, link):
        self.links[link].close()

    def start(self, link, batch):
        """Each entry is a remote region, a local region, and rows of two offsets and a length."""
        ranges = []
        for remote_region, local_region, rows in batch:
            columns = np.array(rows, np.int64).reshape(-1, 3).T
            ranges.append(Ranges(remote_region, local_region, *columns))
        self.reads.append(self.links[link].read(ranges))
        return len(self.reads) - 1

    def outcome(self, read, timeout_s):
        if not wait([self.reads[read]], timeout_s).done:
            return "pending"
        try:
            self.reads[read].result()
        except TransportError as error:
            return f"failed: {error}"
        return "done"


def main():
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    # The transfer libraries print to standard output, which would corrupt the replies.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    endpoint = Endpoint(*json.loads(sys.argv[1]))
    commands = {
        "endpoint": endpoint.endpoint,
        "link": endpoint.link,
        "close": endpoint.close,
        "start": endpoint.start,
        "outcome": endpoint.outcome,
    }
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        print(json.dumps(commands[command](*arguments)), file=replies)
    os._exit(0)  # An ordinary exit would wait for any read that hangs.


if __name__ == "__main__":
    main()
