"""Turns a request's prompts into tokens, and drops whatever its answers won't need.

All of this runs within jobs, since its cost follows the size of what the client sent.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

import orjson

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.sampling.params import MAX_GRAMMAR_CHARACTERS
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import Token

from . import limits
from .jobs import report_size
from .request import Chat, Prompt, Request, Tool, Tools
from .text.chat_template import ChatTemplate
from .text.tokenizer import Tokenizer
from .text.tool_calls import for_reading_calls

BYTES_PER_SCHEMA_CHARACTER = 32
"""Parsed JSON takes at most about this much memory for each character of its text."""
ASSUMED_CONTEXT_LENGTH = 1 << 17
"""This bounds a prompt's cost while neither a worker nor the checkpoint states a context."""


@dataclass(frozen=True)
class PreparedRequest:
    request: Request
    """Its texts and messages are gone, and so are the parts of its tools that were only shown."""
    prompts: Sequence[Sequence[int]]
    echoes: Sequence[bytes]
    """With `echo`, for each prompt, the serialized output that its answers begin with."""
    num_schema_bytes: int
    """The memory that the schemas which are left in `request` take."""
    num_grammar_characters: int
    """The length of those schemas that are enforced."""


@dataclass(frozen=True)
class Preprocessor:
    model_name: str
    vocab_size: int
    served_context_length: int
    """The longest context that a decode worker offers, or 0 if there is none."""
    checkpoint_context_length: int | None
    tokenizer: Tokenizer
    chat_template: ChatTemplate

    def check_name(self, name: str | None) -> None:
        """A request that names no model means this one."""
        if name and name != self.model_name:
            asked = name[: limits.MAX_QUOTED_CHARACTERS]
            reason = f"{asked!r} is not served here; this gateway serves {self.model_name!r}"
            raise RequestError(Code.NOT_FOUND, f"model: {reason}", "model")

    def prepare(self, request: Request) -> PreparedRequest:
        self.check_name(request.model)
        self._check_token_ids(request.stop_token_ids, "stop_token_ids")
        self._check_token_ids(list(request.sampling.logit_bias), "logit_bias")
        num_grammar_characters = _enforced_length(request)
        prompts = self._prompts(request)
        _check_totals(request, sum(map(len, prompts)))
        echoes = []
        if request.echo:
            pairs = zip(request.prompts, prompts, strict=True)
            echoes = [self._echo(request, given, token_ids) for given, token_ids in pairs]
        tools = _as_answers_need(request.tools)
        schemas = [request.json_schema, *(tool.parameters for tool in tools.offered)]
        emptied: list[Prompt] = [Chat((), tools)] if request.chat else [""] * len(prompts)
        return PreparedRequest(
            request=replace(request, prompts=emptied),
            prompts=prompts,
            echoes=echoes,
            num_schema_bytes=sum(map(_json_length, schemas)) * BYTES_PER_SCHEMA_CHARACTER,
            num_grammar_characters=num_grammar_characters,
        )

    def tokenize(self, prompt: Prompt, field: str, add_special_tokens: bool) -> list[int]:
        """Clients count the tokens of texts that are too long, so the context is no limit here."""
        max_tokens = self._max_text_tokens
        token_ids = self._encode(prompt, field, add_special_tokens, max_tokens)
        if token_ids is None or len(token_ids) > max_tokens:
            raise invalid(field, f"its text has over {max_tokens} tokens")
        return token_ids

    def detokenize(self, token_ids: Sequence[int], field: str) -> str:
        if len(token_ids) > self._max_text_tokens:
            raise invalid(field, f"at most {self._max_text_tokens} are allowed")
        token_ids = list(token_ids)
        self._check_token_ids(token_ids, field)
        return self.tokenizer.decode(token_ids, skip_special=False)

    @property
    def _context_length(self) -> int:
        stated = self.served_context_length or self.checkpoint_context_length
        return stated or ASSUMED_CONTEXT_LENGTH

    @property
    def _max_text_tokens(self) -> int:
        return max(limits.MAX_TEXT_TOKENS, 2 * self._context_length)

    @property
    def _max_characters(self) -> int:
        """The most that one text may have."""
        usual = limits.MAX_CHARACTERS_PER_TOKEN * self._context_length
        possible = self.tokenizer.max_token_characters * self._context_length
        return min(possible, max(usual, limits.MAX_TEXT_CHARACTERS))

    def _check_token_ids(self, token_ids: Sequence[int], field: str) -> None:
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < self.vocab_size:
                reason = f"token {token_id} is outside the vocabulary of {self.vocab_size}"
                raise invalid(field, reason)

    def _prompts(self, request: Request) -> list[Sequence[int]]:
        field = request.prompt_field
        self._check_batch(request.prompts, field)
        context = self._context_length
        max_text_tokens = max(limits.MAX_BATCH_TOKENS, self._max_text_tokens)
        num_text_tokens = 0
        prompts: list[Sequence[int]] = []
        for prompt in request.prompts:
            token_ids: Sequence[int] | None
            if isinstance(prompt, str | Chat):
                token_ids = self._encode(prompt, field, True, context)
                if token_ids is None:
                    raise invalid(field, f"its text has more tokens than the context of {context}")
                num_text_tokens += len(token_ids)
                if num_text_tokens > max_text_tokens:
                    raise invalid(field, f"its texts have over {max_text_tokens} tokens together")
            else:
                token_ids = prompt
            if not token_ids:
                raise invalid(field, "is empty")
            if len(token_ids) >= context:
                reason = f"its {len(token_ids)} tokens leave no room in the context of {context}"
                raise invalid(field, reason)
            prompts.append(array("I", token_ids))
        return prompts

    def _check_batch(self, prompts: Sequence[Prompt], field: str) -> None:
        """Makes the checks that need no tokenizing, before any prompt costs that."""
        num_characters = 0
        for prompt in prompts:
            if isinstance(prompt, str):
                self._check_length(prompt, field)
                num_characters += len(prompt)
            elif not isinstance(prompt, Chat):
                self._check_token_ids(prompt, field)
        max_characters = max(limits.MAX_BATCH_CHARACTERS, self._max_characters)
        if num_characters > max_characters:
            raise invalid(field, f"its texts have over {max_characters} characters together")

    def _check_length(self, text: str, field: str) -> None:
        if len(text) > self._max_characters:
            reason = (
                f"its {len(text)} characters can't fit in the context of {self._context_length} "
                f"tokens, for which the limit is {self._max_characters}"
            )
            raise invalid(field, reason)

    def _encode(
        self, prompt: Prompt, field: str, add_special_tokens: bool, max_tokens: int
    ) -> list[int] | None:
        """Returns None, at about the cost of `max_tokens`, for a text that has clearly more."""
        if isinstance(prompt, Chat):
            prompt = self.chat_template.render(prompt, self._max_characters)
            add_special_tokens = False  # A chat template writes its own.
            report_size(len(prompt.encode()))
        assert isinstance(prompt, str)
        self._check_length(prompt, field)
        if self.tokenizer.surely_exceeds(prompt, max_tokens):
            return None
        return self.tokenizer.encode(prompt, add_special_tokens)

    def _echo(self, request: Request, given: Prompt, token_ids: Sequence[int]) -> bytes:
        """With logprobs, the tokens after the first come from the worker that scores them."""
        is_text = isinstance(given, str)
        text = given if is_text else self.tokenizer.decode(token_ids, skip_special=False)
        assert isinstance(text, str)
        shown_ids = token_ids if request.sampling.logprobs is None else token_ids[:1]
        # Serialized messages merge when they are joined, which is quicker than adding each token.
        by_id = {
            token_id: GenerateResponse(prompt=[Token(id=token_id)]).SerializeToString()
            for token_id in set(shown_ids)
        }
        tokens = b"".join(map(by_id.__getitem__, shown_ids))
        return GenerateResponse(text=text).SerializeToString() + tokens


