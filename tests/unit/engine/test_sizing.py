"""The pools' sizes, from settings and a rank's memory."""

from dataclasses import replace

import pytest

from pdmesh.config.settings import DecodeSettings, PrefillSettings
from pdmesh.engine.sizing.memory import DeviceMemory
from pdmesh.engine.sizing.pools import choose_sizes
from pdmesh.errors import StartupError
from pdmesh.kv.geometry import CacheGroup, Geometry, GroupKind, KvDtype, Layout

MIB = 1 << 20
GIB = 1 << 30
FULL = CacheGroup(1, 1, 128, 128)  # 1 KiB a token.
WINDOW = replace(FULL, window=128)
STATE = CacheGroup(1, 1, MIB // 4, 0, kind=GroupKind.STATE)  # 1 MiB a slot.
MEMORY = DeviceMemory(8 * GIB, 8 * GIB, num_ranks=2)


def sizes(*groups, role=DecodeSettings, on_cpu=True, memory=MEMORY, **settings):
    geometry = Geometry(16, Layout.NHD, KvDtype.FLOAT32, (FULL, *groups))
    return choose_sizes(role(**settings), geometry, memory, GIB, on_cpu)


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({}, 65536),
        ({"mem_fraction_static": 0.5}, 2**20),
        ({"mem_fraction_static": 0.5, "max_total_tokens": 100}, 96),
        ({"on_cpu": False}, int(2.4 * 2**20) // 16 * 16),
        ({"memory": DeviceMemory(8 * GIB, 32 * MIB, 2)}, 14336),
        ({"tensor_parallel_size": 4, "data_parallel_size": 4, "enable_dp_attention": True}, 16384),
    ],
)
def test_the_kv_pool_gets_what_the_weights_leave_of_a_ranks_share(settings, tokens):
    assert sizes(**settings).kv_tokens == tokens


def test_the_prefix_cache_starts_small_only_on_a_cpu_with_no_memory_setting():
    settings = [{}, {"on_cpu": False}, {"mem_fraction_static": 0.5}, {"max_total_tokens": 9999}]
    assert [sizes(**own).limits.cache_allowance for own in settings] == [256, None, None, None]


@pytest.mark.parametrize("role", [PrefillSettings, DecodeSettings])
@pytest.mark.parametrize(
    ("slots", "strategy", "running", "limit"),
    [
        (750, "extra_buffer", 250, "--max-running-requests"),
        (250, "extra_buffer", 83, "the state pool, at 3 a request"),
        (250, "auto", 83, "the state pool"),
        (200, "no_buffer", 200, "the state pool, at 1 a request"),
        (900, "no_buffer", 250, "--max-running-requests"),
    ],
)
def test_the_state_pool_has_the_size_asked_for_in_every_role(role, slots, strategy, running, limit):
    settings = {"max_mamba_cache_size": slots, "mamba_scheduler_strategy": strategy}
    found = sizes(STATE, role=role, max_running_requests=250, **settings)
    assert (found.limits.pool_pages[1], found.limits.max_running) == (slots, running)
    assert f"state pool {slots} slots" in found.summary
    assert f"up to {running} requests run at once, limited by {limit}" in found.summary


@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"max_running_requests": 32}, 64),
        ({"max_running_requests": 33}, 0),
        ({"max_running_requests": 33, "decode_extra_slots": 5}, 5),
        ({"max_running_requests": 8, "decode_extra_slots": 0}, 0),
        ({"tensor_parallel_size": 4, "data_parallel_size": 4, "enable_dp_attention": True}, 32),
    ],
)
def test_requests_in_transfer_get_extra_state_slots(settings, extra):
    limits = sizes(STATE, **settings).limits
    assert (limits.extra_slots, limits.pool_pages[1]) == (extra, 3 * limits.max_running + extra)


@pytest.mark.parametrize(
    ("settings", "slots", "kv_mib"),
    [
        ({"mem_fraction_static": 0.5, "mamba_full_memory_ratio": 3}, 768, 256),
        ({"mem_fraction_static": 0.5}, 485, 539),
        ({"max_total_tokens": 2**18, "mamba_full_memory_ratio": 0.5}, 128, 256),
        ({"mamba_full_memory_ratio": 2}, 128, 64),
    ],
)
def test_the_mamba_ratio_divides_memory_between_state_and_kv(settings, slots, kv_mib):
    found = sizes(STATE, **settings)
    assert (found.limits.pool_pages[1], found.kv_tokens) == (slots, kv_mib * 1024)


def test_a_window_pool_leaves_to_the_kv_pool_what_it_could_never_use():
    pages, window_pages = sizes(WINDOW, mem_fraction_static=0.5).limits.pool_pages
    assert 64 * 9 < window_pages < pages / 40
    assert pages + window_pages == GIB // 1024 // 16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_total_tokens": 8}, "smaller than one page of 16"),
        (
            {"max_total_tokens": 2**22},
            r"needs kv pool 4194304 tokens \(4.00 GiB\), .* has 2.40 GiB \(--mem-fraction-static "
            r"0.85 x 8.00 GiB / 2 ranks = 3.40 GiB, less 1.00 GiB of weights\)",
        ),
        ({"max_mamba_cache_size": 5000}, "state pool 5000 slots .* --max-mamba-cache-size"),
        ({"max_mamba_cache_size": 2}, "has 2 slots of 1.0 MiB, and a request needs 3"),
        ({"mamba_track_interval": 24}, "24 must be a multiple of --page-size 16"),
    ],
)
def test_impossible_pool_sizes_are_refused_with_the_arithmetic(settings, message):
    with pytest.raises(StartupError, match=message):
        sizes(STATE, **settings)
