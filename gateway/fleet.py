"""The usable workers, arranged for routing. It is made again when one changes beyond its load."""

import bisect
from collections.abc import Collection, Iterable
from functools import cached_property

import numpy as np

from pdmesh.v1.worker_pb2 import ModelFingerprint

from .members import Member
from .seats import Numbers


def _rows(members: Iterable[Member]) -> Numbers:
    return np.array([seat.row for member in members for seat in member.seats], np.intp)


class Fleet:
    def __init__(self, members: Collection[Member]) -> None:
        decodes = [member for member in members if member.is_decode and not member.obstacle]
        # Fake ones serve only where no other has joined, ready or not.
        real = [member for member in decodes if not member.is_fake]
        self.decodes = [member for member in real or decodes if member.is_usable]
        self.prefills = {m.incarnation: m for m in members if m.is_usable and not m.is_decode}
        self.places = sum(member.record.info.max_running_requests for member in self.decodes)
        self.context_length = max((member.context_length for member in self.decodes), default=0)
        self.seats = {s.row: s for m in (*self.decodes, *self.prefills.values()) for s in m.seats}
        self._prefill_contexts = sorted({m.context_length for m in self.prefills.values()})
        self._alone: dict[int, Numbers] = {}
        self._partners: dict[Member, Numbers] = {}
        self._like: dict[bytes, Numbers] = {}

        self.rows = _rows(self.decodes)
        """Of the decode replicas. The other arrays about them are in this order."""
        self.are_fake = self._each([member.is_fake for member in self.decodes])
        self.contexts = np.zeros(max(self.seats, default=0) + 1, np.int64)
        """By row."""
        self.contexts[list(self.seats)] = [s.member.context_length for s in self.seats.values()]

    def _each(self, values: list[bool]) -> Numbers:
        counts = np.array([len(member.seats) for member in self.decodes], np.intp)
        return np.array(values, bool).repeat(counts)

    def alone(self, prompt_tokens: int) -> Numbers:
        """Whether each decode replica lacks a prefill worker with room for such a prompt."""
        too_short = bisect.bisect_left(self._prefill_contexts, prompt_tokens)
        if too_short not in self._alone:
            fit = {key for key, m in self.prefills.items() if m.context_length >= prompt_tokens}
            self._alone[too_short] = self._each([fit.isdisjoint(m.agreed) for m in self.decodes])
        return self._alone[too_short]

    @cached_property
    def can_hand_off(self) -> bool:
        return bool((self.are_fake | ~self.alone(0)).any())

    def like(self, fingerprint: ModelFingerprint) -> Numbers:
        """Whether each decode replica has that model."""
        if (key := fingerprint.SerializeToString()) not in self._like:
            same = [member.record.info.fingerprint == fingerprint for member in self.decodes]
            self._like[key] = self._each(same)
        return self._like[key]

    def partners(self, decode: Member, prompt_tokens: int) -> Numbers:
        """The rows of the prefill replicas that can compute such a prompt for it."""
        if decode not in self._partners:
            self._partners[decode] = _rows(filter(None, map(self.prefills.get, decode.agreed)))
        rows = self._partners[decode]
        return rows[self.contexts[rows] >= prompt_tokens]
