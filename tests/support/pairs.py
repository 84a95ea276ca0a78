"""Sends the same prompts through chosen pairs of heterogeneous workers."""

import grpc

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub


def start_workers(cluster, prefills, decodes, **common):
    """`prefills` and `decodes` each map a worker's name to its settings."""
    cluster.bootstrap(lease_s=60)  # Many processes are about to load at once.
    cluster.gateway()
    spawn_workers(cluster, prefills, decodes, **common)
    await_pairs(cluster, prefills, decodes)


def spawn_workers(cluster, prefills, decodes, **common):
    """Returns the processes by worker id, without waiting. A setting of None is left out."""
    processes = {}
    for role, workers in (("prefill", prefills), ("decode", decodes)):
        for name, settings in workers.items():
            own = {"max_total_tokens": 4096} | common | settings
            given = {key: value for key, value in own.items() if value is not None}
            processes[f"{role}-{name}"] = cluster.worker(f"{role}-{name}", **given)
    return processes


def await_pairs(cluster, prefills, decodes):
    for name in decodes:
        cluster.await_paired(f"decode-{name}", *(f"prefill-{other}" for other in prefills))


def through(cluster, prefill, decode, prompts, count, stop_token_ids=(), **sampling):
    """Sends all the prompts at once to one pair, with no fallback, and returns their tokens."""
    workers = cluster.workers()
    with grpc.insecure_channel(workers[f"decode-{decode}"]["address"]) as channel:
        calls = [
            DecodeStub(channel).Generate(
                DecodeGenerateRequest(
                    token_ids=prompt,
                    max_tokens=count,
                    stop_token_ids=stop_token_ids,
                    sampling=sampling,
                    prefills=[{"incarnation": workers[f"prefill-{prefill}"]["incarnation"]}],
                ),
                timeout=120,
            )
            for prompt in prompts
        ]
        return [[reply.token for reply in call] for call in calls]


def ids_through(cluster, prefill, decode, prompts, count, **sampling):
    answers = through(cluster, prefill, decode, prompts, count, **sampling)
    return [[token.id for token in answer] for answer in answers]


def check_pair(cluster, reference, prefill, decode, prompts, count):
    found = ids_through(cluster, prefill, decode, prompts, count)
    assert found == [reference.greedy(prompt, count) for prompt in prompts], (prefill, decode)


def terms(cluster, prefill, decode):
    pairings = cluster.workers()[f"decode-{decode}"]["pairings"]
    return next(pair["terms"] for pair in pairings if pair["prefill"] == f"prefill-{prefill}")


def logprob_errors(cluster, reference, prefill, decode, prompts, count):
    """Returns each generated token's absolute logprob error against transformers."""
    errors = []
    answers = through(cluster, prefill, decode, prompts, count, logprobs=0)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference.logits(prompt + [token.id for token in answer])
        exact = logits[len(prompt) - 1 :].log_softmax(1)
        for position, token in enumerate(answer):
            errors.append(abs(token.logprob - float(exact[position, token.id])))
    return errors
