"""The topics by which the settings reference and `--help` group the settings."""

import enum

from pydantic.fields import FieldInfo


class Topic(enum.Enum):
    """A setting names its topic in its annotation. The topics are shown in this order."""

    MODEL = "Model"
    ENGINE = "Engine"
    HARDWARE = "Devices and kernels"
    PARALLELISM = "Parallelism"
    KV_CACHE = "Memory and the KV cache"
    STATES = "Recurrent states"
    SCHEDULING = "Scheduling"
    SPECULATION = "Speculative decoding"
    ROUTING = "Routing"
    BALANCING = "Role balancing"
    RESPONSES = "Responses"
    KV_TRANSFER = "KV transfer"
    NETWORK = "Addresses"
    SECURITY = "Security"
    FAILURES = "Failures and timeouts"
    LOGS = "Logs and profiles"


def topic_of(field: FieldInfo) -> Topic | None:
    """Returns None for a field that is no setting, such as a benchmark's option."""
    return next((item for item in field.metadata if isinstance(item, Topic)), None)
