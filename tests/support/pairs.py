"""Sends the same prompts through every pair of a set of unlike workers."""

import grpc

from pdmesh.v1.decode_pb2 import DecodeGenerateRequest
from pdmesh.v1.decode_pb2_grpc import DecodeStub


def start_workers(cluster, prefills, decodes, **common):
    """Each argument maps a name to that worker's settings."""
    cluster.bootstrap(lease_s=60)  # Many processes are about to load at once.
    cluster.gateway()
    for role, workers in (("prefill", prefills), ("decode", decodes)):
        for name, settings in workers.items():
            cluster.worker(f"{role}-{name}", **{"max_total_tokens": 4096} | common | settings)
    for name in decodes:
        cluster.await_paired(f"decode-{name}", *(f"prefill-{other}" for other in prefills))


def through(cluster, prefill, decode, prompts, count, **sampling):
    """The tokens, all asked for at once, from a named pair, and with no fallback."""
    workers = cluster.workers()
    with grpc.insecure_channel(workers[f"decode-{decode}"]["address"]) as channel:
        calls = [
            DecodeStub(channel).Generate(
                DecodeGenerateRequest(
                    token_ids=prompt,
                    max_tokens=count,
                    sampling=sampling,
                    prefills=[{"incarnation": workers[f"prefill-{prefill}"]["incarnation"]}],
                ),
                timeout=120,
            )
            for prompt in prompts
        ]
        return [[reply.token for reply in call] for call in calls]


def check_pair(cluster, reference, prefill, decode, prompts, count):
    found = [
        [token.id for token in answer]
        for answer in through(cluster, prefill, decode, prompts, count)
    ]
    assert found == [reference.greedy(prompt, count) for prompt in prompts], (prefill, decode)


def terms(cluster, prefill, decode):
    pairings = cluster.workers()[f"decode-{decode}"]["pairings"]
    return next(pair["terms"] for pair in pairings if pair["prefill"] == f"prefill-{prefill}")


def logprob_errors(cluster, reference, prefill, decode, prompts, count):
    """How far each token's logprob is from what transformers gives that token there."""
    errors = []
    answers = through(cluster, prefill, decode, prompts, count, logprobs=0)
    for prompt, answer in zip(prompts, answers, strict=True):
        exact = reference.logits(prompt + [t.id for t in answer])[len(prompt) - 1 :].log_softmax(1)
        errors += [abs(t.logprob - float(exact[at, t.id])) for at, t in enumerate(answer)]
    return errors
