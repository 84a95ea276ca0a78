"""One end of a transport in a process of its own. It runs the commands on its standard input."""

import base64
import json
import os
import sys
from collections import Counter
from concurrent.futures import wait

import numpy as np
import torch

from pdmesh.kv.ranges import Ranges
from pdmesh.transport.available import candidates
from pdmesh.transport.base import Network, TransportError
from pdmesh.transport.select import Transports
from pdmesh.v1.transport_pb2 import TransportEndpoint


class End:
    def __init__(self, name, paths, ports):
        # The regions are shared files, so the test can see and set every byte.
        memory = [torch.from_numpy(np.memmap(path, mode="r+")) for path in paths]
        names = candidates(name, Counter())
        network = Network(ports=range(*ports) if ports else None)
        self.transport = Transports(names, memory, network, Counter()).first(names)
        self.links, self.reads = [], []

    def endpoint(self):
        return base64.b64encode(self.transport.endpoint().SerializeToString()).decode()

    def link(self, endpoint):
        peer = TransportEndpoint.FromString(base64.b64decode(endpoint))
        self.links.append(self.transport.link(peer))
        return len(self.links) - 1

    def close(self, link):
        self.links[link].close()

    def start(self, link, plan):
        ranges = [Ranges(r, at, *np.array(rows, np.int64).reshape(-1, 3).T) for r, at, rows in plan]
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


replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)  # The libraries print to standard output.
end = End(*json.loads(sys.argv[1]))
for line in sys.stdin:
    method, *arguments = json.loads(line)
    print(json.dumps(getattr(end, method)(*arguments)), file=replies)
os._exit(0)
