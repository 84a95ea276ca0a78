"""A rank whose bytes the RDMA check can see."""

import torch

from pdmesh.bench.transfer_rank import RandomKvRank
from pdmesh.kv.views import read_tokens


class InspectedRank(RandomKvRank):
    def tokens(self, pages, num_tokens):
        views = [view for layer in self.memory.layers[0] for view in (layer.keys, layer.values)]
        rows = [read_tokens(view, torch.tensor(pages[0]), num_tokens) for view in views]
        return torch.stack(rows).view(torch.uint8).numpy().tobytes()

    def first_bytes(self, count):
        return self.memory.regions[0][:count].numpy().tobytes()
