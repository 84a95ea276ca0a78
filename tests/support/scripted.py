"""A real checkpoint that says what a test tells it to, so that a whole mesh can run a dialogue.

It is a Llama whose one layer adds nothing, with identity embeddings and an output head that maps
each token to its successor. Each script has an opening token, with which the chat template ends
the prompt. The template takes the script that the last message names, as in "say weather". After
a tool's result it takes the script `result`, and otherwise the script `default`.
"""

import json
import re
from itertools import pairwise

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
PIECE_CHARACTERS = 4
CERTAIN_LOGIT = 60.0
CLOSING_TOKENS = [END, '"', "}", "]"]
"""Where a grammar forces it off its script, the model prefers these, and so soon ends."""

TEMPLATE = """\
{%- for tool in tools or [] %}<|start|>tool {{ tool | tojson }}<|end|>{% endfor %}
{%- for message in messages %}<|start|>{{ message.role }}
{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
{{- message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% set last = messages[-1] %}
{%- set named = namespace(script="result" if last.role == "tool" else "default") %}
{%- for name in NAMES if "say " + name in last.content %}{% set named.script = name %}{% endfor -%}
<|say {{ named.script }}|>{% endif %}"""

TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
WEATHER_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
SCRIPTS = {
    "default": "Hello there, and welcome.",
    "weather": f"Let me look.\n{WEATHER_CALL}",
    "result": "It is sunny in Paris.",
    "thought": "<think>\nTask: greet them.\n</think>\n\nGood day to you.",
    "lamp": '{"on": true}',
    "story": " ".join(f"w{number}" for number in range(300)),
}


def save_scripted_model(folder, scripts=SCRIPTS, special_tokens=(), template=TEMPLATE):
    """A script's text is cut into tokens of a few characters, apart from any `special_tokens`.

    A script may also be a list of its tokens. A token has only one successor, so each of the
    special tokens may appear only once.
    """
    openers = {name: f"<|say {name}|>" for name in scripts}
    specials = ["<|start|>", END, *openers.values(), *special_tokens]
    pieces = {}
    successors = {}
    for name, script in scripts.items():
        to_tokens = _cut if isinstance(script, str) else _spell
        chain = [openers[name], *to_tokens(script, special_tokens, pieces), END]
        for token, successor in pairwise(chain):
            assert successors.setdefault(token, successor) == successor, f"{token} appears twice"
    tokenizer = _save_tokenizer(folder, pieces, specials, template, list(scripts))
    _save_weights(folder, tokenizer, successors)
    return folder


def _spelling(text):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return "".join(each for each, _ in byte_level.pre_tokenize_str(text))


def _spell(tokens, special_tokens, pieces):
    for token in tokens:
        if token not in special_tokens:
            pieces[_spelling(token)] = None
        yield token if token in special_tokens else _spelling(token)


def _cut(text, special_tokens, pieces):
    """Yields the tokens' spellings. A piece grows until no other token has its text."""
    for part in re.split(f"({'|'.join(map(re.escape, special_tokens)) or '(?!)'})", text):
        if part in special_tokens:
            yield part
            continue
        own = [""]
        for character in _spelling(part):
            if len(own[-1]) >= PIECE_CHARACTERS and _is_new(own, pieces):
                own.append("")
            own[-1] += character
        while len(own) > 1 and not _is_new(own, pieces):
            own[-2:] = ["".join(own[-2:])]
        pieces |= dict.fromkeys(filter(None, own))
        yield from filter(None, own)


def _is_new(own, pieces):
    return len(own[-1]) > 1 and own[-1] not in pieces and own[-1] not in own[:-1]


def _save_tokenizer(folder, pieces, specials, template, names):
    spellings = dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces])
    tokenizer = Tokenizer(models.BPE({each: id_ for id_, each in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(each, normalized=False) for each in specials])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=END,
        chat_template=template.replace("NAMES", json.dumps(names)),
    ).save_pretrained(folder)
    return tokenizer


def _save_weights(folder, tokenizer, successors):
    size = -(-tokenizer.get_vocab_size() // 64) * 64
    config = transformers.LlamaConfig(
        vocab_size=size,
        hidden_size=size,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=32,
        max_position_embeddings=16384,
        bos_token_id=None,
        eos_token_id=tokenizer.token_to_id(END),
    )
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(1.0 if "norm" in name else 0.0)
    model.model.embed_tokens.weight.data = torch.eye(size)
    logits = torch.zeros(size, size)  # A row is a next token, and a column the token before it.
    for rank, token in enumerate(CLOSING_TOKENS):
        logits[tokenizer.token_to_id(token)] = CERTAIN_LOGIT / 2 - rank
    for token, successor in successors.items():
        logits[tokenizer.token_to_id(successor), tokenizer.token_to_id(token)] = CERTAIN_LOGIT
    model.lm_head.weight.data = logits / size**0.5  # The last norm scales a unit vector by this.
    model.save_pretrained(folder)
