"""The ranks of the handoff stage. Their processes find them by this module's name."""

from pdmesh.bench.transfer_rank import RandomKvRank


class InterpretedRank(RandomKvRank):
    backend = "triton"


class GpuRank(InterpretedRank):
    device = "cuda:0"
