"""SmolLM2-1.7B-Instruct calls tools, though its chat template knows none."""

import pytest

from tests.model.download import TOOL_MODEL
from tests.support.processes import Up
from tests.support.tool_loop import run_tool_loop

pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def mesh():
    with Up(TOOL_MODEL, workers__max_total_tokens=2048) as mesh:
        yield mesh


@pytest.mark.parametrize(
    ("question", "call", "fact"),
    [
        ("What's the weather in Paris?", ("get_weather", {"city": "Paris"}), "23"),
        ("What is 317 times 3?", ("multiply", {"a": 317, "b": 3}), "951"),
    ],
)
def test_a_tool_loop_ends_with_an_answer_from_the_result(mesh, question, call, fact):
    calls, answer = run_tool_loop(mesh, question)
    assert calls == [call]
    assert fact in answer
