"""Compares a model's layers in one native call with the same layers run one by one."""

import torch

from pdmesh.kernels.cpu.precision import instruction_sets
from tests.support import tiny
from tests.support.loaded import Loaded
from tests.support.needs import need


def assert_one_call_gives_the_bits_of_many(folder, **settings):
    need(instruction_sets(), "the native kernels")
    fused = Loaded(folder, **settings)
    apart = Loaded(folder, **settings)
    apart.kernels.stack = lambda *_: None
    fused.model._layers[0].update_cache = None  # Running the layers one by one would now fail.
    sequences = [tiny.prompt_of(70, seed) for seed in (1, 2)]
    ends = [1, 68, 69, 70]
    assert torch.equal(fused.logits(sequences, ends), apart.logits(sequences, ends))
    assert all(map(torch.equal, fused.kv_memory.regions, apart.kv_memory.regions))
