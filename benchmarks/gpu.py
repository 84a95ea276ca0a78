"""Tests and measures pdmesh on a GPU host that has torch, Triton and transformers, and no index."""

import argparse
import math
import signal
import sys
import tempfile
from pathlib import Path

from gpu_host import figures, plan
from gpu_host.bundle import ROOT, commit_of, read_manifest
from gpu_host.report import Report, describe_stage
from gpu_host.stages import StageRunner
from gpu_host.workload import INTERPRETED, ON_GPU

INTERPRETER_TIME_LIMIT_S = 3600
BAD_INPUT = 2


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--output", type=Path, default=Path("results/gpu"), help="the report's and log's folder")
    add("--only", nargs="+", default=[], metavar="STAGE", help="run these, and what they need")
    add("--time-limit-s", type=seconds, help=f"for all stages; by default {plan.TIME_LIMIT_S}")
    add("--interpret", action="store_true", help="use no GPU: Triton's interpreter, tiny models")
    return parser.parse_args()


def run(args: argparse.Namespace, folder: Path) -> Report:
    default_limit_s = INTERPRETER_TIME_LIMIT_S if args.interpret else plan.TIME_LIMIT_S
    time_limit_s = args.time_limit_s or default_limit_s
    log_path = args.output / "log.txt"
    try:
        stages = plan.choose(plan.all_stages(folder, args.interpret), args.only, time_limit_s)
        commit = read_manifest(ROOT).commit or commit_of(ROOT)
        plan.check_host(args.interpret)
        args.output.mkdir(parents=True, exist_ok=True)
        log_path.write_text("")
        plan.lay_out(folder)
    except (ValueError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(BAD_INPUT)
    runner = StageRunner(folder, plan.environment(folder, args.interpret), log_path)
    workload = INTERPRETED if args.interpret else ON_GPU
    results = []
    for result in runner.run_all(stages, time_limit_s):
        print(describe_stage(result), flush=True)
        results.append(result)
    return Report(commit, workload, results, figures.read(folder))


def main() -> None:
    args = parse_arguments()
    # SIGTERM then also ends the running stage, and removes the checkpoint.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="pdmesh-gpu-") as folder:
        report = run(args, Path(folder))
        (args.output / "report.txt").write_text(report.to_text())
        (args.output / "report.json").write_text(report.to_json() + "\n")
        print("", *report.figure_lines(), f"The report and the log are in {args.output}", sep="\n")
    sys.exit(0 if report.has_passed else 1)


if __name__ == "__main__":
    main()
