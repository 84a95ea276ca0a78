"""A checkpoint's sampling defaults don't change what a benchmark or an evaluation asks for."""

import json
from dataclasses import replace

from pdmesh.gateway.openai.requests import CompletionBody
from pdmesh.gateway.sampling_defaults import SamplingDefaults

from pdmesh.bench.evaluate import Evaluator
from pdmesh.bench.load import LoadGenerator
from pdmesh.client.gateway import ModelCard
from pdmesh.recipes.sections import Evaluation
from pdmesh.sampling.params import SamplingParams

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1}
DEFAULTS = SamplingDefaults(
    PENALTIES | {"temperature": 0.6, "top_k": 2, "top_p": 0.9, "min_p": 0.1}
)


class Server:
    """It reads a request as the gateway does, and keeps its sampling parameters."""

    def read(self, body):
        request = CompletionBody.parse(json.dumps(body).encode()).to_request(DEFAULTS)
        self.sampling = replace(request.sampling, seed=0)

    async def post(self, path, body):
        self.read(body)
        return {"choices": [{"text": "2", "finish_reason": "stop"}]}

    async def stream(self, path, body):
        self.read(body)
        yield {"choices": [{}], "usage": {"completion_tokens": body["max_tokens"]}}


async def test_a_benchmarks_requests_are_greedy_without_penalties():
    server = Server()
    await LoadGenerator(server, "model", 300, 0).request(4, 1)
    assert (server.sampling.temperature, server.sampling.has_penalty) == (0, False)


async def test_an_evaluation_samples_only_as_its_recipe_says(tmp_path):
    data = tmp_path / "data.json"
    data.write_text(json.dumps([{"question": "1 + 1?", "answer": "#### 2"}]))
    server = Server()
    settings = Evaluation(task="gsm8k", data=str(data), shots=0, temperature=1)
    await Evaluator(settings).run(server, ModelCard("model", 8192))
    assert server.sampling == SamplingParams(temperature=1)
