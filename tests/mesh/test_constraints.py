"""`min_tokens`, choices, regexes, grammars and loosened schemas, from a request to its answer."""

import re
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

HELLO = [{"role": "user", "content": "hello"}]
GREETING = "Hello there, and welcome."


class Shelf(pydantic.BaseModel):
    tags: set[str]
    where: Path
    counts: dict[Literal["a", "b"], int]


@pytest.fixture(scope="module")
def client(scripted_mesh):
    url = scripted_mesh.url + "/v1"
    with openai.OpenAI(api_key="unused", max_retries=0, base_url=url) as client:
        yield client


def ask(client, **fields):
    """Returns the text, the finish reason and the number of tokens, which a stream must match."""
    body = {"model": "scripted", "messages": HELLO, "temperature": 0, "extra_body": fields}
    whole = client.chat.completions.create(**body)
    chunks = client.chat.completions.create(**body, stream=True)
    (choice,) = whole.choices
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == choice.message.content
    return choice.message.content, choice.finish_reason, whole.usage.completion_tokens


def test_an_answer_goes_on_until_it_has_min_tokens(client):
    text, reason, num_tokens = ask(client)
    assert (text, reason) == (GREETING, "stop")
    assert ask(client, min_tokens=num_tokens - 1) == (text, reason, num_tokens)
    assert ask(client, min_tokens=num_tokens + 2) == (text + '"""', "stop", num_tokens + 3)


def test_the_first_token_cannot_be_a_stop_token_under_min_tokens(scripted_mesh):
    (first,) = scripted_mesh.tokens("<|say default|>", 1)
    found = scripted_mesh.tokens("<|say default|>", 3, stop_token_ids=[first], min_tokens=3)
    assert len(found) == 3
    assert first not in found


def test_min_tokens_beyond_the_context_is_refused_by_name(client):
    with pytest.raises(openai.BadRequestError, match="maximum context length") as raised:
        ask(client, min_tokens=2**20)
    assert raised.value.param == "min_tokens"


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"choice": [GREETING, "No."]}, re.escape(GREETING)),
        ({"choice": ['a.*<|end|>"']}, re.escape('a.*<|end|>"')),
        ({"regex": r"\d{3}-[a-c]"}, r"\d{3}-[a-c]"),
        ({"grammar": 'root ::= "(" (root | "}") ")"'}, r"\(\}\)"),
        ({"grammar": 'start: "x" DIGIT\n%import common.DIGIT'}, r"x\d"),
    ],
)
def test_a_constraint_decides_the_answer_and_may_end_it_before_min_tokens(
    client, constraint, pattern
):
    text, reason, _ = ask(client, structured_outputs=constraint, min_tokens=40)
    assert re.fullmatch(pattern, text)
    assert reason == "stop"


def test_a_bad_grammar_is_refused_by_its_field(client):
    with pytest.raises(openai.BadRequestError, match='line 1: unknown name: "b"') as raised:
        ask(client, structured_outputs={"grammar": "start: b"})
    assert raised.value.param == "structured_outputs"


def test_pydantics_schemas_are_enforced_as_far_as_they_can_be_unless_strict(client):
    form = {"name": "shelf", "schema": Shelf.model_json_schema()}
    form["schema"]["properties"]["tags"]["maxItems"] = 2
    text, _, _ = ask(client, response_format={"type": "json_schema", "json_schema": form})
    Shelf.model_validate_json(text)
    with pytest.raises(openai.BadRequestError, match="uniqueItems at #/properties/tags can't"):
        client.chat.completions.parse(model="scripted", messages=HELLO, response_format=Shelf)
