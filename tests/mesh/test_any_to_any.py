"""Unlike workers in one mesh, each prefill worker feeding each decode worker."""

import itertools
import os
import signal

import psutil
import pytest

from tests.support import tiny
from tests.support.pairs import check_pair, logprob_errors, start_workers, terms, through
from tests.support.processes import Cluster, Up, events, eventually, has_ended, run_cli

PROMPTS = [tiny.prompt_of(length) for length in (1, 23, 24, 25, 64, 65, 129, 1900)]
SMALL = {"staging_buffer_mb": 1}  # The longest prompt's KV is larger than this.
LIBRARY_VARIABLES = {"MC_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "warn", "NCCL_DEBUG": "WARN"}


@pytest.fixture(scope="module")
def geometries(model):
    prefills = {
        "nhd": {"page_size": 16, "chunked_prefill_size": 50},
        "hnd": {"page_size": 64, "kv_layout": "hnd"},
        "5d": {"page_size": 24, "kv_layout": "vectorized_5d", "chunked_prefill_size": 4096},
    }
    decodes = {
        "nhd": {"page_size": 16},
        "hnd": {"page_size": 128, "kv_layout": "hnd", "kv_checksum": True},
        "5d": {"page_size": 16, "kv_layout": "vectorized_5d", "decode_attention_backend": "torch"},
        "fp8": {"page_size": 16, "kv_cache_dtype": "fp8_e4m3", "kv_checksum": True},
    }
    with Cluster(model) as cluster:
        start_workers(cluster, prefills, decodes, transport="auto", **SMALL)
        yield cluster
        cluster.await_idle()


@pytest.mark.parametrize(
    "pair", list(itertools.product(["nhd", "hnd", "5d"], repeat=2)), ids="-".join
)
def test_any_layout_and_page_size_feeds_any_other(geometries, reference, pair):
    check_pair(geometries, reference, *pair, PROMPTS, 10)


def test_only_equal_geometries_are_read_in_place(geometries):
    assert terms(geometries, "nhd", "nhd") == "direct"
    assert terms(geometries, "5d", "hnd") == "converted, staged, checksummed"


def test_a_narrower_cache_is_near_and_not_equal(geometries, reference):
    errors = logprob_errors(geometries, reference, "5d", "fp8", PROMPTS, 10)
    assert 1e-3 < sum(errors) / len(errors) < 0.3


def test_doctor_shows_each_pair_with_its_bandwidth(geometries):
    result = run_cli("doctor", "--bootstrap", geometries.address)
    pairs = [line for line in result.stdout.splitlines() if " pair " in line]
    assert len(pairs) == 12
    assert all(line.startswith("ok") and float(line.split()[-2]) > 0 for line in pairs)
    assert "prefill-5d -> decode-hnd" in result.stdout
    assert all(word in result.stdout for word in ("native kernels", "RDMA", "locked memory"))


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("biased"), attention_bias=True, mlp_bias=True)
    return folder, tiny.Reference(folder)


@pytest.fixture(scope="module")
def parallel(biased):
    prefills = {f"tp{size}": {"tensor_parallel_size": size} for size in (1, 2, 4)}
    decodes = {name: settings | {"kv_checksum": True} for name, settings in prefills.items()}
    decodes["tp2"] |= {"kv_staging": "never", "page_size": 24, "kv_layout": "hnd"}
    prefills["dp4"] = {
        "tp_size": 4,
        "dp_size": 4,
        "enable_dp_attention": True,
        "max_total_tokens": 8192,
    }
    decodes["dp2"] = {"data_parallel_size": 2}
    with Cluster(biased[0]) as cluster:
        start_workers(cluster, prefills, decodes, transport="auto", env=LIBRARY_VARIABLES, **SMALL)
        yield cluster


@pytest.mark.timeout(400)
@pytest.mark.parametrize("decode", ["tp1", "tp2", "tp4", "dp2"])
@pytest.mark.parametrize("prefill", ["tp1", "tp2", "tp4", "dp4"])
def test_any_parallel_shape_feeds_any_other(parallel, biased, prefill, decode):
    check_pair(parallel, biased[1], prefill, decode, PROMPTS, 6)
    parallel.await_idle()


def test_limits_are_divided_among_attention_groups_and_not_among_whole_replicas(parallel):
    workers = parallel.workers()
    shapes = [
        [workers[name][key] for key in ("num_replicas", "ranks_per_replica", "pages_total")]
        for name in ("prefill-dp4", "decode-dp2", "decode-tp4")
    ]
    assert shapes == [[4, 1, 8192 // 16], [2, 1, 2 * 4096 // 16], [1, 4, 4096 // 16]]
    assert terms(parallel, "tp4", "tp2") == "converted, direct, checksummed"


def test_the_libraries_variables_reach_every_rank(parallel):
    ranks = psutil.Process(parallel.workers()["prefill-tp4"]["pid"]).children()
    assert [rank.environ().items() >= LIBRARY_VARIABLES.items() for rank in ranks] == [True] * 3


def test_ranks_give_the_same_bits_alone_and_in_a_batch(parallel):
    together = through(parallel, "tp4", "tp4", PROMPTS[:6], 5, logprobs=3)
    assert through(parallel, "tp4", "tp4", PROMPTS[3:4], 5, logprobs=3) == together[3:4]


@pytest.mark.parametrize(("name", "victim"), [("decode-tp4", 2), ("prefill-tp4", 0)])
def test_a_ranks_death_takes_out_its_whole_worker_and_no_other(parallel, biased, name, victim):
    front = psutil.Process(parallel.workers()[name]["pid"])
    ranks = [front, *front.children()]
    assert len(ranks) == 4
    os.kill(ranks[victim].pid, signal.SIGKILL)
    eventually(lambda: all(map(has_ended, ranks)), "every rank to end", timeout_s=10)
    eventually(lambda: name not in parallel.workers(), timeout_s=5)
    check_pair(parallel, biased[1], "tp2", "tp1", PROMPTS[:2], 6)


def test_fake_needs_no_prefill_and_marks_its_replies(model):
    with Up(model, "--prefill=0", "--transport=fake") as mesh:
        reply = mesh.request(tiny.prompt_of(3000), 5).json()
        assert (reply["fake"], reply["usage"]["completion_tokens"]) == (True, 5)
        assert all(event["fake"] for event in events(mesh.request([5], 3, stream=True)) if event)
        assert mesh.workers()["decode-0"]["prompt_tokens_computed"] == 2
