"""SDKs and agent frameworks, given only a URL, against a mesh with default settings.

The programs in frameworks/ run in an environment of their own, which `make test-clients` sets up.
"""

import functools
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.needs import need
from tests.support.processes import PATIENCE_S, Up
from tests.support.scripted import SCRIPTS, TAGS, save_scripted_model

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".tools" / "frameworks" / "bin" / "python"
MODEL = "some-lab/scripted"
# These keep two frameworks from calling their makers' hosts, and change none of their requests.
NO_OUTSIDE_CALLS = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
APIS = {
    "openai": ["chat", "responses"],
    "anthropic": ["messages"],
    "openai_agents": ["chat", "responses"],
    "pydantic_ai": ["chat", "responses", "messages"],
    "langchain": ["chat", "responses", "messages"],
    "litellm": ["chat", "responses", "messages"],
}
# A strict tool's grammar spells the call in other tokens, and the script goes on at the quote.
WEATHER = [
    *["Let me", " look.\n", "<tool_call>", '\n{"name": "get_weather", "arguments": {"city": '],
    *['"', "Par", "is", '"}}\n', "</tool_call>"],
]
OVERFLOW_ERRORS = {"langchain": "ContextOverflowError", "litellm": "ContextWindowExceededError"}


def each_api_of(frameworks):
    pairs = [(framework, api) for framework in frameworks for api in APIS[framework]]
    return pytest.mark.parametrize(("framework", "api"), pairs)


@pytest.fixture(scope="module")
def run_program(tmp_path_factory):
    need(PYTHON.exists(), "the frameworks; `make test-clients` installs them")
    scripts = SCRIPTS | {"weather": WEATHER}
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"), scripts, TAGS)
    with Up(model, workers__served_model_name=MODEL) as mesh:
        env = {
            "MODEL": MODEL,
            "OPENAI_BASE_URL": f"{mesh.url}/v1",
            "OPENAI_API_KEY": "unused",
            "ANTHROPIC_BASE_URL": mesh.url,
            "ANTHROPIC_API_KEY": "unused",
            **NO_OUTSIDE_CALLS,
        }

        @functools.cache
        def run(framework):
            command = [PYTHON, HERE / "frameworks" / f"with_{framework}.py"]
            return subprocess.run(
                command, capture_output=True, text=True, timeout=PATIENCE_S, env=os.environ | env
            )

        yield run


@pytest.fixture
def found(run_program, framework, api):
    run = run_program(framework)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])[api]


@each_api_of(APIS)
def test_a_framework_streams_an_answer(found):
    pieces = list(filter(None, found["pieces"]))
    assert "".join(pieces) == SCRIPTS["default"]
    assert len(pieces) > 1


@each_api_of(APIS)
def test_a_framework_finishes_a_tool_loop_streamed_and_not(found):
    assert found["loops"] == [{"cities": ["Paris"], "answer": SCRIPTS["result"]}] * 2


@each_api_of(APIS)
def test_a_framework_gets_a_typed_answer(found):
    assert found["typed"] in [{"on": True}, {"on": False}]


@each_api_of(OVERFLOW_ERRORS)
def test_a_framework_recognises_context_overflow_streamed_and_not(found, framework):
    whole, streamed = found["overflows"]
    assert OVERFLOW_ERRORS[framework] in whole
    assert OVERFLOW_ERRORS[framework] in streamed
