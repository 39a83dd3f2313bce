"""Messages among all ranks, sent so that none waits for a rank that will never answer.

Every operation opens with a roll call in which each rank names what it is doing, and a rank that
ends answers one last call. So either all ranks go on together, or all learn why they cannot.
"""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from dfdx_py.errors import DfdxError

T = TypeVar("T")

MOST_MESSAGE_BYTES = 1 << 30
"""MPI counts in a C int."""

_EAGER_SECONDS, _PATIENT_SECONDS, _NAP_SECONDS = 0.0001, 0.005, 0.0002
_offer_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class RankError(DfdxError, RuntimeError):
    """The ranks cannot work together: one has ended, or they are doing different things."""


class Farewell(NamedTuple):
    """A rank's answer to its last roll call, with its failure if it has one to report."""

    message: str = ""
    status: int = 0


class Alone:
    """The only rank."""

    rank = local_rank = 0
    size = 1

    def roll_call(self, op: str, value: T) -> list[T]:
        """Each rank's `value`, once all of them have come to `op`."""
        return [value]


class Job:
    """One of several ranks."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        # Our own, so that the program's other messages cannot mix with these.
        self._ranks = mpi.COMM_WORLD.Dup()
        self.rank: int = self._ranks.Get_rank()
        self.size: int = self._ranks.Get_size()
        self.host = self._ranks.Split_type(mpi.COMM_TYPE_SHARED)
        self.local_rank: int = self.host.Get_rank()
        self.is_cut_off = False
        """Whether this rank dropped out of a transfer. The others cannot learn that from it."""
        self.farewells: dict[int, Farewell] | None = None
        """By rank, after the last roll call."""
        self.compared_models: set[bytes] = set()
        """The fingerprints of those whose weights were found the same on every rank."""
        self._process = os.getpid()

    def roll_call(self, op: str, value: T) -> list[T]:
        if os.getpid() != self._process:
            raise RankError(f"{op}: a forked child is no rank. Start it with the spawn method.")
        if self.is_cut_off or self.farewells is not None:
            raise RankError(f"{op}: an earlier error has parted the ranks. Start the job again.")
        answers = self._exchange((op, value))
        if all(not isinstance(each, Farewell) and each[0] == op for each in answers):
            return [theirs for _, theirs in answers]
        self._part(answers)
        raise RankError(_disagreement(op, answers))

    def leave(self, farewell: Farewell) -> None:
        """Answers the next roll call of the others, unless the last one has been."""
        if self.farewells is None:
            self._part(self._exchange(farewell))

    def _part(self, answers: Sequence[Any]) -> None:
        self.farewells = {at: each for at, each in enumerate(answers) if isinstance(each, Farewell)}

    @contextmanager
    def transfer(self) -> Iterator[None]:
        """Around work that the other ranks count on this one to finish."""
        was_cut_off, self.is_cut_off = self.is_cut_off, True
        yield
        self.is_cut_off = was_cut_off

    def add_up(self, values: NDArray[Any]) -> None:
        """Replaces `values` with their sum over the ranks."""
        for chunk in _chunks(values):
            _wait(self._ranks.Iallreduce(self.mpi.IN_PLACE, chunk))

    def copy_first(self, content: NDArray[np.uint8]) -> None:
        """Replaces `content` with that of rank 0."""
        self._broadcast(content, 0)

    def _broadcast(self, content: NDArray[np.uint8], root: int) -> None:
        for chunk in _chunks(content):
            _wait(self._ranks.Ibcast(chunk, root))

    def _exchange(self, answer: object) -> list[Any]:
        own = pickle.dumps(answer)
        length, lengths = np.array([len(own)], np.int64), np.empty(self.size, np.int64)
        with self.transfer():
            _wait(self._ranks.Iallgather(length, lengths), may_be_long=True)
            content = np.empty(lengths.sum(), np.uint8)
            parts, byte = np.split(content, lengths.cumsum()[:-1]), self.mpi.BYTE
            if content.size <= MOST_MESSAGE_BYTES:
                _wait(self._ranks.Iallgatherv([own, byte], [content, lengths, byte]))
            else:
                parts[self.rank][:] = np.frombuffer(own, np.uint8)
                for root, part in enumerate(parts):
                    self._broadcast(part, root)
            return [pickle.loads(part.data) for part in parts]


def _chunks(flat: NDArray[Any]) -> Iterator[NDArray[Any]]:
    length = MOST_MESSAGE_BYTES // flat.itemsize
    return (flat[start : start + length] for start in range(0, flat.size, length))


def _wait(request: Any, may_be_long: bool = False) -> None:
    """MPI's own wait would hold up Ctrl-C, and spin on a core that a slower rank may need."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if may_be_long and waited > _PATIENT_SECONDS:
            time.sleep(_NAP_SECONDS)
        elif waited > _EAGER_SECONDS:
            _offer_core()


def _disagreement(op: str, answers: Sequence[Any]) -> str:
    for rank, answer in enumerate(answers):
        if isinstance(answer, Farewell):
            return f"{op}: rank {rank} has ended while the others still need it."
    rank = next(rank for rank, (theirs, _) in enumerate(answers) if theirs != answers[0][0])
    return (
        f"{op}: rank 0 called {answers[0][0]} while rank {rank} called {answers[rank][0]}. "
        "Every rank must make the same calls in the same order."
    )


def require_same(op: str, what: str, values: Sequence[object], advice: str) -> None:
    """`values` come from a roll call, so every rank raises or none does."""
    for rank, value in enumerate(values):
        if value != values[0]:
            raise RankError(f"{op}: ranks 0 and {rank} have different {what}. {advice}")
