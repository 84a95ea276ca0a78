"""The `grpc` transport's way with a GPU's memory, which runs here on the host's."""

from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from pdmesh.kv_transfer.transport import grpc as grpc_transport
from pdmesh.kv_transfer.transport import region_copier
from pdmesh.kv_transfer.transport.base import Network, TransportError
from pdmesh.kv_transfer.transport.ranges import Ranges, one_range
from pdmesh.v1.transport_pb2 import ReadResponse

REGION_BYTES = 3 << 20
RANGE_BYTES = 5000
NUM_RANGES = 500
COPIES = {"cat", "cpu", "to", "copy_", "split_with_sizes_copy"}


class SideStreamCalls(TorchFunctionMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_function__(self, function, types, values=(), options=None):
        if function.__name__ in COPIES:
            self._calls.append(function.__name__)
        return function(*values, **options or {})


@pytest.fixture
def calls(monkeypatch):
    """Lists the copies that are made on a side stream, and the waits for a stream."""
    calls = []
    monkeypatch.setattr(region_copier, "SideStream", lambda _: lambda: SideStreamCalls(calls))
    monkeypatch.setattr(region_copier, "synchronize_stream", lambda _: calls.append("wait"))
    monkeypatch.setattr(grpc_transport, "copier_for", region_copier.DeviceCopier)
    return calls


@contextmanager
def linked(source_class=grpc_transport.GrpcTransport):
    source = torch.randint(1, 256, (REGION_BYTES,), dtype=torch.uint8)
    target = torch.zeros_like(source)
    owner = source_class([source], Network())
    reader = grpc_transport.GrpcTransport([target], Network())
    link = reader.link(owner.endpoint())
    try:
        yield source, target, link
    finally:
        link.close()
        owner._server.stop(None)
        reader._server.stop(None)


def test_a_response_costs_one_copy_each_way_on_a_side_stream_however_many_ranges_it_has(calls):
    remote = np.random.default_rng(0).permutation(NUM_RANGES) * RANGE_BYTES
    local = np.arange(NUM_RANGES) * (RANGE_BYTES + 3)
    with linked() as (source, target, link):
        link.read([Ranges(0, 0, remote, local, np.full(NUM_RANGES, RANGE_BYTES))]).result(30)
    expected = torch.zeros_like(source)
    for at, to in zip(remote, local, strict=True):
        expected[to : to + RANGE_BYTES] = source[at : at + RANGE_BYTES]
    assert torch.equal(target, expected)
    each_of_three_responses = dict.fromkeys(["cat", "cpu", "to", "split_with_sizes_copy"], 3)
    assert Counter(calls) == each_of_three_responses | {"wait": 1}
    assert calls[-1] == "wait"


@pytest.mark.parametrize(("sizes", "complaint"), [([60, 0], "fewer"), ([60, 60], "more")])
def test_a_read_that_fails_still_waits_for_the_copies_that_it_started(calls, sizes, complaint):
    class Miscounting(grpc_transport.GrpcTransport):
        def Read(self, request, context):
            return (ReadResponse(data=b"x" * size) for size in sizes)

    with linked(Miscounting) as (_, target, link), pytest.raises(TransportError, match=complaint):
        link.read([one_range(0, 0, 0, 0, 100)]).result(30)
    assert calls[-2:] == ["split_with_sizes_copy", "wait"]
    assert target.count_nonzero() == 60
