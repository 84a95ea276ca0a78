"""The gateway serves a model without knowing its architecture."""

import json
import shutil
import subprocess
import sys

import pytest
from pdmesh.gateway.served_model import ServedModel

from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError


def test_a_model_that_has_no_family_here_is_tokenized_within_its_vocabulary(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    config = {"architectures": ["GPT2LMHeadModel"], "vocab_size": 320, "n_positions": 1024}
    (folder / "config.json").write_text(json.dumps(config))
    served = ServedModel(GatewaySettings(model=str(folder)), folder)
    preprocessor = served.preprocessor()
    token_ids = preprocessor.tokenize("the fox", "prompt", add_special_tokens=True)
    assert preprocessor.detokenize(token_ids, "tokens") == "the fox"
    assert served.max_context_length == 1024
    with pytest.raises(RequestError, match="token 320 is outside the vocabulary of 320"):
        preprocessor.detokenize([320], "tokens")


def test_the_gateway_imports_no_model_family():
    check = "import sys, pdmesh.gateway.app; assert 'pdmesh.models' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
