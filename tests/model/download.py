"""Fetches the default model and, with --all, three others, for tests that then run offline."""

import sys

from pdmesh.checkpoint.files import locate
from pdmesh.config.settings import DEFAULT_MODEL

TOOL_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GPT2 = "openai-community/gpt2"

if __name__ == "__main__":
    locate(DEFAULT_MODEL, weights=True)
    if "--all" in sys.argv:
        for model in (TOOL_MODEL, GRANITE, GPT2):
            locate(model, weights=True)
