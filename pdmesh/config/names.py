"""How a setting's name is spelled as a flag, as a variable, and by SGLang."""

VARIABLE_PREFIX = "PDMESH_"

ALIASES = {
    "model_path": "model",
    "disaggregation_transfer_backend": "transport",
    "disaggregation_ib_device": "rdma_devices",
    "tp_size": "tensor_parallel_size",
    "dp_size": "data_parallel_size",
    "ep_size": "expert_parallel_size",
    "disaggregation_decode_extra_slots": "decode_extra_slots",
    "watchdog_timeout": "watchdog_timeout_s",
}
"""SGLang's names for settings, where they differ from pdmesh's."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return VARIABLE_PREFIX + name.upper()


def spellings(name: str) -> list[str]:
    """Returns a setting's name, followed by its aliases."""
    return [name, *(alias for alias, target in ALIASES.items() if target == name)]


def canonical(key: str) -> str:
    """Returns the name for which a key stands, if the key has dashes or is an alias."""
    name = key.replace("-", "_")
    return ALIASES.get(name, name)
