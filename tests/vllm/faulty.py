"""vLLM imports this on each rank, as a worker extension. The faults are those of support/faulty.py.

It has `slow`, `stuck`, and the faults of reads.
"""

import time

from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from tests.support.faulty_reads import FAULTS

real_execute = GPUModelRunner.execute_model


def is_stuck(step):
    try:
        limit = int((FAULTS / "stuck").read_text() or 0)
    except FileNotFoundError:
        return False
    cached = step.scheduled_cached_reqs
    starts = dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))
    starts |= {request.req_id: request.num_computed_tokens for request in step.scheduled_new_reqs}
    return any(starts[id_] + count > limit for id_, count in step.num_scheduled_tokens.items())


def execute_model(self, step, *arguments, **options):
    if step.total_num_scheduled_tokens and (FAULTS / "slow").exists():
        time.sleep(0.05)
    while is_stuck(step):
        time.sleep(0.05)
    return real_execute(self, step, *arguments, **options)


GPUModelRunner.execute_model = execute_model


class Faults:
    """vLLM needs a class to name."""
