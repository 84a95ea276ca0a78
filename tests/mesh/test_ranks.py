"""Workers of different parallel shapes in one mesh."""

import os
import signal

import psutil
import pytest

from tests.support import tiny
from tests.support.pairs import check_pair, start_workers, terms, through
from tests.support.processes import Cluster, eventually, has_ended

PROMPTS = [tiny.prompt_of(length) for length in (1, 23, 24, 25, 64, 65, 129, 1900)]
SMALL_STAGING = {"staging_buffer_mb": 1}  # The longest prompt's KV is larger than this.
LIBRARY_VARIABLES = {"MC_LOG_LEVEL": "ERROR", "UCX_LOG_LEVEL": "warn", "NCCL_DEBUG": "WARN"}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def biased(tmp_path_factory):
    folder = tiny.save_model(tmp_path_factory.mktemp("biased"), attention_bias=True, mlp_bias=True)
    return folder, tiny.Reference(folder)


@pytest.fixture(scope="module")
def parallel(biased):
    prefills = {f"tp{size}": {"tensor_parallel_size": size} for size in (1, 2, 4)}
    decodes = {name: settings | {"kv_checksum": True} for name, settings in prefills.items()}
    decodes["tp2"] |= {"kv_staging": "never", "page_size": 24, "kv_layout": "hnd"}
    decodes["tp4"] |= {"overlap_scheduling": True}
    prefills["dp4"] = {
        "tp_size": 4,
        "dp_size": 4,
        "enable_dp_attention": True,
        "max_total_tokens": 8192,
    }
    decodes["dp2"] = {"data_parallel_size": 2}
    with Cluster(biased[0]) as cluster:
        start_workers(
            cluster, prefills, decodes, transport="auto", env=LIBRARY_VARIABLES, **SMALL_STAGING
        )
        yield cluster


@pytest.mark.timeout(400)
@pytest.mark.parametrize("decode", ["tp1", "tp2", "tp4", "dp2"])
@pytest.mark.parametrize("prefill", ["tp1", "tp2", "tp4", "dp4"])
def test_any_parallel_shape_hands_off_to_any_other(parallel, biased, prefill, decode):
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


def test_the_transfer_libraries_environment_variables_reach_every_rank(parallel):
    ranks = psutil.Process(parallel.workers()["prefill-tp4"]["pid"]).children()
    assert [rank.environ().items() >= LIBRARY_VARIABLES.items() for rank in ranks] == [True] * 3


def test_ranks_give_the_same_bits_alone_and_in_a_batch(parallel):
    together = through(parallel, "tp4", "tp4", PROMPTS[:6], 5, logprobs=3)
    assert through(parallel, "tp4", "tp4", PROMPTS[3:4], 5, logprobs=3) == together[3:4]


@pytest.mark.parametrize(("name", "victim"), [("decode-tp4", 2), ("prefill-tp4", 0)])
def test_a_ranks_death_takes_out_its_whole_worker_and_no_other(parallel, biased, name, victim):
    first_rank = psutil.Process(parallel.workers()[name]["pid"])
    ranks = [first_rank, *first_rank.children()]
    assert len(ranks) == 4
    os.kill(ranks[victim].pid, signal.SIGKILL)
    eventually(lambda: all(map(has_ended, ranks)), "every rank to end", timeout_s=10)
    eventually(lambda: name not in parallel.workers(), timeout_s=5)
    check_pair(parallel, biased[1], "tp2", "tp1", PROMPTS[:2], 6)
