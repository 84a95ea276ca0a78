"""Runs a recipe's jobs, and records them in a results folder."""

import contextlib
import json
import platform
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from pdmesh.bench import report
from pdmesh.bench.evaluate import Evaluator
from pdmesh.bench.sweep import Sweep
from pdmesh.client.gateway import GatewayClient, Json
from pdmesh.errors import ExitError, StartupError
from pdmesh.recipes.sections import Benchmark, Evaluation

VERSION = 1
FILE = "result.json"
MAX_SLUG_LENGTH = 100
PACKAGES = ("pdmesh", "torch", "grpcio", "nixl", "mooncake-transfer-engine")
OPTIONAL_PACKAGES = ("mooncake-transfer-engine-non-cuda", "ray")


def slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9.]+", "-", name).strip("-.")[:MAX_SLUG_LENGTH] or "run"


def default_folder(name: str) -> Path:
    return Path("results", f"{slug(name)}-{datetime.now():%Y%m%d-%H%M%S}")


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "platform": platform.platform()}
    for name in (*PACKAGES, *OPTIONAL_PACKAGES):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


class Jobs:
    """A run's benchmark and evaluation.

    The constructor reads their data, so that a bad file shows before anything is launched.
    """

    def __init__(self, benchmark: Benchmark | None, evaluation: Evaluation | None) -> None:
        self._sweep = Sweep(benchmark) if benchmark else None
        self._evaluator = Evaluator(evaluation) if evaluation else None

    async def run(self, gateway: GatewayClient, result: Json) -> None:
        """Adds to `result` as it goes. Raises at the end if any request failed."""
        model = await gateway.model_name()
        result["model"] = model
        measurements: list[Json] = []
        if self._sweep:
            points: list[Json] = []
            settings = json.loads(self._sweep.settings.model_dump_json())
            result["benchmark"] = {"settings": settings, "points": points}
            async for point in self._sweep.points(gateway, model):
                points.append(point)
                print(report.describe_point(point), flush=True)
            measurements += points
        if self._evaluator:
            scores = await self._evaluator.run(gateway, model)
            result["evaluation"] = {"settings": self._evaluator.settings.model_dump(), **scores}
            print(report.describe_evaluation(result["evaluation"]), flush=True)
            measurements.append(scores)
        if failed := [measurement for measurement in measurements if measurement["failed"]]:
            count = sum(measurement["failed"] for measurement in failed)
            raise ExitError(f"{count} requests failed, the first with: {failed[0]['error']}")


@contextlib.contextmanager
def recording(folder: Path, name: str) -> Iterator[Json]:
    """Yields a result to fill in. However the block ends, the result is written with its status."""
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
    """Reads a result from its folder, or from its JSON file."""
    file = path / FILE if path.is_dir() else path
    try:
        result = json.loads(file.read_bytes())
    except OSError as error:
        raise StartupError(f"can't read {file}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"can't read {file}: {error}") from None
    if not isinstance(result, dict) or result.get("version") != VERSION or "status" not in result:
        raise StartupError(f"{file} is no result of version {VERSION}, which this pdmesh reads")
    return result
