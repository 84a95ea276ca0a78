"""An answer's text is the tokenizer's own decoding, up to its first stop string."""

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from pdmesh.gateway.request import Request
from tokenizers import decoders, normalizers

from pdmesh.sampling.params import SamplingParams
from tests.support import tiny
from tests.support.answers import chat_request, outputs_of, preprocessor_of, save_vocabulary

TEXT = st.text("the o\né中😀", min_size=1, max_size=20)
PIECES = ["▁", "a", "t", "h", "e", "o", "▁Hello", "▁there", "th", "▁t"]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return preprocessor_of(save_vocabulary(tmp_path_factory.mktemp("byte_level")))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """It is built as Llama 2's and Mistral's are, with byte fallback."""
    spellings = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    merges = [("t", "h"), ("▁", "t")]
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    library.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    library.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=library, bos_token="<s>", eos_token="</s>", chat_template=tiny.TEMPLATE
    ).save_pretrained(folder)
    return preprocessor_of(folder)


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece"])
def either(request):
    return request.getfixturevalue(request.param)


def completion(prompt="a", **fields):
    return Request("", None, [prompt], SamplingParams(), **fields)


def deltas_of(model, request, token_ids, is_cut_off=True, interval=1):
    return [each.text for each in outputs_of(model, request, token_ids, is_cut_off, interval)]


def text_of(*arguments, **options):
    return "".join(deltas_of(*arguments, **options))


@settings(deadline=None, derandomize=True, max_examples=150)
@given(data=st.data(), prompt=TEXT, interval=st.integers(1, 9), skips=st.booleans())
def test_streamed_text_is_the_tokenizers_own_decoding(either, data, prompt, interval, skips):
    tokenizer = either.tokenizer
    whole = [[each] for each in range(tokenizer.size) if "\ufffd" not in tokenizer.decode([each])]
    runs = data.draw(st.lists(st.sampled_from(whole) | TEXT.map(tokenizer.encode), min_size=1))
    token_ids = [token_id for run in runs for token_id in run]
    chat = chat_request(skips_special_tokens=skips)
    assert text_of(either, chat, token_ids, interval=interval) == tokenizer.decode(token_ids, skips)
    continued = text_of(either, completion(prompt, skips_special_tokens=skips), token_ids)
    assert prompt + continued == tokenizer.decode(tokenizer.encode(prompt) + token_ids, skips)


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.lists(st.tuples(st.integers(0, tiny.VOCAB_SIZE + 5), st.integers(1, 20)), min_size=1))
def test_any_bytes_stream_as_a_byte_level_tokenizer_decodes_them(byte_level, runs):
    token_ids = [token_id for token_id, count in runs for _ in range(count)]
    assert text_of(byte_level, completion(), token_ids) == byte_level.tokenizer.decode(token_ids)


@pytest.mark.parametrize("ending", [[], ["a"], ["<0xFF>"] * 40 + ["a"]])
def test_a_stray_byte_does_not_undo_the_characters_before_it(sentencepiece, ending):
    spellings = ["<0xE4>", "<0xB8>", "<0xAD>", "<0xE4>", *ending]
    token_ids = list(map(sentencepiece.tokenizer.library.token_to_id, spellings))
    expected = "中\ufffd" + "".join(ending).replace("<0xFF>", "\ufffd")
    assert text_of(sentencepiece, chat_request(), token_ids) == expected


@pytest.mark.parametrize(
    ("request_", "expected"),
    [(chat_request(), "Hello there"), (completion("中中"), " Hello there")],
    ids=["chat", "completion"],
)
def test_only_an_answer_that_continues_a_text_begins_with_a_space(
    sentencepiece, request_, expected
):
    token_ids = list(map(sentencepiece.tokenizer.library.token_to_id, ["▁Hello", "▁there"]))
    assert text_of(sentencepiece, request_, token_ids) == expected


@settings(deadline=None, derandomize=True, max_examples=300)
@given(TEXT, st.lists(st.text("the o\né😀", min_size=1, max_size=3), max_size=2))
def test_streamed_text_is_the_answer_up_to_the_first_stop_string(byte_level, answer, stops):
    tokenizer = byte_level.tokenizer
    token_ids = tokenizer.encode(answer)
    deltas = deltas_of(byte_level, completion(stop=stops), token_ids)
    for count in range(1, len(token_ids) + 1):
        so_far = tokenizer.decode(token_ids[:count])
        if found := [so_far.index(stop) for stop in stops if stop in so_far]:
            assert ("".join(deltas), len(deltas)) == (answer[: min(found)], count)
            return
    assert "".join(deltas) == answer


def test_text_is_held_only_while_it_could_be_a_stop_string(byte_level):
    token_ids = byte_level.tokenizer.encode("1<2<<")
    assert deltas_of(byte_level, completion(stop=["<>"]), token_ids) == ["1", "", "<2", "", "<<"]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"stop": ["<>"], "includes_stop": True}, "1<>"),
        ({"stop": ["<>"], "min_tokens": 3}, "1<>2"),
        ({"stop": ["<>"], "min_tokens": 2}, "1"),
        ({"skips_special_tokens": False}, "1<>2<>3"),
        ({"skips_special_tokens": False, "includes_stop": True}, "1<>2<>3<|end|>"),
    ],
)
def test_a_request_decides_what_becomes_of_its_stop(byte_level, fields, expected):
    token_ids = byte_level.tokenizer.encode("1<>2<>3")
    assert text_of(byte_level, completion(**fields), token_ids, is_cut_off=False) == expected


def test_tokens_give_back_their_exact_bytes(byte_level):
    tokenizer = byte_level.tokenizer
    text = "".join(map(chr, range(300))) + "😀<|end|>"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


def test_the_tokenizer_finds_the_end_of_sequence_token(byte_level):
    assert byte_level.tokenizer.eos_ids == {tiny.EOS}
