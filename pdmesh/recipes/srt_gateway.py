"""Translates the options of SGLang and vLLM that say which model is served, and how it answers."""

import re

from pydantic import ValidationError

from pdmesh.config.settings import GatewaySettings
from pdmesh.recipes.srt_translation import Leaf, Translation

PARSER_REMEDIES = {
    "tool_call_parser": "pdmesh lacks that format, and chooses one from the chat template",
    "reasoning_parser": "pdmesh lacks that format, and leaves the thought in the text",
}
SAMPLING_DEFAULTS = {"model": "model", "openai": "openai", "auto": "model", "vllm": "openai"}
"""The values of SGLang's `sampling-defaults`, and of vLLM's `generation-config`."""
JINJA_TEMPLATE = re.compile(r"\.(jinja2?|j2)$|\{[{%]")
"""SGLang also takes the names of its own templates, and JSON files that describe one."""


def translate_option(translation: Translation, leaf: Leaf, role: str, name: str) -> bool:
    """Returns whether the option is one of these."""
    name = name.removeprefix("dyn_")
    if name == "revision":
        translation.map(leaf, f"{role}.model_revision")
    elif name in PARSER_REMEDIES:
        _parser(translation, leaf, name)
    elif name == "custom_jinja_template" or (
        name == "chat_template" and _is_jinja(translation, leaf)
    ):
        translation.map(leaf, "gateway.chat_template")
    elif name in ("sampling_defaults", "generation_config") and leaf.text in SAMPLING_DEFAULTS:
        translation.map(leaf, "gateway.sampling_defaults", SAMPLING_DEFAULTS[leaf.text])
    else:
        return False
    return True


def _is_jinja(translation: Translation, leaf: Leaf) -> bool:
    return translation.engine == "vllm" or bool(JINJA_TEMPLATE.search(leaf.text))


def _parser(translation: Translation, leaf: Leaf, setting: str) -> None:
    try:
        GatewaySettings.model_validate({setting: leaf.text})
    except ValidationError:
        translation.unsupported(leaf, PARSER_REMEDIES[setting])
    else:
        translation.map(leaf, f"gateway.{setting}")
