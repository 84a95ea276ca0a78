"""A worker counts the fallbacks of all its ranks."""

from tests.support.needs import need_transport
from tests.support.processes import Cluster, eventually

BREAKS_LIBRARIES = """
import sys

sys.modules["pdmesh.kernels.cpu._portable"] = None
sys.modules["mooncake.engine"] = None
"""


def test_every_ranks_fallbacks_are_counted_at_start_up_and_later(model, tmp_path):
    need_transport("nixl")
    need_transport("mooncake_tcp")
    (tmp_path / "sitecustomize.py").write_text(BREAKS_LIBRARIES)
    with Cluster(model) as cluster:
        cluster.bootstrap()
        cluster.gateway()
        broken = {"PYTHONPATH": str(tmp_path)}
        cluster.worker("prefill-0", env=broken, tensor_parallel_size=2, transport="auto")

        def prefill():
            return cluster.workers().get("prefill-0", {})

        eventually(lambda: prefill().get("state") == "ready", "prefill to be ready")
        assert prefill()["fallbacks"] == {"kernels": 2}

        # Each rank starts Mooncake only when a peer asks for it.
        cluster.worker("decode-0", transport="mooncake_tcp")
        expected = {"kernels": 2, "transport": 2}
        eventually(lambda: prefill()["fallbacks"] == expected, "both ranks to give up Mooncake")
