"""One deployment, with every setting typed. It says nothing of the machine that it will run on."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pdmesh.config.settings import BootstrapSettings, GatewaySettings, WorkerSettings
from pdmesh.recipes.sections import Benchmark, Evaluation, Profiling, Resources

VERSION = 1


@dataclass(frozen=True)
class Group:
    """Workers that are alike. Aggregated ones have the role decode."""

    role: str
    name: str
    count: int
    settings: WorkerSettings
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    bootstrap: BootstrapSettings
    gateway: GatewaySettings
    groups: list[Group]
    name: str = ""
    container: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    resources: Resources = field(default_factory=Resources)
    benchmark: Benchmark | None = None
    evaluation: Evaluation | None = None
    profiling: Profiling | None = None
    lines: Mapping[str, int] = field(default_factory=dict)
    """By dotted path, which for a worker's setting starts with its group's name."""

    def line(self, path: str) -> int:
        """Of that key, or of the nearest one above it."""
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return self.lines.get(path, 0)

    def of_role(self, role: str) -> list[Group]:
        return [group for group in self.groups if group.role == role]

    @property
    def num_ranks(self) -> int:
        return sum(group.count * group.settings.num_ranks for group in self.groups)
