"""Other real checkpoints through converting handoffs, against transformers in float32."""

from pathlib import Path

import pytest

from pdmesh.checkpoint.files import locate
from tests.model.download import GPT2, GRANITE, TOOL_MODEL
from tests.support.pairs import ids_through, start_workers, terms
from tests.support.processes import Cluster
from tests.support.tiny import Reference

pytestmark = pytest.mark.timeout(1200)

COUNT = 16
CONVERTED = {"page_size": 24, "kv_layout": "vectorized_5d"}
TRANSFORMERS = {"model_impl": "transformers"}
TEP2 = {"tp_size": 2, "ep_size": 2}
DEP2 = TEP2 | {"dp_size": 2, "enable_dp_attention": True}
PAIRS = {
    GRANITE: {
        "native": ({}, {}),
        "transformers": (TRANSFORMERS, TRANSFORMERS),
        "native to transformers": ({}, TRANSFORMERS),
        "TP 1 to TEP 2": ({}, TEP2),
        "DEP 2 to TP 2": (DEP2, {"tp_size": 2}),
    },
    GPT2: {"auto": ({}, {})},
    TOOL_MODEL: {"native": ({}, {}), "transformers to native": (TRANSFORMERS, {})},
}


@pytest.fixture(scope="module")
def answers():
    """Returns a function from a model to its prompts and their answers in transformers."""
    known = {}

    def answers_of(model):
        if model not in known:
            reference = Reference(locate(model, weights=True))
            prose = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
            tokens = reference.tokenizer.encode(prose)
            prompts = [tokens[length : 2 * length] for length in (5, 49, 270)]
            prompts.append(reference.tokenizer.encode("def fibonacci(n):"))
            known[model] = prompts, [reference.greedy(prompt, COUNT) for prompt in prompts]
        return known[model]

    return answers_of


@pytest.mark.parametrize(("model", "pair"), [(m, pair) for m in PAIRS for pair in PAIRS[m]])
def test_greedy_tokens_equal_transformers_after_a_converting_handoff(answers, model, pair):
    prompts, expected = answers(model)
    prefill, decode = PAIRS[model][pair]
    with Cluster(model) as cluster:
        start_workers(cluster, {"a": prefill}, {"b": decode | CONVERTED}, transport="auto")
        assert ids_through(cluster, "a", "b", prompts, COUNT) == expected
        assert "converted" in terms(cluster, "a", "b")
