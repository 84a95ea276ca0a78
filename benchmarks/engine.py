"""pdmesh's scheduler, model and sampler in one process, as llama-batched-bench runs llama.cpp.

For each line of input, "STREAMS PROMPT_TOKENS STEPS", it prints the rates of prefill and of decode.
"""

import argparse
import json
import random
import sys
import time

from pdmesh.config.settings import DEFAULT_MODEL, DecodeSettings
from pdmesh.engine import build
from pdmesh.engine.executor.rank_worker import LoadRequest, RankWorker
from pdmesh.engine.scheduler.scheduler import Scheduler
from pdmesh.engine.scheduler.sequence import Sequence
from pdmesh.engine.scheduler.steps import ModelInput, SequenceInput
from pdmesh.engine.sizing.pools import choose_sizes
from pdmesh.kv_transfer.transport.base import Network, TransportConfig
from pdmesh.models.select import fetch
from pdmesh.sampling.params import SamplingParams


class OneProcessEngine:
    def __init__(self, settings: DecodeSettings) -> None:
        folder, spec = fetch(settings)
        self.rank = rank = RankWorker(settings, 0)
        geometries = build.choose_geometries(settings, spec, rank.kernels)
        context = build.choose_context(settings, spec)
        weights = rank.load(LoadRequest(folder, spec, geometries, context, ""))
        limits = choose_sizes(settings, geometries[0], rank.memory(), weights, True).limits
        rank.open_kv_cache(limits.pool_pages, TransportConfig([], Network(), 1 << 20))
        self._scheduler = Scheduler(geometries[0], limits)
        self._vocab_size = spec.vocab_size

    def _step(self, only_prompts: bool) -> None:
        scheduler = self._scheduler
        scheduler.admit()
        scheduled_sequences = scheduler.schedule().scheduled_sequences
        chosen = [each for each in scheduled_sequences if each.span.is_prompt or not only_prompts]
        outputs = self.rank.step(ModelInput(list(map(SequenceInput.of, chosen))))
        for scheduled, output in zip(chosen, outputs, strict=True):
            scheduler.finish(scheduled, [token.id for token in output.tokens])

    def rates(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        """Returns the tokens a second of prefill, and then of decode. All start together."""
        for _ in range(streams):
            prompt = random.choices(range(self._vocab_size), k=prompt_tokens)
            self._scheduler.submit(Sequence(prompt, SamplingParams(), 1 + steps))
        started = time.perf_counter()
        while self._scheduler.prompt_tokens_pending:
            self._step(only_prompts=True)
        middle = time.perf_counter()
        for _ in range(steps):
            self._step(only_prompts=False)
        prompt_s = middle - started
        decode_s = time.perf_counter() - middle
        return streams * prompt_tokens / prompt_s, streams * steps / decode_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--settings", type=json.loads, default={}, help="further ones, in JSON")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    own = {"num_threads": args.threads, **args.settings}
    engine = OneProcessEngine(DecodeSettings(model=args.model, prefix_cache=False, **own))
    for line in sys.stdin:
        print("rates", *engine.rates(*map(int, line.split())), flush=True)


if __name__ == "__main__":
    main()
