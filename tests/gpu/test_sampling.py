"""A GPU's sampler takes a batch at once. It must choose what the sampler for one row does."""

import random

import numpy as np
import pytest
import torch

from pdmesh.engine.runner.batch_sampler import Draw, sample_batch
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.runner.sampler import sample
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kv.spans import TokenSpan
from pdmesh.sampling.params import SamplingParams
from tests.support import tiny
from tests.support.loaded import Loaded

VOCAB_SIZE = 500
CHOICES = {
    "temperature": [0, 0.3, 1, 2],
    "top_k": [0, 0, 1, 20, 9999],
    "top_p": [1, 1, 0.01, 0.9],
    "min_p": [0, 0, 0.2],
    "logprobs": [None, 0, 5, 20],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.5],
    "repetition_penalty": [1, 1, 1.7],
    "logit_bias": [{}, {}, {3: 4.0, 8: -100.0}],
    "min_tokens": [0, 0, 3],
    "withheld_token_ids": [[3], range(0, VOCAB_SIZE, 3), range(VOCAB_SIZE)],
}


def logprobs_of(token):
    return [token.logprob, *(other.logprob for other in token.top)]


def assert_same_tokens(found, expected):
    assert [token.id for token in found] == [token.id for token in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.HasField("logprob") == theirs.HasField("logprob")
        assert [other.id for other in ours.top] == [other.id for other in theirs.top]
        assert logprobs_of(ours) == pytest.approx(logprobs_of(theirs), abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_batched_sampling_matches_row_sampling_for_any_mix_of_parameters(device, seed):
    rng = random.Random(seed)
    logits = torch.randn(200, VOCAB_SIZE) * 2
    draws = []
    for row in rng.sample(range(200), 150):
        parameters = {name: rng.choice(values) for name, values in CHOICES.items()}
        sampling = SamplingParams(**parameters, seed=row, answer_start=100)
        allowed = np.arange(VOCAB_SIZE) % 3 == 0 if rng.random() < 0.3 else None
        history = rng.choices(range(VOCAB_SIZE), k=300)
        draws.append(Draw(row, sampling, 100 + seed, history, allowed))
    expected = [
        sample(logits[row], *rest, None if allowed is None else torch.from_numpy(allowed))
        for row, *rest, allowed in draws
    ]
    assert_same_tokens(sample_batch(logits.to(device), draws), expected)


def test_batched_sampling_matches_row_sampling_for_drafts_grammars_and_scored_prompts(
    model, reference, device
):
    prompt = tiny.prompt_of(9)
    answer = reference.greedy(prompt, 3)
    letters = [reference.tokenizer.encode(letter)[0] for letter in "abc"]
    masks = [np.packbits(np.arange(tiny.VOCAB_SIZE) == id_, bitorder="little") for id_ in letters]
    samplings_and_drafts = [
        (SamplingParams(logprobs=2), answer),
        (SamplingParams(), [answer[0], 5, answer[2]]),
        (SamplingParams(grammar='start: "abc"'), letters[:2]),
    ]
    sequences = []
    for index, (sampling, drafts) in enumerate(samplings_and_drafts):
        span = TokenSpan(0, 9 + len(drafts), [[index]], num_draft_tokens=len(drafts))
        sequences.append(
            SequenceInput(span, prompt + drafts, sampling, 0, 0, key=index, masks=masks)
        )
    sequences.append(
        SequenceInput(TokenSpan(0, 9, [[9]]), prompt, SamplingParams(), 0, 0, num_scores=2)
    )

    def run(device_name, batched):
        loaded = Loaded(model, device=device_name, dtype="float32", attention_backend="torch")
        runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=batched)
        return runner.run(ModelInput(sequences))

    by_row = run("cpu", batched=False)
    batched = run(str(device), batched=True)
    assert [len(output.tokens) for output in batched[:2]] == [4, 2]
    assert [token.id for token in batched[2].tokens] == letters
    assert len(batched[3].scores) == 8
    for expected, found in zip(by_row, batched, strict=True):
        assert_same_tokens(found.tokens + found.scores, expected.tokens + expected.scores)
