"""Where a model's chat template and its BOS token come from."""

import json
import pickle
import shutil

import pytest
import tokenizers
import transformers
from pdmesh.gateway.request import Chat, Request, Tool, Tools
from pdmesh.gateway.text.chat_template import ChatSettings, ChatTemplate
from pdmesh.gateway.text.tokenizer import Tokenizer

from pdmesh.checkpoint.fingerprint import tokenizer_digest
from pdmesh.errors import RequestError, StartupError
from pdmesh.sampling.params import SamplingParams
from tests.support.answers import USER, preprocessor_of, save_vocabulary

BODY = "{% for m in messages %}{{ m.content }}{% endfor %}"
WITH_TOOLS = "<tool_call>{{ tools | tojson }}" + BODY
BOS = "<|start|>"
BOS_ID = 1


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    return save_vocabulary(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture
def folder(vocabulary, tmp_path):
    folder = shutil.copytree(vocabulary, tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    return folder


def configure(folder, **keys):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_the_setting_takes_a_template_or_its_file(vocabulary, tmp_path):
    (tmp_path / "own.jinja").write_text("own:" + BODY)
    (tmp_path / "own.json").write_text(json.dumps({"chat_template": "own:" + BODY}))
    for setting in ("own:" + BODY, str(tmp_path / "own.jinja"), str(tmp_path / "own.json")):
        template = ChatTemplate(vocabulary, ChatSettings(chat_template=setting))
        assert template.render(Chat([USER])) == "own:hello"


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("/no/such.jinja", "/no/such.jinja: No such file or directory; --chat-template takes"),
        ("/", "Is a directory"),
        ("/dev/null", "holds no Jinja template"),
        ("{% if %}", "can't read the chat template in --chat-template"),
    ],
)
def test_a_setting_that_gives_no_template_stops_the_start(vocabulary, setting, message):
    with pytest.raises(StartupError, match=message):
        ChatTemplate(vocabulary, ChatSettings(chat_template=setting))


def test_a_background_job_gets_the_text_that_was_read_at_start_up(vocabulary, tmp_path):
    path = tmp_path / "own.jinja"
    path.write_text("own:" + BODY)
    template = ChatTemplate(vocabulary, ChatSettings(chat_template=str(path)))
    path.unlink()
    assert pickle.loads(pickle.dumps(template)).render(Chat([USER])) == "own:hello"


@pytest.mark.parametrize("has_files", [False, True])
def test_a_chat_with_tools_takes_the_template_named_tool_use(folder, has_files):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    reference.chat_template = {"default": "plain:" + BODY, "tool_use": WITH_TOOLS}
    reference.save_pretrained(folder, save_jinja_files=has_files)
    assert (folder / "additional_chat_templates").is_dir() == has_files
    template = ChatTemplate(folder)
    tools = [{"type": "function", "function": {"name": "f"}}]
    expected = reference.apply_chat_template([USER], tools, tokenize=False)
    assert template.render(Chat([USER], Tools([Tool("f")]))) == expected
    assert template.render(Chat([USER], Tools([Tool("f")], "none"))) == "plain:hello"


def test_a_processors_template_serves_where_the_tokenizer_has_none(folder):
    with pytest.raises(RequestError, match="no chat template"):
        ChatTemplate(folder).render(Chat([USER]))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "json:" + BODY}))
    assert ChatTemplate(folder).render(Chat([USER])) == "json:hello"
    configure(folder, chat_template="config:" + BODY)
    assert ChatTemplate(folder).render(Chat([USER])) == "config:hello"


def with_bos(folder, add_bos_token, is_in_library):
    configure(folder, bos_token={"content": BOS}, add_bos_token=add_bos_token, add_eos_token=True)
    if is_in_library:
        library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        library.post_processor = tokenizers.processors.TemplateProcessing(
            f"{BOS} $A", special_tokens=[(BOS, BOS_ID)]
        )
        library.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize("is_in_library", [False, True])
@pytest.mark.parametrize("add_bos_token", [None, False, True])
def test_add_bos_token_wins_over_tokenizer_json(folder, add_bos_token, is_in_library):
    tokenizer = Tokenizer(with_bos(folder, add_bos_token, is_in_library))
    bare = tokenizer.library.encode("hello", add_special_tokens=False).ids
    has_bos = is_in_library if add_bos_token is None else add_bos_token
    assert tokenizer.encode("hello") == ([BOS_ID, *bare] if has_bos else bare)
    assert tokenizer.encode("hello", add_special_tokens=False) == bare
    assert tokenizer.digest == tokenizer_digest(folder)


@pytest.mark.parametrize("is_in_library", [False, True])
@pytest.mark.parametrize("adds_special_tokens", [None, True])
def test_a_chat_never_has_two_bos_tokens(folder, is_in_library, adds_special_tokens):
    with_bos(folder, True, is_in_library)
    preprocessor = preprocessor_of(folder, chat_template="{{ bos_token }}" + BODY)
    request = Request(
        "", None, [Chat([USER])], SamplingParams(), adds_special_tokens=adds_special_tokens
    )
    (prompt,) = preprocessor.prepare(request).prompts
    assert preprocessor.tokenizer.decode(list(prompt), skip_special=False) == f"{BOS}hello"
