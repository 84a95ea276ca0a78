"""A call that a model's published template renders is read back as the same call."""

import json

import pytest
import transformers
from pdmesh.gateway.request import Tool, Tools
from pdmesh.gateway.text.parsers.model_format import CALL_FORMATS

from pdmesh.sampling.grammars import GATEWAY_POLICY, Grammars
from pdmesh.sampling.masks import unpack_mask
from tests.support import tiny
from tests.support.answers import (
    USER,
    VOCAB_SIZE,
    Parts,
    chat_request,
    outputs_of,
    parts_of,
    preprocessor_of,
    save_vocabulary,
)
from tests.support.published import published_template

PARSERS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "hermes",
    "ibm-granite-granite-4.0": "hermes",
    "qwen3_coder": "qwen3_xml",
    "qwen3_5_think": "qwen3_xml",
    "qwen3_8": "qwen3_xml",
    "nemotron_3_nano": "qwen3_xml",
    "llama3_1": "llama3_json",
    "llama3_2": "llama3_json",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral",
    "Mistral-Small-3.2-24B-Instruct-2506": "mistral",
    "mistral_medium_3_5": "mistral",
    "deepseekv3_v2": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v3",
    "deepseek-ai-DeepSeek-V3.2": "deepseek_dsml",
    "deepseek-ai-DeepSeek-V4": "deepseek_dsml",
    "deepseekv4_1_flash": "deepseek_dsml",
}
GRANITE_3 = ["granite-3.1", "ibm-granite-granite-3.3-2B-Instruct"]
TURN_ENDS = ["<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|end|>"]  # noqa: RUF001
PROPERTIES = {
    "code": {"type": "string", "description": "A text."},
    "digits": {"type": "string", "description": "A text that looks like a number."},
    "n": {"type": "integer", "description": "A number."},
    "items": {"type": "array", "items": {"type": "string"}, "description": "A list."},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
ARGUMENTS = {"code": 'say("é")\n  }</tool', "digits": "12", "n": 12, "items": ["a", "]"]}
TOOL = Tool("run_it", "Runs it.", SCHEMA)


def rendered_calls(folder, name, count):
    """Returns what transformers renders of an assistant's turn with the calls, without its end."""
    is_text = PARSERS[name] == "deepseek_v3"  # These templates take the arguments as text.
    function = {"name": TOOL.name, "arguments": json.dumps(ARGUMENTS) if is_text else ARGUMENTS}
    calls = [{"id": f"abcdefgh{n}", "type": "function", "function": function} for n in range(count)]
    spec = {"name": TOOL.name, "description": TOOL.description, "parameters": SCHEMA}
    reference = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<|start|>")

    def render(*messages, **options):
        tools = [{"type": "function", "function": spec}]
        return reference.apply_chat_template([USER, *messages], tools, tokenize=False, **options)

    text = render({"role": "assistant", "content": "", "tool_calls": calls})
    prompt = render(add_generation_prompt=True)
    # The two may differ in an empty thought, which the prompt then opens or closes itself.
    turn = text.removeprefix(prompt.rpartition("<think>")[0] or prompt).rpartition("</think>")[2]
    assert USER["content"] not in turn
    turn = turn[: min(turn.index(end) for end in TURN_ENDS if end in turn)].strip()
    return "\n</think>\n\n" + turn if prompt.rstrip().endswith("<think>") else turn


@pytest.fixture(params=[False, True], ids=["spelled markers", "special tokens"])
def folder(request, name, tmp_path):
    markers = ["<think>", "</think>", *CALL_FORMATS[PARSERS[name]]("").markers]
    return save_vocabulary(tmp_path, published_template(name), markers if request.param else [])


@pytest.mark.parametrize("name", PARSERS)
def test_a_call_that_the_template_renders_is_read_back(folder, name):
    model = preprocessor_of(folder, reasoning_parser="auto")
    assert type(model.chat_template.format.calls) is CALL_FORMATS[PARSERS[name]]
    count = 1 if PARSERS[name] == "llama3_json" else 2
    token_ids = model.tokenizer.encode(rendered_calls(folder, name, count))
    outputs = outputs_of(model, chat_request(Tools([TOOL])), token_ids)
    assert parts_of(outputs) == Parts(calls=((TOOL.name, ARGUMENTS),) * count)


@pytest.mark.parametrize("name", PARSERS)
async def test_a_forced_call_may_be_just_what_the_template_renders(folder, name):
    model = preprocessor_of(folder, reasoning_parser="auto")
    prepared = model.prepare(chat_request(Tools([TOOL], "required")))
    # Mistral's oldest templates add the call's id, which the model was not trained to write.
    text = rendered_calls(folder, name, 1).replace(', "id": "abcdefgh0"', "")
    token_ids = model.tokenizer.encode(text.replace("\\u00e9", "é"))
    grammars = Grammars(folder, VOCAB_SIZE, GATEWAY_POLICY)
    try:
        with grammars.constrain(prepared.request.sampling.grammar) as constraint:
            masks = await constraint.masks([], draft_tokens=token_ids)
    finally:
        grammars.close()
    assert model.tokenizer.decode(token_ids[len(masks) - 1 :], False) == ""
    assert unpack_mask(masks[-1], VOCAB_SIZE)[tiny.EOS]


@pytest.mark.parametrize("name", GRANITE_3)
def test_granite_3_is_read_in_the_format_that_its_template_asks_for(name, tmp_path):
    """These templates render no calls. They only tell the model how to write them."""
    model = preprocessor_of(save_vocabulary(tmp_path, published_template(name), ["<|tool_call|>"]))
    request = chat_request(Tools([TOOL]))
    assert "<|tool_call|> followed by a JSON list" in model.chat_template.render(request.chat)
    text = "<|tool_call|>" + json.dumps([{"name": TOOL.name, "arguments": ARGUMENTS}])
    outputs = outputs_of(model, request, model.tokenizer.encode(text))
    assert parts_of(outputs) == Parts(calls=((TOOL.name, ARGUMENTS),))
