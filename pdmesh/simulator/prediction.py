"""Runs a recipe's benchmark against a simulated mesh, and records it as `pdmesh run` would."""

from dataclasses import asdict
from pathlib import Path

from pdmesh.bench import results
from pdmesh.bench.launch_record import LaunchRecord
from pdmesh.client.gateway import ModelCard
from pdmesh.errors import StartupError
from pdmesh.recipes.recipe import Recipe
from pdmesh.recipes.sections import Benchmark
from pdmesh.simulator.client import SimulatedClient
from pdmesh.simulator.costs import Costs
from pdmesh.simulator.deployment import Deployment
from pdmesh.simulator.mesh import SimulatedMesh, simulate

DEFAULT_SEED = 0
"""A simulated cache starts empty, so every simulation may as well have the same requests."""


def check_has_benchmark(recipe: Recipe) -> Benchmark:
    if recipe.benchmark is None:
        raise StartupError(f"{recipe.name} has no benchmark; add one, with a load or a trace")
    return recipe.benchmark


class Prediction:
    """The constructor raises StartupError for all that is wrong with the recipe or its trace."""

    def __init__(self, recipe: Recipe, costs: Costs) -> None:
        benchmark = check_has_benchmark(recipe)
        self.name = recipe.name
        self.deployment = Deployment.of(recipe, costs)
        defaults = {"vocab_size": self.deployment.vocab_size, "seed": DEFAULT_SEED}
        given = benchmark.model_dump(include=set(defaults), exclude_none=True)
        self._jobs = results.Jobs(benchmark.model_copy(update=defaults | given), None)
        context_length = self.deployment.context_length
        self._model = ModelCard(recipe.measured_model, context_length)
        self._jobs.check_fit(context_length)
        if not benchmark.trace and benchmark.input_len + benchmark.answer_tokens > context_length:
            raise StartupError(
                f"input_len and output_len exceed the context of {context_length} tokens; "
                "shorten them, or see context_length and max_total_tokens"
            )

    def record(self, folder: Path) -> None:
        """Raises ExitError, after writing the result, if any request failed."""
        deployment = self.deployment
        with results.recording(folder, self.name, simulated=True) as result:
            result["settings"] = LaunchRecord(deployment.plan).as_json()
            result["simulation"] = {
                "is_one_machine": deployment.is_one_machine,
                "caveats": list(deployment.caveats),
            }

            async def run_jobs(mesh: SimulatedMesh) -> None:
                client = SimulatedClient(mesh)
                try:
                    await self._jobs.run(client, self._model, result, client.send)
                finally:
                    result["simulation"]["switches"] = list(map(asdict, mesh.switches))

            simulate(deployment, run_jobs)
