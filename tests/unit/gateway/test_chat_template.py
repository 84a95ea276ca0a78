"""Rendering chats with a model's template, and keeping that template in its sandbox."""

import shutil

import pytest
from pdmesh.gateway.request import Chat, Tool, Tools
from pdmesh.gateway.text.chat_template import ChatTemplate
from pdmesh.gateway.text.messages import template_call, template_message
from pdmesh.gateway.text.tokenizer import Tokenizer

from pdmesh.errors import RequestError

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "héllo"}]
TOOLS = Tools([Tool("f", "Does it.", {"type": "object"})])
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'


@pytest.fixture
def folder(model, tmp_path):
    return shutil.copytree(model, tmp_path / "model")


def test_a_chat_is_tokenized_as_transformers_does(model, reference):
    expected = reference.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    text = ChatTemplate(model).render(Chat(CHAT))
    assert Tokenizer(model).encode(text, add_special_tokens=False) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_the_requests_error(folder, template, message):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match=message):
        ChatTemplate(folder).render(Chat(CHAT))


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.getcwd() }}",
        "{{ raise_exception.__globals__['os'].getcwd() }}",
        "{{ messages.clear() }}",
        "{% include 'config.json' %}",
        "{{ range(10**9) | list }}",
    ],
)
def test_a_chat_template_stays_in_its_sandbox(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(RequestError, match="the chat template refused"):
        ChatTemplate(folder).render(Chat([{"role": "user", "content": "a"}]))


def chat_with_a_tool_call():
    messages = [
        template_message("assistant", None, tool_calls=[template_call("1", "f", '{"n": 1}')]),
        template_message("tool", "done"),
    ]
    return Chat(messages, TOOLS)


def test_a_template_that_knows_no_tools_is_told_of_them_in_text(model):
    text = ChatTemplate(model).render(chat_with_a_tool_call())
    assert all(part in text for part in ("system\nYou can call", '"Does it."', CALL, "\ndone\n"))


def test_a_template_that_knows_tools_is_given_them_as_objects(folder):
    (folder / "chat_template.jinja").write_text(
        "{{ tools[0].function.name }}<tool_call>{% set call = messages[0].tool_calls[0].function %}"
        "{{ call.name }}{{ call.arguments.values() | join }}{{ messages[1].content }}"
    )
    assert ChatTemplate(folder).render(chat_with_a_tool_call()) == "f<tool_call>f1done"
