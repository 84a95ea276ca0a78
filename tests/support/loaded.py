"""A whole model in this process, with no engine around it."""

import json
import shutil
from collections import Counter

import torch

from pdmesh.config.settings import DecodeSettings
from pdmesh.engine import build
from pdmesh.kv.pool import KvPool
from pdmesh.kv.spans import Span
from pdmesh.models.decoder import Decoder
from pdmesh.models.families import fetch
from pdmesh.models.parallel import Parallel
from pdmesh.models.parts import Parts
from pdmesh.models.weights import Weights

PAGES = 300


class Loaded:
    def __init__(self, folder, **settings):
        settings = DecodeSettings(**settings)
        folder, spec = fetch(str(folder))
        spec = build.choose_spec(settings, spec)
        self.kernels, attention = build.choose_kernels(settings, 0, Counter())
        (self.geometry,) = build.choose_geometries(settings, spec, self.kernels)
        weights, in_int8 = Weights(folder, spec.scale_block), settings.weight_dtype == "int8"
        parts = Parts(spec, weights, self.kernels, Parallel(), 256, in_int8)
        self.model = Decoder(parts, attention, drafts=True)
        sizes = [PAGES] * len(self.geometry.pools)
        self.pool = KvPool(self.geometry, sizes, self.kernels.device, self.model.kv_scales)

    def table(self, pages):
        return [pages[:1] if pool.is_state else pages for pool in self.geometry.pools]

    def forward(self, token_ids, spans):
        return self.model.forward(self.model.begin(self.pool, spans), token_ids, range(len(spans)))[
            1
        ]

    def logits(self, sequences, ends):
        """The first sequence's logits after each of `ends`, with all the sequences in each step."""
        room = PAGES // len(sequences)
        tables = [self.table(range(i * room, (i + 1) * room)) for i in range(len(sequences))]
        out, start = [], 0
        for end in ends:
            ids = [token for tokens in sequences for token in tokens[start:end]]
            out.append(self.forward(ids, [Span(start, end, table) for table in tables])[0])
            start = end
        return torch.stack(out).float()


def edit_config(source, folder, change):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
