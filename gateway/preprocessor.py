"""Turns a request's prompts into tokens, and drops whatever its answers won't need.

All of this runs within jobs, since its cost follows the size of what the client sent.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pdmesh.errors import invalid
from pdmesh.v1.inference_pb2 import GenerateResponse
from pdmesh.v1.sampling_pb2 import Token

from . import limits
from .jobs import report_size
from .limits import context_overflow
from .request import Chat, Prompt, Request
from .sampling_defaults import SamplingDefaults
from .text.chat_template import ChatTemplate
from .text.grammar import grammar_field, is_constrained, write_grammar
from .text.parsers.formats import OutputFormat
from .text.sandbox import TextTooLongError
from .text.tokenizer import Tokenizer

ASSUMED_CONTEXT_LENGTH = 1 << 17
"""This bounds a prompt's cost while neither a worker nor the checkpoint states a context."""


@dataclass(frozen=True)
class PreparedRequest:
    request: Request
    """It names its model and has its grammar. Its texts, messages, tools and schemas are gone."""
    prompts: Sequence[Sequence[int]]
    echoes: Sequence[bytes]
    """With `echo`, for each prompt, the serialized output that its answers begin with."""
    output_format: OutputFormat


@dataclass(frozen=True)
class Preprocessor:
    model_name: str
    vocab_size: int
    served_context_length: int
    """The longest context that a decode worker offers, or 0 if there is none."""
    checkpoint_context_length: int | None
    tokenizer: Tokenizer
    chat_template: ChatTemplate
    sampling_defaults: SamplingDefaults

    def prepare(self, request: Request) -> PreparedRequest:
        self._check_token_ids(request.stop_token_ids, "stop_token_ids")
        self._check_token_ids(list(request.sampling.logit_bias), "logit_bias")
        prompts = self._prompts(request)
        _check_totals(request, sum(map(len, prompts)))
        if request.clamps_max_tokens and request.max_tokens and self.served_context_length:
            room = self.served_context_length - max(map(len, prompts))
            request = replace(request, max_tokens=min(request.max_tokens, room))
        echoes = []
        if request.echo:
            pairs = zip(request.prompts, prompts, strict=True)
            echoes = [self._echo(request, given, token_ids) for given, token_ids in pairs]
        output_format = OutputFormat()
        emptied: list[Prompt] = [""] * len(prompts)
        if chat := request.chat:
            output_format = self.chat_template.format.output_format(
                chat, prompts[0], self.tokenizer, is_constrained(request)
            )
            emptied = [Chat((), continues_final_message=chat.continues_final_message)]
        sampling = request.sampling
        if is_constrained(request):
            grammar = write_grammar(request, output_format, self.tokenizer)
            sampling = replace(sampling, grammar=grammar)
        request = replace(
            request,
            model=self.model_name,
            prompts=emptied,
            sampling=sampling,
            constraint=None,
            constraint_field=grammar_field(request),
        )
        return PreparedRequest(request, prompts, echoes, output_format)

    def tokenize(self, prompt: Prompt, field: str, add_special_tokens: bool | None) -> list[int]:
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
                token_ids = self._encode(prompt, field, request.adds_special_tokens, context)
                if token_ids is None:
                    raise context_overflow(
                        field, "its text has more tokens than the context", context
                    )
                num_text_tokens += len(token_ids)
                if num_text_tokens > max_text_tokens:
                    raise invalid(field, f"its texts have over {max_text_tokens} tokens together")
            else:
                token_ids = prompt
            if not token_ids:
                raise invalid(field, "is empty")
            if len(token_ids) >= context:
                reason = f"its {len(token_ids)} tokens leave no room in the context"
                raise context_overflow(field, reason, context)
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
                f"its {len(text)} characters can't fit in the context, for which the limit is "
                f"{self._max_characters}"
            )
            raise context_overflow(field, reason, self._context_length)

    def _encode(
        self, prompt: Prompt, field: str, add_special_tokens: bool | None, max_tokens: int
    ) -> list[int] | None:
        """Returns None, at about the cost of `max_tokens`, for a text that has clearly more."""
        is_chat = isinstance(prompt, Chat)
        if add_special_tokens is None:
            add_special_tokens = not is_chat  # A chat template writes its own.
        if isinstance(prompt, Chat):
            try:
                prompt = self.chat_template.render(prompt, self._max_characters)
            except TextTooLongError as error:
                raise context_overflow(field, error.reason, self._context_length) from None
            report_size(len(prompt.encode()))
        assert isinstance(prompt, str)
        self._check_length(prompt, field)
        if self.tokenizer.surely_exceeds(prompt, max_tokens):
            return None
        token_ids = self.tokenizer.encode(prompt, add_special_tokens)
        if is_chat and add_special_tokens and token_ids[:2] == [self.tokenizer.bos_id] * 2:
            del token_ids[0]
        return token_ids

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
