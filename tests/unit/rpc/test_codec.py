"""Values cross between nodes by their declared types, and nothing else does."""

import math
import pickle
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from pdmesh.engine.scheduler.steps import SequenceOutput
from pdmesh.kv.geometry import Geometry, KvDtype, Layout
from pdmesh.kv_transfer.plan.routes import HeadRoute
from pdmesh.rpc.codec import Codec
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.sampling_pb2 import Token
from tests.support.scheduling import FULL, STATE


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (float, -math.inf),
        (float, 0.1 + 0.2),
        (bytes, b"\x00\xff"),
        (list[bytes], [b"", b"\x00\xff"]),
        (tuple[str, int], ("host", 1)),
        (Path, Path("/models/a b")),
        (int | None, None),
        (Counter[str], Counter(transport=2)),
        (dict[HeadRoute, int], {HeadRoute(0, 1, 2, 3, 4): 2**32 - 1}),
        (Geometry, Geometry(4, Layout.HND, KvDtype.FP8_E4M3, (FULL, STATE))),
        (
            SamplingParams,
            SamplingParams(seed=2**64 - 1, logit_bias={7: -1.5}, withheld_token_ids=[2]),
        ),
        (list[SequenceOutput], [SequenceOutput([Token(id=5, logprob=-math.inf)], [6, 7])]),
    ],
    ids=str,
)
def test_a_value_is_decoded_as_it_was_encoded(kind, value):
    decoded = Codec(kind).decode(Codec(kind).encode(value))
    assert (type(decoded), decoded) == (type(value), value)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        (int, b'"1"'),
        (int, b"true"),
        (list[int], b"[1.5]"),
        (list[str], b'"text"'),
        (tuple[str, int], b'["host"]'),
        (Layout, b'"nonsense"'),
        (Token, b'"/w=="'),
        (list[int], pickle.dumps([1])),
    ],
    ids=str,
)
def test_bytes_of_another_shape_are_refused(kind, data):
    with pytest.raises(ValueError, match="the bytes are no"):
        Codec(kind).decode(data)


def test_a_type_with_a_part_that_has_no_encoding_is_refused_before_any_value():
    @dataclass
    class Holder:
        anything: object

    with pytest.raises(TypeError, match="object'> has no encoding"):
        Codec(list[Holder])
