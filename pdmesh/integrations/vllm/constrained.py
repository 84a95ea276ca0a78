"""Keeps each request with a grammar out of vLLM's steps until the worker has sent its mask."""

import functools
import math
from typing import Any

from pdmesh.integrations.vllm.messages import Mask, NeedsMask, Ticket


class Constrained:
    """One such request, in vLLM's scheduler."""

    def __init__(self, request: Any, ticket: Ticket) -> None:
        self._request = request
        self._ticket = ticket
        self._own_class: type = type(request)
        self._asked_position = 0
        self._mask: Mask | None = None

    @property
    def mask(self) -> bytes | None:
        """The mask for the request's next token, if that has arrived."""
        request = self._request
        # With asynchronous scheduling, a placeholder stands for a token that is being drawn.
        position = request.num_tokens + request.num_output_placeholders
        return self._mask.bits if self._mask and self._mask.position == position else None

    @property
    def is_worth_a_wait(self) -> bool:
        """Whether the next mask has yet to arrive, and is likely to come soon."""
        return self.mask is None and self._mask is not None and self._mask.is_quick

    def ask(self) -> NeedsMask | None:
        """Returns what to tell the worker, if the request has a token that it hasn't heard of."""
        request = self._request
        self._update_hold()
        if self._asked_position == request.num_tokens:
            return None
        self._asked_position = request.num_tokens
        new_tokens = request.all_token_ids[self._ticket.num_prompt_tokens :]
        return NeedsMask(self._ticket.key, request.num_tokens, list(new_tokens))

    def on_mask(self, mask: Mask) -> None:
        self._mask = mask
        self._update_hold()

    def take_mask(self) -> bytes | None:
        """Returns the mask for a step that draws a token, and holds the request back after it."""
        self._request.__class__ = _held(self._own_class)
        return self.mask

    def _update_hold(self) -> None:
        self._request.__class__ = self._own_class if self.mask else _held(self._own_class)


@functools.cache
def _held(request_class: type) -> type:
    """Returns a subclass whose running requests vLLM's scheduler passes over.

    Setting the attribute would not do: the asynchronous scheduler sets it too, after the last hook.
    """
    never = property(lambda request: math.inf, lambda request, step: None)
    return type("HeldRequest", (request_class,), {"next_decode_eligible_step": never})
