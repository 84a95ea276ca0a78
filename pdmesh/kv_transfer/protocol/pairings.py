"""Questions about pairs of workers that any process can ask without loading the planner."""

from collections.abc import Sequence
from typing import TypedDict

from pdmesh.kv.geometry import dtype_name, layout_name
from pdmesh.v1.worker_pb2 import TransferTerms, WorkerInfo


class Difference(TypedDict):
    """A setting for whose sake a pair's KV is converted, with its value on each side."""

    setting: str
    prefill: str
    decode: str


def are_peers(a: WorkerInfo, b: WorkerInfo) -> bool:
    """Whether the two workers claim to serve the same model, and so should try to pair."""
    return a.served_model_name == b.served_model_name and a.revision == b.revision


def is_fake(decode: WorkerInfo) -> bool:
    """A worker with the fake transport pairs with no other, and decodes without the prompt's KV."""
    return "fake" in decode.transports


def describe_terms(terms: TransferTerms) -> str:
    words = ["converted"] if terms.converted else []
    words.append("staged" if terms.staged else "direct")
    if terms.checksums:
        words.append("checksummed")
    return ", ".join(words)


def find_differences(prefill: WorkerInfo, decode: WorkerInfo) -> list[Difference]:
    if not (prefill.geometries and decode.geometries):
        return []
    on_decode = _geometry_settings(decode)
    return [
        Difference(setting=setting, prefill=value, decode=on_decode[setting])
        for setting, value in _geometry_settings(prefill).items()
        if value != on_decode[setting]
    ]


def describe_differences(differences: Sequence[Difference]) -> str:
    """Returns what follows a pair's terms, which is nothing unless the two differ."""
    words = [f"{each['setting']} {each['prefill']} -> {each['decode']}" for each in differences]
    return f" ({', '.join(words)})" if words else ""


def _geometry_settings(info: WorkerInfo) -> dict[str, str]:
    geometry = info.geometries[0]
    state_dtypes = dict.fromkeys(
        dtype_name(group.dtype) for group in geometry.groups if group.dtype
    )
    return {
        "page_size": str(geometry.page_size),
        "kv_layout": layout_name(geometry.layout),
        "kv_cache_dtype": dtype_name(geometry.dtype),
        "ranks_per_replica": str(len(info.geometries)),
        "state_dtype": "+".join(state_dtypes),
    }
