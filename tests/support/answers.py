"""Runs given tokens through the gateway's own preprocessing and output processing, in memory."""

import json
from dataclasses import dataclass

import tokenizers
from pdmesh.gateway.preprocessor import Preprocessor
from pdmesh.gateway.request import Chat, Request, Tools
from pdmesh.gateway.sampling_defaults import SamplingDefaults
from pdmesh.gateway.text.chat_template import ChatSettings, ChatTemplate
from pdmesh.gateway.text.output_processor import OutputProcessor
from pdmesh.gateway.text.tokenizer import load_tokenizer

from pdmesh.sampling.params import SamplingParams
from pdmesh.v1.decode_pb2 import DecodeGenerateResponse
from pdmesh.v1.sampling_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP
from tests.support import tiny

VOCAB_SIZE = 384
USER = {"role": "user", "content": "hello"}


def save_vocabulary(folder, template=tiny.TEMPLATE, markers=(), is_special=True):
    """Saves the tiny byte-level tokenizer, with a token for each of the markers."""
    tiny.save_tokenizer(folder)
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    library.add_tokens(
        [tokenizers.AddedToken(each, normalized=False, special=is_special) for each in markers]
    )
    library.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    return folder


def preprocessor_of(folder, **settings):
    return Preprocessor(
        model_name="m",
        vocab_size=VOCAB_SIZE,
        served_context_length=1 << 16,
        checkpoint_context_length=None,
        tokenizer=load_tokenizer(folder),
        chat_template=ChatTemplate(folder, ChatSettings(**settings)),
        sampling_defaults=SamplingDefaults({}),
    )


def chat_request(tools=Tools(), **fields):  # noqa: B008 - it is frozen
    return Request("", None, [Chat([USER], tools)], SamplingParams(), **fields)


def outputs_of(preprocessor, request, token_ids, is_cut_off=False, interval=1):
    """The tokens end at the token limit if `is_cut_off`, and are otherwise followed by EOS."""
    prepared = preprocessor.prepare(request)
    tokenizer = preprocessor.tokenizer
    processor = OutputProcessor(
        prepared.request, 0, prepared.prompts[0], tokenizer, prepared.output_format, interval
    )
    token_ids = token_ids if is_cut_off else [*token_ids, min(tokenizer.eos_ids)]
    replies = [DecodeGenerateResponse(token={"id": token_id}) for token_id in token_ids]
    replies[-1].finish_reason = FINISH_REASON_LENGTH if is_cut_off else FINISH_REASON_STOP
    outputs = []
    for reply in replies:
        if output := processor.push(reply):
            outputs.append(output)
            if output.finish_reason:
                break
    return outputs


@dataclass(frozen=True)
class Parts:
    reasoning: str = ""
    text: str = ""
    calls: tuple = ()
    """Each is a name and the arguments, which stay text if they aren't whole JSON."""


def parts_of(outputs):
    names = []
    arguments = []
    for delta in (delta for output in outputs for delta in output.tool_call_deltas):
        if delta.name:
            names.append(delta.name)
            arguments.append("")
        assert delta.index == len(names) - 1
        arguments[-1] += delta.arguments
    for call in (call for output in outputs for call in output.tool_calls):
        assert (call.name, call.arguments) == (names[call.index], arguments[call.index])
    return Parts(
        "".join(output.reasoning for output in outputs),
        "".join(output.text for output in outputs),
        tuple(zip(names, map(_parsed, arguments), strict=True)),
    )


def _parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
