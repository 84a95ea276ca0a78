"""Runs a recipe's jobs, and records them in a results folder."""

import contextlib
import json
import platform
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from pdmesh.bench import describe, ranking, report
from pdmesh.bench.columns import points_of
from pdmesh.bench.evaluate import Evaluator
from pdmesh.bench.load import Send
from pdmesh.bench.result_format import find_fault
from pdmesh.bench.role_use import MeshReader
from pdmesh.bench.sweep import Sweep
from pdmesh.client.gateway import GatewayClient, Json, ModelCard
from pdmesh.errors import ExitError, StartupError
from pdmesh.recipes.sections import Benchmark, Evaluation
from pdmesh.runtime.output import NO_ROOM, WriteError, show, write_whole

VERSION = 1
FILE = "result.json"
REPORT = "report.html"
OPENING = b'{\n "version": 1,'
"""Every result.json starts with these bytes."""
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
        job = benchmark or evaluation
        self.model_name = job.model if job else None
        self._sweep = Sweep(benchmark) if benchmark else None
        self._evaluator = Evaluator(evaluation) if evaluation else None

    def check_fit(self, context_length: int | None) -> None:
        """Raises if the trace can't be replayed on a server with this context."""
        if self._sweep:
            self._sweep.replay(context_length)

    async def run(
        self, gateway: GatewayClient, model: ModelCard, result: Json, send: Send | None = None
    ) -> None:
        """Adds to `result` as it goes. Raises at the end if any request failed.

        A simulation gives `send`, which then takes the benchmark's requests in the gateway's place.
        """
        result["model"] = model.name
        mesh = MeshReader(gateway)
        measurements: list[Json] = []
        if self._sweep:
            replay = self._sweep.replay(model.context_length)
            points: list[Json] = []
            settings = json.loads(self._sweep.settings.model_dump_json())
            result["benchmark"] = {"settings": settings, "points": points}
            if replay:
                result["benchmark"]["trace"] = replay.summary
            show(describe.workload(result["benchmark"]))
            async for point in self._sweep.points(gateway, model.name, replay, mesh, send):
                points.append(point)
                show(describe.point(point))
            measurements += points
        if self._evaluator:
            scores = await self._evaluator.run(gateway, model)
            result["evaluation"] = {"settings": self._evaluator.settings.model_dump(), **scores}
            show(describe.evaluation(result["evaluation"]))
            measurements.append(scores)
        if snapshot := await mesh.read():
            result["workers"] = snapshot.reports
        if failed := [measurement for measurement in measurements if measurement["failed"]]:
            count = sum(measurement["failed"] for measurement in failed)
            raise ExitError(f"{count} requests failed, the first with: {failed[0]['error']}")


def _holds_result(folder: Path) -> bool:
    """A run that measured nothing, or that couldn't write its output, leaves no result to keep."""
    file = folder / FILE
    if not file.exists():
        return False
    try:
        result = read(file)
    except StartupError:
        return not _is_cut_short(file)
    has_figures = bool(points_of(result)) or "evaluation" in result
    return has_figures and "write_error" not in result


def has_passed(folder: Path) -> bool:
    with contextlib.suppress(StartupError):
        return bool(read(folder)["status"] == "passed")
    return False


def _is_cut_short(file: Path) -> bool:
    """Earlier releases left half a file on a full disk. Another program's file must be kept."""
    with contextlib.suppress(OSError):
        content = file.read_bytes()
        return OPENING.startswith(content[: len(OPENING)]) and not content.endswith(b"\n}\n")
    return False


def _prepare(folder: Path) -> None:
    """Finds a folder that can't take a byte before any time is spent on measuring."""
    try:
        if _holds_result(folder):
            raise StartupError(f"{folder} already holds a result; choose another --output")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(b"\n")
    except OSError as error:
        kind = WriteError if error.errno in NO_ROOM else StartupError
        raise kind(f"can't write in {folder}: {error.strerror}; see --output") from None


@contextlib.contextmanager
def recording(folder: Path, name: str, simulated: bool = False) -> Iterator[Json]:
    """Yields a result to fill in. However the block ends, the result is written with its status."""
    _prepare(folder)
    started = datetime.now(UTC).isoformat(timespec="seconds")
    result: Json = {"version": VERSION, "name": name, "started": started, "status": "failed"}
    result["simulated"] = simulated
    result["versions"] = _versions()
    try:
        yield result
        result["status"] = "passed"
    except BaseException as error:
        result["error"] = str(error) or "interrupted"
        if isinstance(error, WriteError):
            result["write_error"] = str(error)
        raise
    finally:
        _save(folder, result)


def _as_json(result: Json) -> str:
    return json.dumps(result, indent=1) + "\n"


def _save(folder: Path, result: Json) -> None:
    """The figures take the room first, in a result that stays failed until all is written."""
    file = folder / FILE
    unfinished = result | {"status": "failed", "write_error": "the results were not all written"}
    is_kept = False
    try:
        write_whole(file, _as_json(unfinished))
        is_kept = True
        write_whole(folder / REPORT, report.render([result]))
        write_whole(file, _as_json(result))
    except WriteError as error:
        with contextlib.suppress(OSError):
            (folder / REPORT).unlink()
        kept = file if is_kept else _save_elsewhere(unfinished)
        remains = f"what was measured is in {kept}" if kept else "only what was printed remains"
        causes = "; then ".join(filter(None, [result.get("error"), str(error)]))
        raise WriteError(f"{causes}; {remains}") from None
    show(f"{describe.marked(result['status'], result)}: {folder / REPORT}")


def _save_elsewhere(result: Json) -> Path | None:
    with contextlib.suppress(WriteError, OSError):  # There may be no usable temporary folder.
        spare = Path(tempfile.gettempdir(), f"pdmesh-result-{uuid.uuid4().hex[:8]}.json")
        write_whole(spare, _as_json(result))
        return spare
    return None


def variant_folder(root: Path, number: int, name: str) -> Path:
    return root / f"{number:02}-{slug(name)}"


def summarise(root: Path, variants: Sequence[Json]) -> None:
    """Prints the ranking of a recipe's variants, and writes one report of them all."""
    if text := ranking.as_text(variants):
        show(f"\n{text}\n")
    write_whole(root / REPORT, report.render(variants, by_item=False))
    show(f"all variants: {root / REPORT}")


def variants_in(path: Path) -> list[Path]:
    """Returns the folders of the variants that were run into this one, or else the path itself."""
    if (path / FILE).exists():
        return [path]
    return sorted(file.parent for file in path.glob(f"[0-9][0-9]*-*/{FILE}")) or [path]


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
    if fault := find_fault(result):
        raise StartupError(f"can't read {file}: {fault}")
    return {key: value for key, value in result.items() if value is not None}
