"""The model runner needs only the Model protocol, and leaves its input as it was."""

import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from pdmesh.engine.runner.graphs import GraphRunner
from pdmesh.engine.runner.model_runner import ModelRunner
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.kernels.reference.kernels import TorchKernels
from pdmesh.kv.geometry import CacheGroup, Geometry, KvDtype, Layout
from pdmesh.kv.memory import KvMemory
from pdmesh.kv.spans import StateCheckpoint, TokenSpan
from pdmesh.layers.forward_batch import ForwardBatch
from pdmesh.layers.parallel import Parallel
from pdmesh.layers.specs import CacheSlot
from pdmesh.sampling.params import SamplingParams
from tests.support import tiny
from tests.support.loaded import Loaded

CPU = torch.device("cpu")
GREEDY = SamplingParams()
WIDTH = 16


class MeanEmbeddingModel:
    """Predicts from a token's embedding less the mean embedding so far, which needs its cache."""

    parallel = Parallel()
    kv_scales = ()
    mtp_head = None
    geometry = Geometry(4, Layout.NHD, KvDtype.FLOAT32, (CacheGroup(1, 1, WIDTH, WIDTH),))

    def __init__(self):
        torch.manual_seed(0)
        self.kernels = TorchKernels(CPU, torch.float32)
        self.embeddings = torch.randn(tiny.VOCAB_SIZE, WIDTH)
        self.lm_head = torch.randn(WIDTH, tiny.VOCAB_SIZE)

    def prepare_batch(self, kv_memory, spans):
        return ForwardBatch(self.kernels, self.kernels.attention, self.parallel, kv_memory, spans)

    def hidden_states(self, batch, token_ids):
        values = self.embeddings[token_ids][:, None]
        zeros = torch.zeros_like(values)  # With equal scores, attention takes the mean.
        cache = batch.cache(CacheSlot(0, 0))
        batch.attention.write(cache, zeros, values)
        return values[:, 0] - 2 * batch.attention.attend(cache, zeros, 1.0)

    def logits(self, hidden):
        return hidden @ self.lm_head if len(hidden) else None

    def forward(self, batch, token_ids, sampled, every_row=False):
        hidden = self.hidden_states(batch, batch.int_tensor(token_ids))
        _, rows = batch.logit_rows(sampled)
        return hidden, self.logits(hidden[rows])

    def logits_without_cache(self, tokens):
        embedded = self.embeddings[tokens]
        means = embedded.cumsum(0) / torch.arange(1, len(tokens) + 1)[:, None]
        return (embedded - 2 * means) @ self.lm_head


def test_the_runner_serves_a_model_that_is_not_a_decoder():
    model = MeanEmbeddingModel()
    runner = ModelRunner(model, KvMemory(model.geometry, [8], CPU))
    tokens = tiny.prompt_of(10)
    for _ in range(6):
        tokens.append(int(model.logits_without_cache(tokens)[-1].argmax()))
    pages = [[5, 1, 7, 2, 0]]

    def step(span, token_ids, sampling=GREEDY, next_token=0, **options):
        sequence = SequenceInput(span, token_ids, sampling, next_token, 0, **options)
        (output,) = runner.run(ModelInput([sequence]))
        return output

    def ids(output):
        return [token.id for token in output.tokens]

    chunk = step(TokenSpan(0, 6, pages), tokens[:6], None, tokens[6], num_scores=0)
    logprobs = model.logits_without_cache(tokens).log_softmax(1)
    expected = [float(logprobs[at, tokens[at + 1]]) for at in range(6)]
    assert not chunk.tokens
    assert [token.logprob for token in chunk.scores] == pytest.approx(expected, abs=1e-4)
    assert ids(step(TokenSpan(6, 10, pages), tokens[6:10])) == tokens[10:11]
    overlapped = step(TokenSpan(10, 11, pages, is_prompt=False), [])
    assert ids(overlapped) == tokens[11:12]
    drafts = [tokens[12], tokens[13], tokens[14] ^ 1]
    verified = step(TokenSpan(11, 15, pages, False, len(drafts)), [tokens[11], *drafts])
    assert ids(verified) == tokens[12:15]
    assert ids(step(TokenSpan(14, 15, pages, is_prompt=False), [tokens[14]])) == tokens[15:]


class PaddedAttention:
    """Makes the reference attention refillable. The rows after its token spans are padding."""

    def __init__(self, kernels, page_size):
        self.kernels = kernels
        self.page_size = page_size
        self.num_rows = 0

    def refill(self, spans):
        self.attention = self.kernels.attention(spans, self.page_size)
        self.num_rows = len(spans)

    def write(self, cache, keys, values):
        if self.num_rows:
            self.attention.write(cache, keys[: self.num_rows], values[: self.num_rows])

    def attend(self, cache, queries, scale):
        out = torch.zeros(len(queries), WIDTH)
        if self.num_rows:
            out[: self.num_rows] = self.attention.attend(cache, queries[: self.num_rows], scale)
        return out


