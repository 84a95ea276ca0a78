"""Divides a replica's time in model steps between prompts and decoding, whatever its engine."""

from dataclasses import dataclass


@dataclass
class WorkMeter:
    """`Work` in worker.proto says what each total means."""

    prompt_s: float = 0.0
    prompts: int = 0
    decode_s: float = 0.0
    decode_steps: int = 0
    shortest_step_s: float = 0.0
    _last_decode_step_s: float = 0.0

    def record_step(self, duration_s: float, decodes: bool, computes_prompts: bool) -> None:
        """In a step that does both, decoding is taken to cost what it last did alone."""
        if decodes and not computes_prompts:
            self._last_decode_step_s = duration_s
            self.shortest_step_s = min(self.shortest_step_s or duration_s, duration_s)
        decode_s = min(duration_s, self._last_decode_step_s) if decodes else 0.0
        if decodes:
            self.decode_s += decode_s
            self.decode_steps += 1
        if computes_prompts:
            self.prompt_s += duration_s - decode_s
