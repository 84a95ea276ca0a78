"""A GPU's sampler takes a batch at once. It must choose what the sampler for one row does."""

import random

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from pdmesh.engine.batch_sampler import Draw, sample_batch
from pdmesh.engine.grammars import Grammars
from pdmesh.engine.runner import Runner
from pdmesh.engine.sampler import sample
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.steps import Batch, Entry
from pdmesh.kv.spans import Span
from tests.support import tiny
from tests.support.loaded import Loaded

WIDTH = 500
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
}


def same_tokens(found, expected):
    assert [token.id for token in found] == [token.id for token in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.HasField("logprob") == theirs.HasField("logprob")
        assert [other.id for other in ours.top] == [other.id for other in theirs.top]
        logprobs = [[x.logprob for x in (token, *token.top)] for token in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_any_mix_of_settings(device, seed):
    chance, logits, draws = random.Random(seed), torch.randn(200, WIDTH) * 2, []
    for row in chance.sample(range(200), 150):
        own = {name: chance.choice(values) for name, values in CHOICES.items()}
        sampling = Sampling(**own, seed=row, answer_start=100)
        allowed = np.arange(WIDTH) % 3 == 0 if chance.random() < 0.3 else None
        draws.append(Draw(row, sampling, seed, chance.choices(range(WIDTH), k=300), allowed))
    expected = [
        sample(logits[row], *rest, None if allowed is None else torch.from_numpy(allowed))
        for row, *rest, allowed in draws
    ]
    same_tokens(sample_batch(logits.to(device), draws), expected)


def test_guesses_grammars_and_scored_prompts(model, reference, device):
    prompt, outcomes = tiny.prompt_of(9), []
    right = reference.greedy(prompt, 3)
    letters = Sampling(grammar=LLMatcher.grammar_from_regex("[a-c]+"), answer_start=9)
    cases = [
        (Sampling(logprobs=2), right),
        (Sampling(), [right[0], 5, right[2]]),
        (letters, [reference.tokenizer.encode(x)[0] for x in "a!b"]),
        (Sampling(grammar=letters.grammar, answer_start=0), []),
    ]
    for place, in_batches in [("cpu", False), (str(device), True)]:
        loaded = Loaded(model, device=place, dtype="float32", attention_backend="torch")
        runner = Runner(loaded.model, loaded.pool, Grammars(model, tiny.VOCAB_SIZE))
        runner._in_batches = in_batches
        entries = [
            Entry(
                Span(0, 9 + len(guesses), [[i]], True, len(guesses)),
                prompt + guesses,
                own,
                0,
                0,
                prompt,
                i,
            )
            for i, (own, guesses) in enumerate(cases)
        ]
        entries.append(Entry(Span(0, 9, [[9]]), prompt, Sampling(), 0, 0, num_scores=2))
        outcomes.append(runner.run(Batch(entries)))
    assert [len(outcome.tokens) for outcome in outcomes[1][:2]] == [4, 2]
    assert [bool(outcome.error) for outcome in outcomes[1]] == [False, False, False, True, False]
    assert len(outcomes[1][4].scores) == 8
    for expected, found in zip(*outcomes, strict=True):
        same_tokens(found.tokens + found.scores, expected.tokens + expected.scores)
