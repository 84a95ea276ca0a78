"""Loads a whole model into this process, with no engine around it."""

import json
import shutil
from collections import Counter

import torch

from pdmesh.config.settings import DecodeSettings
from pdmesh.engine import build
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import TokenSpan
from pdmesh.models import select
from pdmesh.models.loader import load_model

NUM_PAGES = 300
CONTEXT_LENGTH = 256


def fetch(model, **settings):
    """Returns the model's folder and its spec."""
    return select.fetch(DecodeSettings(model=str(model), **settings))


class Loaded:
    def __init__(self, folder, index=0, store=None, **settings):
        """Among several ranks, `index` says which this is, and they meet through `store`."""
        folder, spec = fetch(folder, **settings)
        settings = DecodeSettings(**settings)
        self.spec = spec = build.choose_spec(settings, spec)
        self.kernels, attention = build.choose_kernels(settings, index, Counter())
        parallel = build.choose_parallel(settings, spec, index)
        if store:
            parallel.join(store, self.kernels.device, None)
        self.geometry = build.choose_geometries(settings, spec, self.kernels)[parallel.rank]
        self.model = load_model(
            folder,
            spec,
            self.kernels,
            attention,
            parallel,
            CONTEXT_LENGTH,
            weight_dtype=settings.weight_dtype,
            drafts=True,
        )
        pool_pages = [NUM_PAGES] * len(self.geometry.pools)
        self.kv_memory = KvMemory(
            self.geometry, pool_pages, self.kernels.device, self.model.kv_scales
        )

    def page_table(self, pages):
        """Gives a sequence these pages in each pool, or the first of them as its state slot."""
        return [pages[:1] if pool.is_state else pages for pool in self.geometry.pools]

    def forward(self, token_ids, spans):
        """Returns the logits at the end of each token span."""
        batch = self.model.prepare_batch(self.kv_memory, spans)
        _, logits = self.model.forward(batch, token_ids, range(len(spans)))
        return logits

    def logits(self, sequences, ends):
        """Returns the first sequence's logits after each of `ends`.

        Each step takes all the sequences up to the next of `ends`.
        """
        pages_each = NUM_PAGES // len(sequences)
        tables = [
            self.page_table(range(i * pages_each, (i + 1) * pages_each))
            for i in range(len(sequences))
        ]
        logits = []
        start = 0
        for end in ends:
            token_ids = [token for tokens in sequences for token in tokens[start:end]]
            spans = [TokenSpan(start, end, table) for table in tables]
            logits.append(self.forward(token_ids, spans)[0])
            start = end
        return torch.stack(logits).float()


def edit_config(source, folder, change):
    """Copies a checkpoint to `folder`, and lets `change` edit the copy's config in place."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))
    return folder
