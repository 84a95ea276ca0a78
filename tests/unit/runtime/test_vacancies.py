"""Where a worker that is added to a running `up` is placed."""

from dataclasses import replace

import pytest

from pdmesh.config.settings import DecodeSettings
from pdmesh.errors import StartupError
from pdmesh.launch.plan import UpOptions, make_plan
from pdmesh.launch.vacancies import place_another
from pdmesh.runtime.cores import Machine

SIX_CORES = Machine(tuple((cpu, cpu + 6) for cpu in range(6)))


def test_a_new_worker_takes_the_cores_that_a_removed_one_has_left():
    first, removed, third = make_plan(UpOptions(decode=2), SIX_CORES, {}).workers
    added = place_another(DecodeSettings(), [first, third], SIX_CORES)
    assert (added.cpus, added.num_threads, added.host_ranks) == (removed.cpus, 2, 3)


def test_without_free_cores_a_new_worker_has_its_share_of_threads_and_is_not_pinned():
    running = make_plan(UpOptions(), SIX_CORES, {}).workers
    added = place_another(DecodeSettings(), running, SIX_CORES)
    assert (added.cpus, added.num_threads) == (None, 2)


def test_a_new_worker_needs_gpus_that_no_other_has():
    machine = replace(SIX_CORES, num_gpus=6)
    overrides = ["workers.device=cuda", "workers.tensor_parallel_size=2"]
    running = make_plan(UpOptions(decode=2, overrides=overrides), machine, {}).workers
    wanted = DecodeSettings(device="auto", tensor_parallel_size=2, worker_id="decode-2")
    assert place_another(wanted, running[::2], machine).device == "cuda:2"
    with pytest.raises(StartupError, match="decode-2 needs 2 GPUs"):
        place_another(wanted, running, machine)
