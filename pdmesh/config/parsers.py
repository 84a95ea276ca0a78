"""The names of the tool call and reasoning parsers, with vLLM's and SGLang's names for them."""

from typing import Literal

from pdmesh.config.value_aliases import ValueAliases

ToolCallParser = Literal[
    "auto",
    "hermes",
    "qwen3_xml",
    "llama3_json",
    "mistral",
    "deepseek_v3",
    "deepseek_dsml",
    "granite",
]
ReasoningParser = Literal["auto", "none", "qwen3", "mistral", "granite"]

TOOL_CALL_ALIASES = ValueAliases(
    dict.fromkeys(["qwen", "qwen25", "qwen3_json", "granite4"], "hermes")
    | dict.fromkeys(["qwen3_coder", "mimo"], "qwen3_xml")
    | {"llama3": "llama3_json"}
    | dict.fromkeys(["deepseekv3", "deepseekv31", "deepseek_v31"], "deepseek_v3")
    | dict.fromkeys(["deepseekv32", "deepseek_v32", "deepseekv4", "deepseek_v4"], "deepseek_dsml")
)
REASONING_ALIASES = ValueAliases(
    dict.fromkeys(["deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3_thinking"], "qwen3")
    | dict.fromkeys(["mimo", "nemotron_3", "nemotron_v3", "glm45", "kimi_k2"], "qwen3")
)
"""All of these models think between `<think>` and `</think>`."""
