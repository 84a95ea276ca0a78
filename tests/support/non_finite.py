"""A checkpoint with a token whose embedding is NaN, and checks that it harms no other request."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams
from tests.support import tiny

NAN_TOKEN = 1
"""No prompt of `tiny.prompt_of` has it."""
NOT_FINITE = "the model computed NaN or infinite logits for this request"


def with_nan_embedding(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        for name, tensor in tensors.items():
            if name.endswith("embed_tokens.weight"):
                tensor[NAN_TOKEN] = torch.nan
        save_file(tensors, path, {"format": "pt"})
    return folder


def check_steps_beside_and_after_nan(loaded, batched_sampling):
    """A clean sequence gets the same tokens alone, beside a spoiled one, and in its pages."""
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=batched_sampling)
    sampling = SamplingParams(temperature=1, top_k=20, logprobs=1)

    def run(*prompts_and_pages):
        """Returns each sequence's outputs from a prompt step and a decode step."""
        tables = [loaded.page_table(pages) for _, pages in prompts_and_pages]
        sequences = [list(prompt) for prompt, _ in prompts_and_pages]
        steps = []
        for is_prompt in (True, False):
            inputs = []
            for tokens, table in zip(sequences, tables, strict=True):
                start = 0 if is_prompt else len(tokens) - 1
                span = TokenSpan(start, len(tokens), table, is_prompt)
                inputs.append(SequenceInput(span, tokens[start:], sampling, 0, 0))
            steps.append(runner.run(ModelInput(inputs)))
            for tokens, output in zip(sequences, steps[-1], strict=True):
                tokens.append(output.tokens[0].id)
        return [
            [None if output.is_non_finite else output.tokens[0].id for output in outputs]
            for outputs in zip(*steps, strict=True)
        ]

    clean = tiny.prompt_of(5)
    spoiled = [NAN_TOKEN, *tiny.prompt_of(18)]
    (alone,) = run((clean, [0, 1]))
    assert None not in alone
    assert run((spoiled, [2, 3]), (clean, [4, 5])) == [[None, None], alone]
    assert run((clean, [2, 3])) == [alone]


def check_nan_fails_only_its_own_request(mesh, reference):
    """The mesh's prefill worker must compute 100 tokens in several chunks."""
    prefix = tiny.prompt_of(70)
    spoiled = [*prefix, NAN_TOKEN, *tiny.prompt_of(29)]
    failures = [
        mesh.request(spoiled, 4),
        mesh.request(spoiled, 1, temperature=1),
        mesh.request(spoiled, 0, echo=True, logprobs=1),
        # The first token is NAN_TOKEN, so the decode worker's first step fails.
        mesh.request(tiny.prompt_of(40), 4, logit_bias={NAN_TOKEN: 100}),
    ]
    for response in failures:
        assert response.status_code == 500, response.text
        error = response.json()["error"]
        assert (error["message"], error["param"]) == (NOT_FINITE, None)
    mesh.await_idle()
    for prompt in [*map(tiny.prompt_of, (3, 20, 33)), [*prefix, 5]]:
        expected = reference.greedy(prompt, 2)
        assert expected[0] != NAN_TOKEN
        assert mesh.tokens(prompt, 2) == expected
    assert not any(worker["handoffs_failed"] for worker in mesh.workers().values())
    assert mesh.metric("pdmesh_failovers_total") == 0
