"""ka's private copy of a communicator, and the rules that turn a failure on one rank into the end of the job.

Note: no hangs. Every operation, and leaving the program, sends a message to both neighbours on the ring of ranks,
tagged with what the operation is. If any two ranks disagree about what comes next, then so do two neighbours.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from mpi4py import MPI

from ka.dtypes import finfo
from ka.errors import DifferentiationError, LaunchError
from ka.memory.arrays import HostArray
from ka.tracebacks import calling_line

ACTIVITY_BITS = 5  # of a tag: one for each level of differentiation
_LEAVING = 0  # the code in the tag of a rank's last message
_SPIN_SECONDS, _NAP_SECONDS = 5e-3, 1e-4
_NOTHING = np.empty(0, np.uint8)


def wait(requests: list[MPI.Request]) -> None:
    """Unlike MPI's own wait, this answers Ctrl-C and gives the core to ranks that share it."""
    patience = time.monotonic() + _SPIN_SECONDS
    while not MPI.Request.Testall(requests):
        _pause(patience)


class Channel:
    def __init__(self, given: MPI.Intracomm) -> None:
        self.comm, request = given.Idup()
        wait([request])
        self.comm.Set_errhandler(MPI.ERRORS_RETURN)
        self.rank, self.size = given.rank, given.size
        self.open_exchanges: set[int] = set()  # their serials
        self._ring = {(self.rank + by) % self.size for by in (-1, 1)} - {self.rank}
        self._codes = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) >> ACTIVITY_BITS
        node = self.comm.Split_type(MPI.COMM_TYPE_SHARED)
        self.rank_on_node = node.rank
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))
        rivals = sum(bool(cores & theirs) for theirs in node.allgather(cores))
        node.Free()
        if rivals > 1:
            _limit_threads(max(1, len(cores) // rivals))

    def post(
        self, what: str, modes: str, activity: int, sends: Mapping[int, HostArray], receives: Mapping[int, HostArray]
    ) -> Callable[[], int]:
        """Start messages of bytes, by rank. The result waits, and gives the activity of the ranks that sent any."""
        if len(modes) > ACTIVITY_BITS:
            raise DifferentiationError(f"ka.mpi follows at most {ACTIVITY_BITS} nested derivatives.", calling_line())
        code = 1 + zlib.crc32(f"{what} {modes}".encode()) % (self._codes - 1)
        return self._post(what, code, activity, sends, receives)

    def _post(
        self, what: str, code: int, activity: int, sends: Mapping[int, HostArray], receives: Mapping[int, HostArray]
    ) -> Callable[[], int]:
        partners = sorted({*self._ring, *sends, *receives})
        incoming = [self.comm.Irecv(_bytes(receives, rank), rank, MPI.ANY_TAG) for rank in partners]
        outgoing = [self.comm.Isend(_bytes(sends, rank), rank, code << ACTIVITY_BITS | activity) for rank in partners]
        _unfinished.append(requests := incoming + outgoing)  # they own the buffers that MPI is using

        def finish() -> int:
            theirs, waiting = 0, dict(zip(partners, incoming))
            patience = time.monotonic() + _SPIN_SECONDS
            while waiting:  # in any order, as the one that is wrong may hold up the rest
                for rank, request in list(waiting.items()):
                    tag = self._arrived(request, rank, what, code, receives.get(rank, _NOTHING).nbytes)
                    if tag is not None:
                        theirs |= tag % (1 << ACTIVITY_BITS) if rank in receives else 0
                        del waiting[rank]
                if waiting:
                    _pause(patience)
            wait(outgoing)
            _unfinished[:] = [other for other in _unfinished if other is not requests]
            return theirs

        return finish

    def _arrived(self, request: MPI.Request, rank: int, what: str, code: int, nbytes: int) -> int | None:
        """The tag, if the message is here."""
        status = MPI.Status()
        try:
            if not request.Test(status):
                return None
            if status.tag >> ACTIVITY_BITS == code and status.count == nbytes:
                return int(status.tag)
            has_left = status.tag == _LEAVING
        except MPI.Exception as error:
            if error.Get_error_class() != MPI.ERR_TRUNCATE:
                raise
            has_left = False
        raise LaunchError(
            f"rank {self.rank} is {what}, but rank {rank} {'has ended' if has_left else 'is doing something else'}. "
            "Every rank must make the same ka.mpi calls in the same order, on the same kinds of array, and inside "
            "the same ad.grad, ad.jvp and ad.checkpointed.",
            calling_line(),
        )

    def total(self, value: Any) -> Any:
        from ka.mpi.reductions import summed

        return summed(self, value)

    def differing(self, numbers: Sequence[Any]) -> int | None:
        mine = np.array(numbers, np.complex128)
        self.post(f"comparing {len(mine)} scalars", "", 0, {}, {})()
        everyones = np.empty((self.size, len(mine)), np.complex128)
        wait([self.comm.Iallgather(mine, everyones)])
        tolerances = [float(finfo(np.result_type(number)).eps) ** 0.5 for number in numbers]
        alike = np.isclose(everyones, everyones[0], tolerances, 0, equal_nan=True).all(axis=0)
        return None if alike.all() else int(alike.argmin())

    def leave(self) -> Callable[[], int]:
        return self._post("ending", _LEAVING, 0, {}, {})


def _pause(patience: float) -> None:
    if time.monotonic() > patience:
        time.sleep(_NAP_SECONDS)
    elif hasattr(os, "sched_yield"):
        os.sched_yield()


def _bytes(parts: Mapping[int, HostArray], rank: int) -> tuple[HostArray, MPI.Datatype]:
    return parts.get(rank, _NOTHING).reshape(-1).view(np.uint8), MPI.BYTE


def _limit_threads(count: int) -> None:
    """Ranks that share cores share them out, unless the user has chosen."""
    if "NUMBA_NUM_THREADS" in os.environ:
        return
    if numba := sys.modules.get("numba"):
        numba.set_num_threads(min(count, numba.get_num_threads()))
    else:
        os.environ["NUMBA_NUM_THREADS"] = str(count)


_channels: list[Channel] = []
_unfinished: list[list[MPI.Request]] = []
_KEY = MPI.Comm.Create_keyval()
_PROCESS = os.getpid()


def channel_of(comm: Any) -> Channel:
    """The first call for a communicator is collective."""
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise LaunchError(f"comm must be an mpi4py intracommunicator, not {comm!r}.", calling_line())
    channel: Any = comm.Get_attr(_KEY)
    if channel is None:
        if not _channels:  # MPI.Finalize deletes this first, so a rank that calls it leaves as one that exits does
            MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_leave), True)
        comm.Set_attr(_KEY, channel := Channel(comm))
        _channels.append(channel)
    assert isinstance(channel, Channel)
    return channel


def _has_company() -> bool:
    return os.getpid() == _PROCESS and MPI.Is_initialized() and not MPI.Is_finalized() and MPI.COMM_WORLD.size > 1


def _abort(reason: str) -> None:
    print(f"ka.mpi: ending the job, as rank {MPI.COMM_WORLD.rank} {reason}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(0.2)  # the launcher drops what it has not forwarded yet
    MPI.COMM_WORLD.Abort(1)


def _report_and_abort(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
    try:
        _report(kind, error, traceback)
    finally:
        if _has_company():
            _abort(f"raised {kind.__name__}: {str(error).partition(chr(10))[0]}")


@atexit.register
def _leave(*_: object) -> None:
    """`sys.exit` reaches no hook, and MPI would wait at its own exit for ranks that are waiting for this one."""
    if _channels and _has_company():
        leaving, _channels[:] = list(_channels), []  # an exit handler may call MPI.Finalize after this
        try:
            for finish in [channel.leave() for channel in leaving]:
                finish()
        except LaunchError:
            _abort("ended while another rank was waiting for it.")


_report, sys.excepthook = sys.excepthook, _report_and_abort
