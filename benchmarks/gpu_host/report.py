"""Turns the stages' results and figures into the report, as text and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from gpu_host import figures
from gpu_host.stages import StageResult
from gpu_host.workload import Workload

FORMAT_VERSION = 1
MAX_DETAIL_CHARS = 200
TEST_STAGES = ("tests", "other-meshes")
MEANINGLESS = "INTERPRETED, ON TINY MODELS AND NO GPU: THESE FIGURES MEAN NOTHING."


@dataclass(frozen=True)
class Rate:
    """Rates are in tokens a second. The shares are pdmesh's. What wasn't measured is None."""

    model: str
    batch: str
    pdmesh: float | None
    transformers: float | None
    bandwidth_share: float | None
    arithmetic_share: float | None


def _ratio(value: float | None, divisor: float | None, factor: float = 1.0) -> float | None:
    return value * factor / divisor if value and divisor else None


def _cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def describe_stage(stage: StageResult) -> str:
    lines = [f"{stage.status:<12}{stage.name:<20}{stage.duration_s:>5.0f} s"]
    if stage.status != "ok":
        lines += [f"    {line[:MAX_DETAIL_CHARS]}" for line in stage.details]
    return "\n".join(lines)


@dataclass(frozen=True)
class Report:
    commit: str
    workload: Workload
    stages: list[StageResult]
    figures: dict[str, Any]

    @property
    def has_passed(self) -> bool:
        return all(stage.status == "ok" for stage in self.stages)

    @property
    def is_interpreted(self) -> bool:
        return self.workload.device == "cpu"

    def rates(self) -> Iterator[Rate]:
        found = self.figures
        for model, shape in self.workload.models.items():
            for batch in self.workload.batches:
                ours = found.get(figures.rate_name(model, batch.name, "pdmesh"))
                theirs = found.get(figures.rate_name(model, batch.name, "transformers"))
                cost = shape.token_cost(batch)
                bandwidth = _ratio(ours, found.get(figures.BANDWIDTH), cost.num_bytes)
                arithmetic = _ratio(ours, found.get(figures.ARITHMETIC), cost.flops)
                yield Rate(model, batch.name, ours, theirs, bandwidth, arithmetic)

    def to_json(self) -> str:
        stored = {"version": FORMAT_VERSION, "interpreted": self.is_interpreted}
        return json.dumps(
            stored | asdict(self) | {"rates": list(map(asdict, self.rates()))}, indent=2
        )

    def figure_lines(self) -> Iterator[str]:
        found = self.figures
        if self.is_interpreted:
            yield MEANINGLESS
        yield f"pdmesh {self.commit}; {found.get('card', '-')}; {found.get('software', '-')}"
        bandwidth = _cell(_ratio(found.get(figures.BANDWIDTH), 1e9), ",.0f")
        arithmetic = _cell(_ratio(found.get(figures.ARITHMETIC), 1e12), ",.0f")
        yield f"Peaks: {bandwidth} GB/s, {arithmetic} TFLOP/s in bfloat16"
        yield ""
        row = "{:<25}{:>9}{:>14}{:>8}{:>11}{:>12}".format
        yield row("tokens/s", "pdmesh", "transformers", "ratio", "bandwidth", "arithmetic")
        for rate in self.rates():
            yield row(
                f"{rate.model}, {rate.batch}",
                _cell(rate.pdmesh, ",.0f"),
                _cell(rate.transformers, ",.0f"),
                _cell(_ratio(rate.pdmesh, rate.transformers), ".2f"),
                _cell(rate.bandwidth_share, ".1%"),
                _cell(rate.arithmetic_share, ".1%"),
            )
        yield ""
        for model in self.workload.models:
            billions = _cell(_ratio(found.get(f"{model}, parameters"), 1e9), ".1f")
            start_up = _cell(found.get(f"{model}, start-up s"), ".0f")
            error = _cell(found.get(f"{model}, logprob error"), ".4f")
            yield f"{model}: {billions}B parameters, ready in {start_up} s, logprob error {error}"
        for name, value in found.items():
            if name.startswith(figures.HANDOFF):
                yield f"{name}: {value:.2f}"
        for stage in self.stages:
            if stage.name in TEST_STAGES and stage.details:
                yield f"{stage.name}: {stage.details[-1].strip('= ')}"
        unpassed = [stage.name for stage in self.stages if stage.status != "ok"]
        yield f"NOT PASSED: {', '.join(unpassed)}" if unpassed else "Every stage passed."

    def to_text(self) -> str:
        return "\n".join([*map(describe_stage, self.stages), "", *self.figure_lines(), ""])
