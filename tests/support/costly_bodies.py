"""Legal request bodies that would cost a careless gateway a great deal. Each is a JSON object."""

import random

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"


def small_chat(content="hi"):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2}


def prompt_of_digits(num_digits=2_600_000):
    """For COMPLETIONS. Each of its characters is a token. The default is 5.2 MB."""
    return {"prompt": "1 " * num_digits, "max_tokens": 1}


def large_text():
    """For COMPLETIONS. It has 660 KB, and is meant to be sent 24 times at once."""
    return prompt_of_digits(330_000)


def chat_with_a_large_tool(num_values=1_600_000, max_tokens=16):
    """For CHAT. It has 8 MB, and is served, since `tool_choice` keeps the tool from the prompt."""
    function = {"name": "f", "parameters": {"enum": [0.5] * num_values}}
    tools = {"tools": [{"type": "function", "function": function}], "tool_choice": "none"}
    return small_chat() | tools | {"stream": True, "ignore_eos": True, "max_tokens": max_tokens}


def prompt_of_token_ids(num_tokens=131_072):
    """For COMPLETIONS. Its tokens are in any vocabulary of 300 or more."""
    return {"prompt": random.Random(0).choices(range(3, 300), k=num_tokens), "max_tokens": 1}


def echoed_prompt(num_tokens=4000, n=10, logprobs=20):
    """For COMPLETIONS. The reply has every token's logprobs, once for each choice."""
    return prompt_of_token_ids(num_tokens) | {"echo": True, "logprobs": logprobs, "n": n}
