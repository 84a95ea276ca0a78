"""Measures transformers on the same checkpoint, and has it score an answer of pdmesh's."""

import inspect
import json
import sys
from typing import Any

import torch
import transformers
from torch import Tensor

from gpu_host.measurement import Measurement, Prompts, time_s

MAX_LOGPROB_ERROR = 0.5
"""Rounding to bfloat16 stays well below this. A wrong kernel's greedy tokens lie far above it."""


class Baseline:
    """It calls the model in a bare loop, which leaves out what `generate` would add to a step."""

    def __init__(self, measurement: Measurement) -> None:
        self._device = measurement.workload.device
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            measurement.checkpoint,
            dtype=torch.bfloat16 if self._device == "cuda" else torch.float32,
            device_map=self._device,
        )
        # transformers has renamed this argument, and silently ignores a name that it doesn't know.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_name = "cache" if "cache" in arguments else "past_key_values"

    def _step(self, token_ids: Tensor, cache: Any = None) -> tuple[Tensor, Any]:
        output = self._model(
            token_ids, use_cache=True, logits_to_keep=1, **{self._cache_name: cache}
        )
        return output.logits.argmax(-1), output.past_key_values

    def compute_prompts(self, prompts: Prompts) -> tuple[Tensor, Any]:
        token_ids, cache = self._step(torch.tensor(prompts, device=self._device))
        token_ids.cpu()  # This waits for the device.
        return token_ids, cache

    def decode_rate(self, prompts: Prompts, steps: int) -> float:
        first_ids, cache = self.compute_prompts(prompts)

        def decode() -> None:
            token_ids = first_ids
            for _ in range(steps):
                token_ids, _ = self._step(token_ids, cache)
            token_ids.cpu()

        return len(prompts) * steps / time_s(decode)

    def logprobs(self, prompt: list[int], answer: list[int]) -> Tensor:
        token_ids = torch.tensor([prompt + answer[:-1]], device=self._device)
        (logits,) = self._model(token_ids, logits_to_keep=len(answer)).logits
        logprobs: Tensor = logits.float().log_softmax(-1).cpu()
        return logprobs[range(len(answer)), answer]


def check_answer(measurement: Measurement, baseline: Baseline) -> None:
    """It takes the mean, since rounding alone can send one token to another expert."""
    (prompt,) = measurement.prompts(measurement.workload.checked)
    answer, logprobs = json.loads(measurement.answer_file.read_text())
    error = float((baseline.logprobs(prompt, answer) - torch.tensor(logprobs)).abs().mean())
    measurement.record(f"{measurement.model}, logprob error", error)
    if not error <= MAX_LOGPROB_ERROR:
        sys.exit(
            f"pdmesh's logprobs differ by {error:.2f}, and at most {MAX_LOGPROB_ERROR} is right"
        )


@torch.inference_mode()
def main() -> None:
    measurement = Measurement.from_arguments()
    baseline = Baseline(measurement)
    measurement.record_rates("transformers", baseline.compute_prompts, baseline.decode_rate)
    if measurement.answer_file.exists():  # Without one, pdmesh's own stage has failed already.
        check_answer(measurement, baseline)


if __name__ == "__main__":
    main()
