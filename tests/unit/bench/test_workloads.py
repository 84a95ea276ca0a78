"""The interference workload, in simulated time."""

import asyncio

import pytest

from pdmesh.bench import load
from pdmesh.client.gateway import GatewayError
from pdmesh.simulator.clock import run_virtually


class StallingServer:
    """No stream advances while a long prompt is computed."""

    def __init__(self, step_s, long_prompt_s):
        self.step_s = step_s
        self.long_prompt_s = long_prompt_s
        self.free_at = 0.0

    async def stream(self, path, body):
        clock = asyncio.get_running_loop().time
        if len(body["prompt"]) == load.LONG_PROMPT_TOKENS:
            self.free_at = max(self.free_at, clock()) + self.long_prompt_s
        for _ in range(body["max_tokens"]):
            await asyncio.sleep(max(self.free_at - clock(), 0) + self.step_s)
            yield {"choices": [{}]}
        yield {"choices": [], "usage": {"completion_tokens": body["max_tokens"]}}


def interference(step_s, long_prompt_s):
    generator = load.LoadGenerator(StallingServer(step_s, long_prompt_s), "model", 300, 0)
    return run_virtually(asyncio.wait_for(generator.interference(), 600))


@pytest.mark.parametrize(("step_s", "sent"), [(0.001, 1), (0.03, 1), (0.07, 2), (0.5, 3)])
def test_long_prompts_arrive_while_the_streams_last(step_s, sent):
    figures = interference(step_s, long_prompt_s=2)
    assert figures["long_prompts"] == sent
    assert figures["median_gap_ms"] == pytest.approx(step_s * 1e3, abs=1)
    assert figures["longest_gap_ms"] == pytest.approx(2000, abs=step_s * 1e3 + 1)


def test_the_interference_workload_ends_on_a_server_that_falls_behind():
    figures = interference(step_s=0.1, long_prompt_s=20)
    assert figures["long_prompts"] == 3
    assert figures["long_prompt_first_token_s"] == pytest.approx(28.1, abs=0.01)


def test_streams_too_short_to_be_disturbed_give_no_figure(monkeypatch):
    monkeypatch.setattr(load, "INTERFERENCE_OUT", load.LONG_PROMPT_AFTER_TOKENS - 1)
    with pytest.raises(GatewayError, match="before the first long prompt"):
        interference(step_s=0.001, long_prompt_s=2)
