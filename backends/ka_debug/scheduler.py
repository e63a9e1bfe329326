"""Runs the items of a group one at a time, and lets them meet at collectives.

An item that waits needs a stack of its own. The first to wait keeps the caller's thread and conducts the
others from there, each on a thread that runs only when told to. A kernel that never waits starts no thread.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from ka.errors import BackendError

_Member = TypeVar("_Member")


class Abandoned(BaseException):
    """Unwinds an item after another one has failed."""


class _Turn(Generic[_Member]):
    def __init__(self, member: _Member) -> None:
        self.member = member
        self.request: Any = None  # set while it waits
        self.answer: Any = None
        self.thread: threading.Thread | None = None
        self.go = threading.Semaphore(0)


class GroupScheduler(Generic[_Member]):
    """`run_item(member)` runs one item. `meet(members, requests)` gives the answers, once all that are left wait."""

    def __init__(
        self,
        members: Sequence[_Member],
        run_item: Callable[[_Member], None],
        meet: Callable[[list[_Member], list[Any]], Sequence[Any]],
    ) -> None:
        self._run_item, self._meet = run_item, meet
        self._ready = deque(_Turn(member) for member in members)
        self._waiting: list[_Turn[_Member]] = []
        self._threaded: list[_Turn[_Member]] = []
        self._paused = threading.Semaphore(0)
        self._failure: BaseException | None = None
        self._current: _Turn[_Member]
        self.abandoned = False

    def run(self) -> None:
        try:
            while self._ready and not self._threaded:
                self._current = self._ready.popleft()
                self._run_item(self._current.member)
            self._conduct(until=None)
        finally:
            self.abandoned = True
            for turn in self._threaded:
                turn.go.release()
            for turn in self._threaded:
                # After an interrupt, the running item may be in a loop that never ends.
                if turn.thread and (turn is not self._current or self._failure):
                    turn.thread.join()

    def wait(self, request: Any) -> Any:
        """Called by the running item."""
        turn = self._current
        turn.request = request
        self._waiting.append(turn)
        if turn.thread:
            self._paused.release()
            turn.go.acquire()
            if self.abandoned:
                raise Abandoned
        else:
            self._conduct(until=turn)
        return turn.answer

    def _conduct(self, until: _Turn[_Member] | None) -> None:
        while self._ready or self._waiting:
            if not self._ready:
                waiting, self._waiting = self._waiting, []
                answers = self._meet([turn.member for turn in waiting], [turn.request for turn in waiting])
                for turn, answer in zip(waiting, answers):
                    turn.answer = answer
                self._ready.extend(waiting)
            turn = self._current = self._ready.popleft()
            if turn is until:
                return
            if turn.thread:
                turn.go.release()
            else:
                self._start(turn)
            self._paused.acquire()
            if self._failure:
                raise self._failure

    def _start(self, turn: _Turn[_Member]) -> None:
        turn.thread = threading.Thread(target=self._work, args=(turn,), name="ka work-item", daemon=True)
        try:
            turn.thread.start()
        except RuntimeError as error:
            raise BackendError(f"each waiting work-item needs a thread ({error}). Use a smaller workgroup.") from None
        self._threaded.append(turn)

    def _work(self, turn: _Turn[_Member]) -> None:
        try:
            self._run_item(turn.member)
        except Abandoned:
            pass
        except BaseException as error:
            self._failure = error
        self._paused.release()
