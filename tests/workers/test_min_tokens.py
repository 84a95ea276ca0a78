"""No stop token is drawn before `min_tokens`, whichever worker or kind of step draws there."""

import grpc
import pytest

from tests.support import tiny

PROMPTS = [[5, 6, 7], [9, 8, 7]]
MAX_TOKENS = 125
MIN_TOKENS = 110
STOP = 20
WANTS_TO_STOP = {"logit_bias": {STOP: 100}, "withheld_token_ids": [tiny.EOS, STOP]}
NEVER_STOPS = {"logit_bias": {STOP: -100, tiny.EOS: -100}}


async def ids_of(mesh, prompts, count, sampling, **options):
    answers = await mesh.answers(
        prompts, count, sampling, stop_token_ids=[tiny.EOS, STOP], **options
    )
    return [[token.id for token in answer] for answer in answers]


@pytest.mark.parametrize(
    "decode",
    [{"speculative_algorithm": "ngram"}, {"overlap_scheduling": True}],
    ids=["speculation", "overlap"],
)
async def test_a_model_that_wants_to_stop_does_so_right_after_min_tokens(pair, predictable, decode):
    """The pool holds only one whole answer, so the other is retracted and prefilled again."""
    async with pair(predictable["dense"], {}, decode | {"max_total_tokens": 144}) as mesh:
        expected = [
            [*answer, STOP]
            for prompt in PROMPTS
            for answer in await ids_of(mesh, [prompt], MIN_TOKENS, NEVER_STOPS)
        ]
        before = mesh.status
        sampling = WANTS_TO_STOP | {"min_tokens": MIN_TOKENS}
        assert await ids_of(mesh, PROMPTS, MAX_TOKENS, sampling) == expected
        assert mesh.status.requests_retracted > before.requests_retracted
        has_drafted = mesh.status.guesses_accepted > before.guesses_accepted
        assert has_drafted == ("speculative_algorithm" in decode)

        # After a failover, the prefill worker draws the next token.
        for num_sent in (MIN_TOKENS - 1, MIN_TOKENS):
            sent = expected[0][:num_sent]
            (rest,) = await ids_of(mesh, PROMPTS[:1], MAX_TOKENS, sampling, answer_token_ids=sent)
            assert sent + rest == expected[0]


async def test_a_grammar_goes_on_while_it_can_and_then_ends_the_answer(pair, model, reference):
    sampling = {"logit_bias": {tiny.EOS: 100}, "withheld_token_ids": [tiny.EOS], "temperature": 1}
    async with pair(model, {}, {}) as mesh:
        for min_tokens, expected in ((0, ""), (1, "x"), (9, "xxx")):
            own = sampling | {"grammar": "start: /x{0,3}/", "min_tokens": min_tokens}
            (answer,) = await ids_of(mesh, PROMPTS[:1], 12, own)
            assert (reference.tokenizer.decode(answer[:-1]), answer[-1]) == (expected, tiny.EOS)

        outside = {"min_tokens": 1, "withheld_token_ids": [tiny.VOCAB_SIZE]}
        with pytest.raises(grpc.RpcError, match=r"withheld_token_ids: .* outside the vocabulary"):
            await mesh.answers(PROMPTS[:1], 2, outside)