def test_decode_steps_of_a_model_that_is_not_a_decoder_run_as_padded_graphs():
    model = MeanEmbeddingModel()
    kernels = model.kernels
    kernels.refillable_attention = lambda rows, page_size, *_: PaddedAttention(kernels, page_size)
    kv_memory = KvMemory(model.geometry, [8], CPU)
    graphs = GraphRunner(model, kernels, kv_memory, lambda function: function, 4, 8)
    assert [shape.rows for shape in graphs.shapes] == [1, 2, 4]
    runner = ModelRunner(model, kv_memory, graphs)
    sequences = [tiny.prompt_of(length) for length in (1, 2, 5)]

    def step(is_prompt):
        inputs = []
        for index, tokens in enumerate(sequences):
            start = 0 if is_prompt else len(tokens) - 1
            span = TokenSpan(start, len(tokens), [[2 * index, 2 * index + 1]], is_prompt)
            inputs.append(SequenceInput(span, tokens[start:], GREEDY, 0, 0, key=index))
        for tokens, output in zip(sequences, runner.run(ModelInput(inputs)), strict=True):
            assert output.tokens[0].id == model.logits_without_cache(tokens)[-1].argmax()
            tokens.append(output.tokens[0].id)

    step(is_prompt=True)
    model.forward = None  # The decode steps can now run only as graphs.
    step(is_prompt=False)
    step(is_prompt=False)


def test_the_runner_imports_no_concrete_model():
    code = "import sys, pdmesh.engine.runner.model_runner; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "pdmesh.engine.runner.graphs" in modules
    assert "pdmesh.models.decoder" not in modules


@pytest.mark.parametrize("batched_sampling", [False, True])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("family", "algorithm"),
    [
        ("qwen3_moe", "ngram"),
        ("qwen3_5", "ngram"),
        ("qwen3_5", "nextn"),
        ("mimo", "nextn"),
        ("deepseek", "nextn"),
    ],
)
def test_a_step_leaves_its_input_unchanged(
    checkpoint, family, algorithm, backend, batched_sampling
):
    # Rank 0 runs a step while the event loop pickles the same input for the other ranks.
    folder = checkpoint(family)
    loaded = Loaded(folder, attention_backend=backend, speculative_algorithm=algorithm, page_size=8)
    runner = ModelRunner(loaded.model, loaded.kv_memory, batched_sampling=batched_sampling)
    num_to_draft = 2 if algorithm == "nextn" else 0
    prompt = tiny.prompt_of(30)
    tables = [loaded.page_table(list(range(first, first + 8))) for first in (0, 8)]
    constrained = SamplingParams(
        temperature=1.0,
        top_p=0.9,
        logprobs=2,
        repetition_penalty=1.2,
        logit_bias={5: 1.0},
        grammar="start: /[a-z]+/",
        answer_start=len(prompt),
    )

    masks = [bytes([0b01010101]) * tiny.VOCAB_SIZE] * 3

    def step(*sequences):
        sequences = [replace(sequence, masks=masks) for sequence in sequences]
        draft_steps = max(sequence.num_to_draft for sequence in sequences)
        model_input = ModelInput(list(sequences), [0, 1], draft_steps)
        before = pickle.dumps(model_input)
        outputs = runner.run(model_input)
        assert pickle.dumps(model_input) == before
        assert not any(output.is_non_finite for output in outputs)
        return [[token.id for token in output.tokens] for output in outputs]

    # A scored chunk that takes a state checkpoint, beside a whole prompt with a grammar.
    chunk = TokenSpan(0, 20, tables[0], checkpoints=[StateCheckpoint(16, 20)])
    _, (letter,) = step(
        SequenceInput(chunk, prompt[:20], None, prompt[20], 0, key=0, num_scores=1),
        SequenceInput(TokenSpan(0, 30, tables[1]), prompt, constrained, 0, 0, prompt[:], key=1),
    )
    # The rest of the prompt from that checkpoint, beside draft tokens under the grammar.
    rest = TokenSpan(16, 30, tables[0], restore_slot=20)
    verified = TokenSpan(30, 33, tables[1], is_prompt=False, num_draft_tokens=2)
    step(
        SequenceInput(rest, prompt[16:], GREEDY, 0, num_to_draft, key=0),
        SequenceInput(verified, [letter] * 3, constrained, 0, num_to_draft, [*prompt, letter], 1),
    )
    # Two overlapped steps, whose tokens the runner must supply.
    for start in (30, 31):
        overlapped = TokenSpan(start, start + 1, tables[0], is_prompt=False)
        (tokens,) = step(SequenceInput(overlapped, [], GREEDY, 0, 0, key=0))
        assert len(tokens) == 1
