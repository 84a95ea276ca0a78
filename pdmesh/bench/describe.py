"""Puts the parts of a result into words, for the terminal and for the report."""

import textwrap
from pathlib import PurePath

from pdmesh.bench import columns
from pdmesh.bench.columns import number
from pdmesh.client.gateway import Json

FATES_OF_LONG_ROWS = {
    "scale": "so every length is multiplied by {scale:.3g}",
    "clip": "and clipped",
    "skip": "and skipped",
}


def marked(text: str, result: Json) -> str:
    """A prediction must never pass for a measurement."""
    return f"{text} (simulated)" if result.get("simulated") else text


def name(result: Json) -> str:
    return marked(result["name"], result)


def point(figures: Json) -> str:
    shown = columns.measured([figures])
    return "; ".join(f"{columns.TITLES[each]} {columns.cell(figures, each)}" for each in shown)


def trace(benchmark: Json) -> str:
    summary = benchmark["trace"]
    rows = f"{summary['rows']} rows over {number(summary['span_s'])} s"
    parts = [f"{summary['format']} trace: {rows}"]
    if summary["long_rows"]:
        fate = FATES_OF_LONG_ROWS[benchmark["settings"]["long_rows"]].format(**summary)
        context = f"the context of {summary['context_length']} tokens"
        parts.append(f"{summary['long_rows']} longer than {context}, {fate}")
    if summary["empty_rows"]:
        parts.append(f"{summary['empty_rows']} more with no prompt or no answer are left out")
    return "; ".join(parts)


def lengths(benchmark: Json) -> str:
    """Returns the prompts' and the answers' lengths, briefly enough for a plot's legend."""
    settings = benchmark["settings"]
    if settings["trace"]:
        summary = benchmark.get("trace", {})  # Earlier releases recorded less of a trace.
        file = PurePath(settings["trace"]).name
        if "mean_input_len" not in summary:
            return file
        means = f"{summary['mean_input_len']:,.0f} tokens in and {summary['mean_output_len']:,.0f}"
        return f"{file}, on average {means} out"
    prompts = _drawn(settings["input_len"], settings["length_ratio"])
    answers = _drawn(settings["output_len"], settings["length_ratio"])
    if settings["phase"] == "prefill":
        return f"prefill alone, {prompts} tokens in"
    if settings["phase"] == "decode":
        return f"decode alone, {settings['input_len']:,.0f} cached tokens in and {answers} out"
    return f"{prompts} tokens in and {answers} out"


def _drawn(longest: int, ratio: float) -> str:
    shortest = max(1, round(longest * ratio))
    return f"{shortest:,} to {number(longest)}" if shortest < longest else number(longest)


def workload(benchmark: Json) -> str:
    """Two runs' goodputs can be compared only if this text is the same for both."""
    settings = benchmark["settings"]
    parts = [lengths(benchmark)]
    if "trace" in benchmark:
        parts.append(trace(benchmark))
    limits = f"goodput counts a TTFT within {number(settings['ttft_limit_ms'])} ms"
    if not columns.is_prefill_only(benchmark):
        limits += f" and no ITL over {number(settings['gap_limit_ms'])} ms"
    return "; ".join([*parts, limits])


def workers_of(result: Json) -> list[Json]:
    """Returns the workers of the model that was measured. A run on another server lists none."""
    model = result.get("model")
    used = [worker for worker in result.get("workers", []) if not worker.get("unused_reason")]
    return [worker for worker in used if worker.get("model", model) == model]


def split(result: Json) -> str | None:
    roles = [worker["role"] for worker in workers_of(result)]
    if not roles:
        return None
    if "prefill" not in roles:
        return f"{len(roles)} aggregated"
    return f"{roles.count('prefill')} prefill + {roles.count('decode')} decode"


def evaluation(scores: Json) -> str:
    return (
        f"{scores['settings']['task']}: {scores['accuracy']:.1%} "
        f"of {len(scores['items'])} right, "
        f"{scores['cut_short']} cut short, {scores['failed']} failed"
    )


def run(result: Json) -> str:
    """Returns the run's name and status, and below them all that it measured."""
    served = ", on ".join(filter(None, [result.get("model"), split(result)]))
    lines = [result.get("error"), served]
    if "benchmark" in result:
        lines.append(workload(result["benchmark"]))
        lines += map(point, columns.points_of(result))
    if "evaluation" in result:
        lines.append(evaluation(result["evaluation"]))
    details = textwrap.indent("\n".join(filter(None, lines)), "  ")
    return f"{name(result)}: {result['status']}\n{details}".rstrip()
