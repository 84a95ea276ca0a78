"""The published templates, each served with one small vocabulary."""

import functools
from pathlib import Path

import pytest
import transformers
from pdmesh.gateway.text.chat_template import ChatSettings, ChatTemplate

from tests.support.answers import save_vocabulary
from tests.support.published import published_template


@pytest.fixture(scope="session")
def reference_tokenizer(tmp_path_factory):
    folder = save_vocabulary(tmp_path_factory.mktemp("vocabulary"))
    transformers.AutoTokenizer.from_pretrained(folder, bos_token="<|start|>").save_pretrained(
        folder
    )
    return transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def served_template(reference_tokenizer):
    @functools.cache
    def load(name):
        settings = ChatSettings(chat_template=published_template(name))
        return ChatTemplate(Path(reference_tokenizer.name_or_path), settings)

    return load
