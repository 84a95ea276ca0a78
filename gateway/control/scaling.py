"""Starts and removes a model's workers under `up`, until each role has the number asked for."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass

from pdmesh.errors import Code, RequestError, invalid
from pdmesh.launch.control import Command, Reply, SupervisorClient
from pdmesh.v1.admin_pb2 import ScaleResponse

from ..routing.router import Router
from .checks import confirm_ready, why_needed
from .removal import Member, begin_removal, wait_until_gone
from .waiting import LONGEST_CHANGE_S, is_serving

MAX_WORKERS = 1024
"""This bounds each role, so that a slip of the finger doesn't start processes without end."""
START_POLL_S = 0.1


def check_counts(counts: Mapping[str, int]) -> None:
    if not counts:
        raise RequestError(Code.INVALID, "give the number of prefill or decode workers, or both")
    for role, count in counts.items():
        least = 1 if role == "decode" else 0
        if not least <= count <= MAX_WORKERS:
            raise invalid(role, f"must be from {least} to {MAX_WORKERS}")


@dataclass(frozen=True)
class Scaling:
    """The caller holds the model's lock throughout."""

    router: Router
    supervisor: SupervisorClient

    async def run(self, counts: Mapping[str, int]) -> ScaleResponse:
        """Workers leave before others start, since those may need their cores or GPUs."""
        ready = await confirm_ready(self.router)
        listing = await self.supervisor.ask(Command(action="list"))
        members = self._members(listing)
        surplus: list[Member] = []
        lacking: list[str] = []
        for role, count in counts.items():
            of_role = [member for member in members if member.role == role]
            surplus += of_role[count:]
            lacking += [role] * (count - len(of_role))
        leaving = [member.worker for member in surplus if member.worker]
        if why_not := why_needed(self.router, ready, leaving):
            raise RequestError(Code.INVALID, f"with these numbers, {why_not}")
        if lacking:
            self._check_revision(listing, {worker.info.revision for worker in ready})

        for member in surplus:
            await begin_removal(member, self.supervisor)
        await wait_until_gone(self.router, surplus, self.supervisor)
        started = await self._start(lacking)
        roles = [member.role for member in members if member not in surplus] + lacking
        self.router.expected.update(prefill=roles.count("prefill"), decode=roles.count("decode"))
        removed = [member.id for member in surplus]
        return ScaleResponse(**self.router.expected, started=started, removed=removed)

    def _members(self, listing: Reply) -> list[Member]:
        """Lists the workers that aren't leaving, in the order in which they are kept.

        Those that serve come first. Of those, any that `up` didn't start come first, since they may
        have newer weights, and then the oldest, which have cores of their own.
        """
        router = self.router
        supervised = [each for each in listing.workers if each.model == router.model_name]
        ids = [each.id for each in supervised]
        leaving = {each.id for each in supervised if each.is_leaving}
        members = {each.id: Member(each.id, each.role, None, True) for each in supervised}
        # A usable incarnation comes last, and so replaces any other with its id.
        for worker in sorted(router.workers.values(), key=lambda worker: worker.is_usable):
            if worker.is_switching:
                raise RequestError(Code.UNAVAILABLE, f"{worker.id} is switching its role")
            if worker.draining_since is not None:
                leaving.add(worker.id)
            elif not worker.mismatch:
                members[worker.id] = Member(worker.id, worker.role, worker, worker.id in ids)

        def order(member: Member) -> tuple[bool, int]:
            serves = member.worker is not None and member.worker.is_usable
            return not serves, ids.index(member.id) if member.is_supervised else -1

        return sorted((each for each in members.values() if each.id not in leaving), key=order)

    def _check_revision(self, listing: Reply, served: set[str]) -> None:
        """After a rollout, `up` would bring the old weights back."""
        own = listing.revisions[self.router.model_name]
        if served and own not in served:
            raise RequestError(
                Code.INVALID,
                f"`up` starts workers of revision {own!r}, and the mesh now serves "
                f"{min(served)!r}; start further workers as you started those",
            )

    async def _start(self, roles: list[str]) -> list[str]:
        """If any worker fails to start, all that aren't serving yet are removed again."""
        starting: dict[str, str] = {}
        try:
            for role in roles:
                command = Command(action="add", model=self.router.model_name, role=role)
                starting[(await self.supervisor.ask(command)).workers[-1].id] = role
            await self._wait_until_serving(starting)
        except RequestError:
            failed = [
                Member(worker_id, role, None, True)
                for worker_id, role in starting.items()
                if not is_serving(self.router, worker_id, role)
            ]
            for member in failed:
                await begin_removal(member, self.supervisor)
            await wait_until_gone(self.router, failed, self.supervisor)
            raise
        return list(starting)

    async def _wait_until_serving(self, starting: Mapping[str, str]) -> None:
        deadline = time.monotonic() + LONGEST_CHANGE_S
        while pending := [
            worker_id
            for worker_id, role in starting.items()
            if not is_serving(self.router, worker_id, role)
        ]:
            listed = await self.supervisor.workers()
            intact = {each.id for each in listed if not (each.num_restarts or each.is_leaving)}
            if failed := [worker_id for worker_id in pending if worker_id not in intact]:
                message = f"{failed[0]} exited while it started; the log of `up` has the cause"
                raise RequestError(Code.UNAVAILABLE, message)
            if time.monotonic() > deadline:
                message = f"{pending[0]} is not serving after {LONGEST_CHANGE_S:g} s"
                raise RequestError(Code.UNAVAILABLE, message)
            await asyncio.sleep(START_POLL_S)
