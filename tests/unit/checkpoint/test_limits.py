"""A model's vocabulary and context length, read without knowing its architecture."""

import json

import pytest
import transformers

from pdmesh.checkpoint.limits import ModelLimits, read_limits
from pdmesh.errors import StartupError
from pdmesh.models.families import FAMILIES, read_spec
from tests.support import families, tiny

YARN = {"rope_type": "yarn", "factor": 4.0}
OVERRIDES = {
    "none": {},
    "sizes": {"vocab_size": 512, "max_position_embeddings": 777},
    "yarn": {"rope_scaling": YARN},
    "yarn by its older key": {"rope_scaling": {"type": "yarn", "factor": 2.5}},
    "yarn from a shorter context": {"rope_scaling": YARN | {"original_max_position_embeddings": 8}},
    "linear": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
}
CASES = {f"{name}, {how}": (name, OVERRIDES[how]) for name in FAMILIES for how in OVERRIDES}
CASES["yarn by layer type"] = (
    "MiMoV2FlashForCausalLM",
    {"rope_scaling": {"full_attention": YARN, "sliding_attention": {}}},
)
CASES["an override inside text_config"] = (
    "Qwen3_5ForConditionalGeneration",
    {"text_config": {"max_position_embeddings": 555}},
)
TINY_KEYS = {family.name: family.config for family in families.FAMILIES.values()}


def save_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def tiny_config(architecture):
    family, _, task = architecture.partition("For")
    family = "MiMoV2Flash" if family == "MiMoV2" else family  # transformers has no MiMo-V2.5.
    config_class = f"{family}TextConfig" if family.startswith("Qwen3_5") else f"{family}Config"
    keys = getattr(transformers, config_class)(**tiny.SHAPE | TINY_KEYS.get(family, {})).to_dict()
    if task == "ConditionalGeneration":
        keys = {"text_config": keys}
    return keys | {"architectures": [architecture]}


@pytest.mark.parametrize(("architecture", "overrides"), CASES.values(), ids=CASES)
def test_the_limits_equal_those_of_the_models_own_family(tmp_path, architecture, overrides):
    folder = save_config(tmp_path, tiny_config(architecture))
    spec = read_spec(folder, "m", overrides)
    expected = ModelLimits(spec.config.vocab_size, spec.context_length)
    assert read_limits(folder, "m", overrides) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (transformers.GPT2Config, ModelLimits(50257, 1024)),
        (transformers.BloomConfig, ModelLimits(250880, None)),
    ],
)
def test_limits_are_read_for_an_architecture_that_has_no_family(tmp_path, config, expected):
    assert read_limits(save_config(tmp_path, config().to_dict()), "m") == expected


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({}, "config.json vocab_size: Field required"),
        ({"vocab_size": 0}, "config.json vocab_size is 0: Input should be greater than 0"),
        ({"vocab_size": 9, "n_positions": "long"}, "config.json n_positions is 'long'"),
        ({"text_config": 1}, "text_config must be an object"),
        ({"vocab_size": 9, "n_positions": 9, "rope_scaling": 2}, "rope_scaling must be an object"),
    ],
)
def test_a_config_without_usable_limits_is_refused_by_its_key(tmp_path, config, reason):
    with pytest.raises(StartupError, match=f"can't serve model m: {reason}"):
        read_limits(save_config(tmp_path, config), "m")
