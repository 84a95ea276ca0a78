"""The order in which a worker starts."""

import asyncio

from pdmesh.engine.builtin import BuiltinEngine
from pdmesh.membership.bootstrap_client import Registration


async def test_an_engine_starts_its_processes_before_the_worker_uses_grpc(pair, model, monkeypatch):
    events = []

    async def start_slowly(engine, start=BuiltinEngine.start):
        await asyncio.sleep(0.05)
        await start(engine)
        events.append("engine started")

    def register(registration, run=Registration.run):
        events.append("registering")
        return run(registration)

    monkeypatch.setattr(BuiltinEngine, "start", start_slowly)
    monkeypatch.setattr(Registration, "run", register)
    async with pair(model, None, {}):
        assert events == ["engine started", "registering"]
