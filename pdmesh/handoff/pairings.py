"""What any process may ask about pairs of workers, without loading the planner."""

from pdmesh.v1.worker_pb2 import TransferTerms, WorkerInfo


def are_peers(a: WorkerInfo, b: WorkerInfo) -> bool:
    return (a.served_model_name, a.revision) == (b.served_model_name, b.revision)


def is_fake(decode: WorkerInfo) -> bool:
    """Such a worker pairs with none, and answers without the prompt's KV."""
    return "fake" in decode.transports


def describe_terms(terms: TransferTerms) -> str:
    words = ["converted"] * terms.converted + ["staged" if terms.staged else "direct"]
    return ", ".join(words + ["checksummed"] * terms.checksums)
