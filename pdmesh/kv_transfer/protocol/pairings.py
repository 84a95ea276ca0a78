"""Questions about pairs of workers that any process can ask without loading the planner."""

from pdmesh.v1.worker_pb2 import TransferTerms, WorkerInfo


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
