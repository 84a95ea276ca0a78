import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Chat
from pdmesh.gateway.text import TextStream
from pdmesh.gateway.tokenizer import Tokenizer

from pdmesh.errors import RequestError
from tests.support import tiny

TEXT = st.text("the o\né→😀", min_size=1, max_size=20)
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo"}]


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model)


def stream(decode, prompt, ids, stops=(), needs_context=True):
    text, pieces = TextStream(decode, prompt, stops, needs_context), []
    for count, id_ in enumerate(ids, 1):
        pieces.append(text.push(id_, last=count == len(ids)))
        if text.stopped:
            break
    return pieces


@settings(deadline=None, derandomize=True, max_examples=400)
@given(TEXT, TEXT, st.lists(st.text("the o\né😀", min_size=1, max_size=3), max_size=2))
def test_a_stream_is_the_text_up_to_the_first_stop_string(tokenizer, prompt, answer, stops):
    ids = tokenizer.encode(answer)
    pieces = stream(tokenizer.decode, tokenizer.encode(prompt), ids, stops)
    assert not tokenizer.needs_context
    assert pieces == stream(tokenizer.decode, tokenizer.encode(prompt), ids, stops, False)
    for count in range(1, len(ids) + 1):
        so_far = tokenizer.decode(ids[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert ("".join(pieces), len(pieces)) == (answer[: min(found)], count)
            return
    assert "".join(pieces) == answer


def test_text_is_held_only_while_it_could_be_a_stop_string(tokenizer):
    ids = [tokenizer.encode(character)[0] for character in "1<2<<"]
    assert stream(tokenizer.decode, [], ids, ["<>"]) == ["1", "", "<2", "", "<<"]


def test_a_leading_space_survives_a_decoder_that_strips_it():
    pieces = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    pieces.decoder = tokenizers.decoders.Metaspace()
    assert stream(pieces.decode, [0], [1, 0]) == [" b", " a"]


def test_tokens_give_back_their_exact_bytes(tokenizer):
    text = "".join(map(chr, range(300))) + "😀<|end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_a_chat_is_tokenized_as_transformers_does(tokenizer, reference):
    expected = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert tokenizer.encode(tokenizer.render(Chat(CHAT)), False) == expected["input_ids"]
    assert tokenizer.eos_ids == {tiny.EOS}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_the_requests_error(model, tmp_path, template, message):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match=message):
        Tokenizer(folder).render(Chat(CHAT))