def _check_totals(request: Request, num_prompt_tokens: int) -> None:
    num_tokens = num_prompt_tokens * request.n
    if num_tokens > limits.MAX_CHOICE_TOKENS:
        reason = f"its {num_prompt_tokens} tokens times n may be at most {limits.MAX_CHOICE_TOKENS}"
        raise invalid(request.prompt_field, reason)
    if request.echo and num_tokens * max(1, request.logprobs_per_token) > limits.MAX_REPLY_LOGPROBS:
        reason = (
            f"{num_prompt_tokens} tokens, times n, times 1 + logprobs, may be at most "
            f"{limits.MAX_REPLY_LOGPROBS}"
        )
        raise invalid("echo", reason)


def _is_enforced(tool: Tool, tools: Tools) -> bool:
    return tool.is_strict or tools.is_forced


def _enforced_length(request: Request) -> int:
    """A schema that is too long is refused here, so that it never reaches the event loop."""
    tools = request.tools
    schemas = [(request.schema_field, request.json_schema)]
    schemas += [("tools", tool.parameters) for tool in tools.callable if _is_enforced(tool, tools)]
    num_characters = 0
    for field, schema in schemas:
        num_characters += _json_length(schema)
        if num_characters > MAX_GRAMMAR_CHARACTERS:
            reason = f"its schemas may have at most {MAX_GRAMMAR_CHARACTERS} characters"
            raise invalid(field, reason)
    return num_characters


def _as_answers_need(tools: Tools) -> Tools:
    if not tools.offered:
        return tools
    needed = [
        replace(tool, description=None) if _is_enforced(tool, tools) else for_reading_calls(tool)
        for tool in tools.callable
    ]
    return replace(tools, offered=needed)


def _json_length(value: object) -> int:
    return len(orjson.dumps(value)) if value else 0
