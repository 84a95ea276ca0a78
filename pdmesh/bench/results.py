"""A run's jobs, and the folder that records them."""

import contextlib
import json
import platform
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from pdmesh.bench import report
from pdmesh.bench.evaluate import Exam
from pdmesh.bench.sweep import Sweep
from pdmesh.client.gateway import Gateway, Json
from pdmesh.errors import ExitError, StartupError
from pdmesh.recipes.sections import Benchmark, Evaluation

VERSION = 1
FILE = "result.json"
PACKAGES = ("pdmesh", "torch", "grpcio", "nixl", "mooncake-transfer-engine")
OPTIONAL_PACKAGES = ("mooncake-transfer-engine-non-cuda", "ray")


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[:100] or "run"


def default_folder(name: str) -> Path:
    return Path("results", f"{slug(name)}-{datetime.now():%Y%m%d-%H%M%S}")


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in (*PACKAGES, *OPTIONAL_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class Jobs:
    """Making it reads the data, so that a bad file shows before anything is launched."""

    def __init__(self, benchmark: Benchmark | None, evaluation: Evaluation | None) -> None:
        self._benchmark = benchmark and (benchmark, Sweep(benchmark))
        self._evaluation = evaluation and (evaluation, Exam(evaluation))

    async def run(self, gateway: Gateway, result: Json) -> None:
        """Adds to `result` as it goes. Raises at the end if any request failed."""
        model, outcomes = await gateway.model_name(), []
        result["model"] = model
        if self._benchmark:
            settings, sweep = self._benchmark
            points: list[Json] = []
            result["benchmark"] = {
                "settings": json.loads(settings.model_dump_json()),
                "points": points,
            }
            async for point in sweep.points(gateway, model):
                points.append(point)
                print(report.describe_point(point), flush=True)
            outcomes += points
        if self._evaluation:
            wanted, exam = self._evaluation
            outcomes.append(await exam.take(gateway, model))
            result["evaluation"] = {"settings": wanted.model_dump(), **outcomes[-1]}
            print(report.describe_evaluation(result["evaluation"]), flush=True)
        if failed := [outcome for outcome in outcomes if outcome["failed"]]:
            count = sum(outcome["failed"] for outcome in failed)
            raise ExitError(f"{count} requests failed, the first with: {failed[0]['error']}")


@contextlib.contextmanager
def recording(folder: Path, name: str) -> Iterator[Json]:
    """However the block ends, the folder gets what it had so far, and says how it ended."""
    if (folder / FILE).exists():
        raise StartupError(f"{folder} already holds a result; choose another --output")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StartupError(f"can't make {folder}: {error.strerror}; see --output") from None
    started = datetime.now(UTC).isoformat(timespec="seconds")
    result: Json = {"version": VERSION, "name": name, "started": started, "status": "failed"}
    result["versions"] = _versions()
    try:
        yield result
        result["status"] = "passed"
    except BaseException as error:
        result["error"] = str(error) or "interrupted"
        raise
    finally:
        (folder / FILE).write_text(json.dumps(result, indent=1) + "\n")
        (folder / "report.html").write_text(report.render([result]), "utf-8")
        print(f"{result['status']}: {folder / 'report.html'}", flush=True)


def read(path: Path) -> Json:
    """From a results folder, or its JSON file."""
    file = path / FILE if path.is_dir() else path
    try:
        result = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"can't read {file}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(result, dict) or result.get("version") != VERSION or "status" not in result:
        raise StartupError(f"{file} is no result of version {VERSION}, which this pdmesh reads")
    return result
