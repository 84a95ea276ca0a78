"""Does for OpenVINO GenAI what engine.py does for pdmesh. It runs in OpenVINO's environment."""

import argparse
import sys
import time

import numpy as np
import openvino
import openvino_genai as genai

VOCAB_SIZE = 32000


def load(model: str, is_paged: bool) -> genai.LLMPipeline:
    options = {"INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
    if not is_paged:
        return genai.LLMPipeline(model, "CPU", ATTENTION_BACKEND="SDPA", **options)
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 1
    scheduler.max_num_batched_tokens = 2048
    scheduler.enable_prefix_caching = False
    return genai.LLMPipeline(model, "CPU", scheduler_config=scheduler, **options)


def rates(
    pipeline: genai.LLMPipeline, streams: int, prompt_tokens: int, steps: int
) -> tuple[float, float]:
    """Returns the tokens a second of prefill, and then of decode, by OpenVINO's own clock."""
    ids = np.random.default_rng().integers(VOCAB_SIZE, size=(streams, prompt_tokens))
    inputs = genai.TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
    started = time.perf_counter()
    results = pipeline.generate(inputs, max_new_tokens=1 + steps, ignore_eos=True, do_sample=False)
    total_s = time.perf_counter() - started
    if any(len(tokens) != 1 + steps for tokens in results.tokens):
        raise RuntimeError("OpenVINO stopped an answer early")
    prompt_s = results.perf_metrics.get_ttft().mean / 1000
    return streams * prompt_tokens / prompt_s, streams * steps / (total_s - prompt_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a GGUF file")
    parser.add_argument("--attention", choices=["paged", "stateful"], default="paged")
    args = parser.parse_args()
    pipeline = load(args.model, is_paged=args.attention == "paged")
    for line in sys.stdin:
        print("rates", *rates(pipeline, *map(int, line.split())), flush=True)


if __name__ == "__main__":
    main()
