"""The choices of one request share their prompt's prefill, transfer and scores."""

from collections import Counter

import pytest

from tests.support import tiny
from tests.support.processes import Up

PAGE_SIZE = 16
PROMPT_TOKENS = 600
IN_LAST_PAGE = PROMPT_TOKENS % PAGE_SIZE
MAX_RUNNING = 12


@pytest.fixture(scope="module")
def mesh(model):
    """Its policy would spread the choices over both workers of each role."""
    settings = {
        "gateway__routing_policy": "round_robin",
        "decode__max_running_requests": MAX_RUNNING,
    }
    with Up(model, "--prefill=2", "--decode=2", workers__page_size=PAGE_SIZE, **settings) as mesh:
        yield mesh


def work_so_far(mesh):
    mesh.await_idle()
    work = Counter()
    for worker in mesh.workers().values():
        work["tokens"] += worker["prompt_tokens_computed"]
        work["bytes"] += worker["kv_bytes_received"]
    return work


def ask(mesh, prompt, count, **options):
    """Returns the reply, and the work that it took. Nothing is cached beforehand."""
    mesh.post("/flush_cache")
    before = work_so_far(mesh)
    response = mesh.request(prompt, count, **{"temperature": 1, "seed": 5} | options)
    assert response.status_code == 200, response.text
    return response.json(), work_so_far(mesh) - before


def test_eight_choices_cost_little_more_than_one_and_get_the_tokens_of_their_seeds(mesh):
    prompt = tiny.prompt_of(PROMPT_TOKENS)
    _, one = ask(mesh, prompt, 6)
    reply, eight = ask(mesh, prompt, 6, n=8)
    assert eight["tokens"] == one["tokens"] + 7 * IN_LAST_PAGE
    assert eight["bytes"] <= 1.2 * one["bytes"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    alone = [mesh.tokens(prompt, 6, temperature=1, seed=5 + index) for index in range(8)]
    assert [choice["token_ids"] for choice in reply["choices"]] == alone
    assert len(set(map(tuple, alone))) == 8


def test_choices_that_overflow_a_batch_cost_one_more_transfer_for_the_next_worker(mesh):
    prompt = tiny.prompt_of(40 * PAGE_SIZE + 1)
    _, one = ask(mesh, prompt, 2)
    _, many = ask(mesh, prompt, 300, n=2 * MAX_RUNNING)
    assert 2 * one["bytes"] <= many["bytes"] < 3 * one["bytes"]
    assert many["tokens"] < 1.1 * one["tokens"]


def test_a_leader_that_stops_at_its_first_token_leaves_the_lead_to_another_choice(mesh):
    prompt = tiny.prompt_of(PROMPT_TOKENS)
    (first_token,) = mesh.tokens(prompt, 1, temperature=1, seed=5)
    _, one = ask(mesh, prompt, 4)
    reply, eight = ask(mesh, prompt, 4, n=8, stop_token_ids=[first_token])
    assert reply["choices"][0]["finish_reason"] == "stop"
    num_stopped = sum(len(choice["token_ids"]) == 1 for choice in reply["choices"])
    assert eight["bytes"] <= (1.2 + num_stopped) * one["bytes"] < 8 * one["bytes"]


@pytest.mark.parametrize("count", [0, 3])
def test_an_echoed_prompt_is_scored_once_for_all_its_choices(mesh, count):
    prompt = tiny.prompt_of(4001)
    alone, _ = ask(mesh, prompt, count, echo=True, logprobs=1)
    reply, work = ask(mesh, prompt, count, echo=True, logprobs=1, n=10)
    assert work["tokens"] == len(prompt) + 9
    scores = alone["choices"][0]["logprobs"]["token_logprobs"][: len(prompt)]
    for choice in reply["choices"]:
        assert choice["logprobs"]["token_logprobs"][: len(prompt)] == scores
