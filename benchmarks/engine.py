"""pdmesh's scheduler, model and sampler in one process, as llama-batched-bench runs llama.cpp."""

import argparse
import json
import random
import time
from collections import Counter

from pdmesh.config.settings import DEFAULT_MODEL, DecodeSettings
from pdmesh.engine import build
from pdmesh.engine.sampling import Sampling
from pdmesh.engine.scheduler import Scheduler
from pdmesh.engine.sequence import Sequence
from pdmesh.engine.sizing import choose_sizes
from pdmesh.engine.steps import Batch, Entry
from pdmesh.models.families import fetch
from pdmesh.transport.base import Network, Wiring
from pdmesh.worker.shard import Assignment, Shard


class Engine:
    def __init__(self, settings: DecodeSettings) -> None:
        folder, spec = fetch(settings.model)
        self.shard = shard = Shard(settings, 0, Counter())
        geometries = build.choose_geometries(settings, spec, shard.kernels)
        context = build.choose_context(settings, spec)
        weights = shard.load(Assignment(folder, spec, geometries, context, ""))
        limits = choose_sizes(settings, geometries[0], shard.memory(), weights, True).limits
        shard.open(limits.pool_pages, Wiring([], Network(), 1 << 20))
        self._scheduler = Scheduler(geometries[0], limits)
        self._vocab_size = spec.config.vocab_size

    def _step(self, only_prompts: bool) -> None:
        scheduler = self._scheduler
        scheduler.admit()
        works = scheduler.schedule().works
        chosen = [work for work in works if work.span.is_prompt or not only_prompts]
        outcomes = self.shard.step(Batch(list(map(Entry.of, chosen))))
        for work, outcome in zip(chosen, outcomes, strict=True):
            scheduler.finish(work, [token.id for token in outcome.tokens])

    def rates(self, streams: int, prompt_tokens: int, steps: int) -> tuple[float, float]:
        """Tokens a second of the prompts, and then of the answers, which all start together."""
        for _ in range(streams):
            prompt = random.choices(range(self._vocab_size), k=prompt_tokens)
            self._scheduler.submit(Sequence(prompt, Sampling(), 1 + steps))
        started = time.perf_counter()
        while self._scheduler.prompt_tokens_pending:
            self._step(only_prompts=True)
        middle = time.perf_counter()
        for _ in range(steps):
            self._step(only_prompts=False)
        prompt_s, answer_s = middle - started, time.perf_counter() - middle
        return streams * prompt_tokens / prompt_s, streams * steps / answer_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weight-dtype", default="auto")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("cases", nargs="+", metavar="STREAMS,PROMPT,STEPS")
    args = parser.parse_args()
    own = {"weight_dtype": args.weight_dtype, "num_threads": args.threads}
    engine = Engine(DecodeSettings(model=args.model, prefix_cache=False, **own))
    engine.rates(1, 256, 2)
    print(json.dumps([engine.rates(*map(int, case.split(","))) for case in args.cases]))


if __name__ == "__main__":
    main()
