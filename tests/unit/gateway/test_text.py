"""The tokenizer, and the incremental detokenizer with its stop strings."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.text.detokenizer import IncrementalDetokenizer
from pdmesh.gateway.text.tokenizer import Tokenizer

from tests.support import tiny

TEXT = st.text("the o\né→😀", min_size=1, max_size=20)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model)


def stream(decode, prompt, ids, stops=(), needs_context=True):
    detokenizer = IncrementalDetokenizer(decode, prompt, stops, needs_context)
    deltas = []
    for count, id_ in enumerate(ids, 1):
        deltas.append(detokenizer.push(id_, is_last=count == len(ids)))
        if detokenizer.has_stopped:
            break
    return deltas


@settings(deadline=None, derandomize=True, max_examples=400)
@given(TEXT, TEXT, st.lists(st.text("the o\né😀", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_the_answer_up_to_the_first_stop_string(tokenizer, prompt, answer, stops):
    ids = tokenizer.encode(answer)
    deltas = stream(tokenizer.decode, tokenizer.encode(prompt), ids, stops)
    assert not tokenizer.needs_context
    assert deltas == stream(tokenizer.decode, tokenizer.encode(prompt), ids, stops, False)
    for count in range(1, len(ids) + 1):
        so_far = tokenizer.decode(ids[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert ("".join(deltas), len(deltas)) == (answer[: min(found)], count)
            return
    assert "".join(deltas) == answer


def test_text_is_held_only_while_it_could_be_a_stop_string(tokenizer):
    ids = [tokenizer.encode(character)[0] for character in "1<2<<"]
    assert stream(tokenizer.decode, [], ids, ["<>"]) == ["1", "", "<2", "", "<<"]


def test_a_leading_space_survives_a_decoder_that_strips_it():
    metaspace = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    metaspace.decoder = tokenizers.decoders.Metaspace()
    assert stream(metaspace.decode, [0], [1, 0]) == [" b", " a"]


def test_tokens_give_back_their_exact_bytes(tokenizer):
    text = "".join(map(chr, range(300))) + "😀<|end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_the_tokenizer_finds_the_end_of_sequence_token(tokenizer):
    assert tokenizer.eos_ids == {tiny.EOS}
