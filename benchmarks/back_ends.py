"""Measures one model on pdmesh's own family and through transformers, taking turns."""

import argparse

from engine import OneProcessEngine
from tables import paired_ratio, publish, spread, table

from pdmesh.config.settings import DecodeSettings

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT_TOKENS = 256
DECODE_STEPS = 32


def measure(model: str, num_threads: int, runs: int) -> list[list[object]]:
    shared = {"model": model, "num_threads": num_threads, "prefix_cache": False}
    engines = [
        OneProcessEngine(DecodeSettings(model_impl=name, **shared))
        for name in ("native", "transformers")
    ]
    rates = [[], []]
    for _ in range(1 + runs):
        for engine, own_rates in zip(engines, rates, strict=True):
            own_rates.append(engine.rates(1, PROMPT_TOKENS, DECODE_STEPS))
    rows = []
    threads = "1 thread" if num_threads == 1 else f"{num_threads} threads"
    for phase, name in enumerate([f"prefill of {PROMPT_TOKENS} tokens", "decode, 1 stream"]):
        native, other = ([run[phase] for run in own_rates[1:]] for own_rates in rates)
        rows.append(
            [f"{name}, {threads}", spread(native), spread(other), paired_ratio(other, native)]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--runs", type=int, default=12)
    args = parser.parse_args()
    rows = [row for count in args.threads for row in measure(args.model, count, args.runs)]
    header = [f"{args.model.rpartition('/')[2]}, tokens/s", "native", "transformers", "ratio"]
    publish("back-ends", table(header, rows), runs=args.runs)


if __name__ == "__main__":
    main()
