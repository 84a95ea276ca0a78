"""Sends requests to a simulated mesh at their times, while a controller watches and steers it."""

import asyncio
import random
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from pdmesh.bench.load import RandomPrompts
from pdmesh.bench.traces import PlannedRequest
from pdmesh.simulator.deployment import Deployment
from pdmesh.simulator.mesh import SimulatedAnswer, SimulatedMesh, simulate
from pdmesh.tasks import until

Controller = Callable[[SimulatedMesh], Coroutine[Any, Any, object]]
"""It sleeps with `asyncio.sleep`, and is cancelled when the last answer has ended."""


def replay(
    deployment: Deployment, requests: Sequence[PlannedRequest], *controllers: Controller
) -> list[SimulatedAnswer]:
    """Returns an answer for each request. The requests must be in the order of their times."""

    async def send_all(mesh: SimulatedMesh) -> None:
        clock = asyncio.get_running_loop().time
        prompts = RandomPrompts(deployment.vocab_size, random.Random(0))
        async with asyncio.TaskGroup() as group:
            for request in requests:
                await asyncio.sleep((request.due_s or 0) - clock())
                group.create_task(mesh.generate(prompts.make(request), request.output_len))

    async def load(mesh: SimulatedMesh) -> list[SimulatedAnswer]:
        await until(send_all(mesh), *(controller(mesh) for controller in controllers))
        return mesh.answers

    return simulate(deployment, load)
