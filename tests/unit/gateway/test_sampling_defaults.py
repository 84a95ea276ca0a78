"""A parameter that a request leaves out comes from the checkpoint's generation_config.json."""

import json
import logging
from dataclasses import replace

import pytest
from pdmesh.gateway.openai.requests import CompletionBody
from pdmesh.gateway.rpc.requests import read_request
from pdmesh.gateway.sampling_defaults import SamplingDefaults

from pdmesh.client.requests import generate_request
from pdmesh.config.settings import GatewaySettings
from pdmesh.errors import RequestError, StartupError
from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.inference_pb2 import GenerateRequest

CONFIG = {
    "temperature": 0.6,
    "top_k": 20,
    "top_p": 0.9,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.5,
    "frequency_penalty": 0.25,
}
OPENAI = SamplingParams(temperature=1)


def read(folder, config, **settings):
    (folder / "generation_config.json").write_text(json.dumps(config))
    return SamplingDefaults.read(GatewaySettings(model="org/m", **settings), folder)


def over_http(defaults, **fields):
    body = CompletionBody.parse(json.dumps({"prompt": "a", "seed": 0} | fields).encode())
    return body.to_request(defaults).sampling


def through_the_client(defaults, **fields):
    return read_request(generate_request(["a"], 1, {"seed": 0} | fields), "", defaults).sampling


@pytest.mark.parametrize("sampling_of", [over_http, through_the_client])
def test_a_request_takes_each_default_that_it_does_not_set_even_to_zero(tmp_path, sampling_of):
    defaults = read(tmp_path, CONFIG | {"do_sample": False, "max_new_tokens": 5})
    expected = SamplingParams(**CONFIG)
    assert sampling_of(defaults) == sampling_of(defaults, **dict.fromkeys(CONFIG)) == expected
    for name in CONFIG:
        neutral = {name: getattr(OPENAI, name)}
        assert sampling_of(defaults, **neutral) == replace(expected, **neutral)
    assert sampling_of(defaults, top_k=-1).top_k == 0


def test_explicit_zeros_may_name_only_a_field_that_needs_it(tmp_path):
    with pytest.raises(RequestError, match="explicit_zeros: it may name only top_k"):
        read_request(GenerateRequest(prompt="a", explicit_zeros=["topk"]), "", read(tmp_path, {}))


def test_the_defaults_are_logged_with_the_models_name(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        read(tmp_path, {"top_k": 1, "temperature": None})
    (message,) = caplog.messages
    assert message.startswith("org/m: the sampling defaults are top_k=1, from generation_config")


def test_openais_defaults_apply_without_the_file_or_when_the_setting_asks(tmp_path):
    assert over_http(SamplingDefaults.read(GatewaySettings(model="m"), tmp_path)) == OPENAI
    assert over_http(read(tmp_path, CONFIG | {"top_p": 7}, sampling_defaults="openai")) == OPENAI


@pytest.mark.parametrize("bad", [{"top_p": 7}, {"top_k": 0.5}, {"top_k": -9}, {"min_p": "high"}])
def test_a_bad_default_stops_the_start_and_names_the_way_out(tmp_path, bad):
    (name,) = bad
    with pytest.raises(StartupError, match=rf"config.json has a bad {name}: .*_defaults=openai"):
        read(tmp_path, bad)
