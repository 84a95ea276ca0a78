"""One deployment, with every setting typed. It says nothing of the machine that it will run on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from pdmesh.config.settings import BootstrapSettings, GatewaySettings, Settings, WorkerSettings
from pdmesh.recipes.sections import Benchmark, Evaluation, Profiling, Resources

VERSION = 1


@dataclass(frozen=True)
class Group:
    """Workers with the same settings. Aggregated workers have the role decode."""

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
    """The line of each key, by its dotted path. A worker's setting starts with its group's name."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """Where each process got a setting from, by the same paths. For example, `prefill.page_size`
    may have come from `workers.page_size` or from `PDMESH_PAGE_SIZE`."""
    is_srt_slurm: bool = False

    def line(self, path: str) -> int:
        """Returns the line of that key, or else of the nearest key that contains it."""
        while path and path not in self.lines:
            path = path.rpartition(".")[0]
        return self.lines.get(path, 0)

    def line_of(self, group: Group, setting: str) -> int:
        return self.line(f"{group.name}.{setting}")

    @property
    def processes(self) -> dict[str, Settings]:
        """The settings of the bootstrap, the gateway and each group, by name."""
        workers = {group.name: group.settings for group in self.groups}
        return {"bootstrap": self.bootstrap, "gateway": self.gateway, **workers}

    @property
    def measured_model(self) -> str:
        """The name of the model that the jobs are sent to."""
        job = self.benchmark or self.evaluation
        return (job and job.model) or self.gateway.for_each_model()[0].model_name

    def by_model(self) -> list["Recipe"]:
        """Returns a recipe for each model alone. Only that of the measured model has the jobs."""
        if self.gateway.models is None:
            return [self]
        without_jobs = replace(self, benchmark=None, evaluation=None, profiling=None)
        measured_model = self.measured_model
        return [
            replace(
                self if gateway.model_name == measured_model else without_jobs,
                gateway=gateway,
                groups=[
                    each for each in self.groups if each.settings.model_name == gateway.model_name
                ],
            )
            for gateway in self.gateway.for_each_model()
        ]

    @property
    def is_fake(self) -> bool:
        """Whether every decode worker has the fake transport, and so needs no prefill worker."""
        return all(group.settings.transport == "fake" for group in self.of_role("decode"))

    def of_role(self, role: str) -> list[Group]:
        return [group for group in self.groups if group.role == role]

    @property
    def num_ranks(self) -> int:
        return sum(group.count * group.settings.num_ranks for group in self.groups)
