"""A pool of recurrent states bounds how many requests run."""

import asyncio

import pytest

from pdmesh.engine.executor.rank_group import RankExecutor
from tests.support import tiny
from tests.support.in_process import until

PROMPTS = [tiny.prompt_of(5, seed) for seed in range(250)]


@pytest.mark.parametrize(
    ("slots", "at_once"), [pytest.param(750, 250, marks=pytest.mark.slow), (250, 83)]
)
async def test_the_state_pool_decides_how_many_run_and_the_rest_wait(
    pair, checkpoint, caplog, monkeypatch, slots, at_once
):
    caplog.set_level("INFO")
    both = {"max_mamba_cache_size": slots, "max_running_requests": 250}
    both["mamba_scheduler_strategy"] = "extra_buffer"
    async with pair(checkpoint("qwen3_5"), both, both) as mesh:
        # Holds every step back until as many run as can, so that none finishes early.
        execute = RankExecutor.execute

        async def execute_later(executor, model_input):
            await until(lambda: mesh.decode.scheduler.peak_running >= at_once)
            return await execute(executor, model_input)[0]

        def held(executor, model_input):
            if executor is not mesh.decode.replica.executor:
                return execute(executor, model_input)
            return [asyncio.ensure_future(execute_later(executor, model_input))]

        monkeypatch.setattr(RankExecutor, "execute", held)
        answers = await mesh.answers(PROMPTS, 4)
        await mesh.at_baseline()
        assert mesh.status.requests_running_peak == at_once
        for worker in (mesh.prefill, mesh.decode):
            assert worker.status.load().pools[1].total == slots
    reference = tiny.Reference(checkpoint("qwen3_5"))
    assert [len(answer) for answer in answers] == [4] * 250
    for prompt, answer in list(zip(PROMPTS, answers, strict=True))[::25]:
        assert [token.id for token in answer] == reference.greedy(prompt, 4)
    assert caplog.text.count(f"up to {at_once} requests run at once") == 2
