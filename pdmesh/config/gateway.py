"""The gateway's settings."""

import json
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from pdmesh.config.common import ServingSettings
from pdmesh.config.model_list import ENTRY_KEYS, MODEL_IDENTITY, ModelList
from pdmesh.config.parsers import (
    REASONING_ALIASES,
    TOOL_CALL_ALIASES,
    ReasoningParser,
    ToolCallParser,
)
from pdmesh.config.topics import Topic
from pdmesh.config.values import Count, Port, Seconds, Secret, Text

DEFAULT_HTTP_PORT = 8000

RoutingPolicy = Literal["cache_aware", "least_load", "round_robin"]


class GatewaySettings(ServingSettings):
    """Serves clients over HTTP and gRPC."""

    port: Annotated[Port, Topic.NETWORK] = DEFAULT_HTTP_PORT
    """The HTTP API listens on this port. 0 picks a free one."""
    grpc_port: Annotated[Port, Topic.NETWORK] = 0
    """The gRPC API listens on this port. 0 picks a free one."""
    models: Annotated[ModelList | None, Topic.MODEL] = None
    """The gateway serves [these models](several-models.md), in place of `model`. They are separated
    by commas, or are a JSON list of objects with each model's own settings."""
    local_prefill: Annotated[Literal["never", "fallback", "auto"], Topic.ROUTING] = "fallback"
    """This says when a decode worker computes a prompt itself. With `fallback` it does so when no
    prefill worker can, and with `auto` also when that is faster."""
    routing_policy: Annotated[RoutingPolicy, Topic.ROUTING] = "cache_aware"
    """This policy chooses each request's prefill and decode replicas."""
    role_balancing: Annotated[Literal["off", "auto"], Topic.BALANCING] = "off"
    """With `auto`, the gateway [switches workers' roles](scaling.md#balancing) as the load shifts,
    to meet `target_ttft_ms` and `target_itl_ms`."""
    target_ttft_ms: Annotated[Seconds, Topic.BALANCING] = 3000.0
    """Role balancing aims to keep TTFT within this time."""
    target_itl_ms: Annotated[Seconds, Topic.BALANCING] = 150.0
    """Role balancing aims to keep ITL within this time."""
    balancing_window_s: Annotated[Seconds, Topic.BALANCING] = 20.0
    """Role balancing averages the load over about this long. With a shorter time it follows a shift
    sooner, and also follows bursts."""
    expect_prefill: Annotated[int, Field(ge=0), Topic.ROUTING] = 0
    """`/ready` fails until this many prefill workers of each model have joined once."""
    expect_decode: Annotated[int, Field(ge=0), Topic.ROUTING] = 0
    """`/ready` fails until this many decode workers of each model have joined once."""
    max_queued_requests: Annotated[Count, Topic.SCHEDULING] = 1024
    """The gateway admits at most this many requests for a model beyond those that its decode
    workers can run at once."""
    stream_interval: Annotated[Count, Topic.RESPONSES] = 1
    """After the first event, each event of a stream carries this many tokens, unless the request
    says otherwise."""
    tool_call_parser: Annotated[ToolCallParser, TOOL_CALL_ALIASES, Topic.RESPONSES] = "auto"
    """The model is asked for tool calls in this format, and its answers are read in it. `auto`
    takes the format that the chat template teaches."""
    reasoning_parser: Annotated[ReasoningParser, REASONING_ALIASES, Topic.RESPONSES] = "none"
    """A thought in this format is split off every chat's answer. `auto` takes the checkpoint's
    format. So does `none`, but only for a request that asks for reasoning, or where the thought's
    markers would vanish from the text."""
    chat_template: Annotated[Text | None, Topic.RESPONSES] = None
    """This Jinja file, or this template itself, takes the place of the model's chat template."""
    sampling_defaults: Annotated[Literal["model", "openai"], Topic.RESPONSES] = "model"
    """With `model`, a sampling parameter that a request leaves out comes from the checkpoint's
    generation_config.json. With `openai` it has OpenAI's default."""
    max_retries: Annotated[int, Field(ge=0, le=100), Topic.FAILURES] = 3
    """A request is retried after at most this many failures of workers and handoffs."""
    resume_timeout_s: Annotated[Seconds, Topic.FAILURES] = 10.0
    """An interrupted request waits this long for a worker that is starting, silent or full."""
    handover_delay_s: Annotated[float, Field(ge=0, allow_inf_nan=False), Topic.FAILURES] = 5.0
    """Requests have this long to finish on a draining worker, before they move to another."""
    drain_timeout_s: Annotated[Seconds, Topic.FAILURES] = 30.0
    """After SIGTERM, the gateway gives its requests this long to finish. Under `up` the default is
    5."""
    client_timeout_s: Annotated[Seconds, Topic.FAILURES] = 60.0
    """A client is cut off if it takes this long to send its request, or reads nothing for this
    long."""
    access_log: Annotated[bool, Topic.LOGS] = True
    """The gateway logs [a line for each client request](monitoring.md#the-access-log), at the level
    `info`."""
    api_key: Annotated[Secret | None, Topic.SECURITY] = None
    """Clients must send one of these keys, which are separated by commas. By default no key is
    needed."""
    admin_api_key: Annotated[Secret | None, Topic.SECURITY] = None
    """The admin routes need one of these keys. They are closed if only `api_key` is set."""
    cors_origins: Annotated[Text | None, Topic.SECURITY] = None
    """Web pages of these origins, which are separated by commas, may call the client APIs. `*`
    allows every origin. By default none may."""
    tls_cert: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the certificate chain that clients see, on HTTP and gRPC."""
    tls_key: Annotated[Text | None, Topic.SECURITY] = None
    """This PEM file holds the key of `tls_cert`."""

    @model_validator(mode="after")
    def _models_have_their_own_names(self) -> Self:
        names = [settings.model_name for settings in self.for_each_model()]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"--models has {name} twice; give each its own served_model_name")
        return self

    def for_each_model(self) -> list[Self]:
        """Returns the settings with which a gateway would serve each of the models alone."""
        if self.models is None:
            return [self]
        shared = self.model_dump(exclude_unset=True, exclude={"models", *MODEL_IDENTITY})
        return [self._for_model(shared | entry) for entry in json.loads(self.models)]

    def with_models(self, by_model: Sequence[Self]) -> Self:
        """Undoes `for_each_model`, after a change to what each model has of its own."""
        if len(by_model) == 1:
            return by_model[0]
        entries = [
            {"model": each.model} | each.model_dump(include=set(ENTRY_KEYS), exclude_unset=True)
            for each in by_model
        ]
        shared = self.model_dump(exclude_unset=True, exclude=set(MODEL_IDENTITY))
        return self.model_validate(shared | {"models": entries})

    @classmethod
    def _for_model(cls, values: dict[str, object]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            reason = problem["msg"].removeprefix("Value error, ")
            raise ValueError(
                f"in --models, {problem['loc'][0]} is {problem['input']!r}: "
                f"{reason[0].lower()}{reason[1:]}"
            ) from None
