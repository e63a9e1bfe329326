"""Launches of stages. Each passes through the program-level tracers that are open on this thread, innermost first."""

from __future__ import annotations

import threading
from typing import Any

from ka.ad import scratch
from ka.device import recording
from ka.launch import calls
from ka.launch.overloads import Overload
from ka.launch.record import Launch, submit


def Job(backend: Any, stream: Any, ranges: Any, arrays: Any, scalars: Any) -> Launch:  # ALIAS
    return Launch(None, stream, ranges, arrays, scalars)  # type: ignore[arg-type]


class _Thread(threading.local):
    assigning = False  # the launches that are being made stand for an assignment

    @property
    def tracer(self) -> Any:
        return recording.thread.recorder if recording.is_differentiating() else None


thread = _Thread()


def run(stage: Any, job: Launch) -> None:
    submit(job._replace(overload=stage))


def stand_ins(staged: Any, originals: Any) -> Any:
    return calls.stand_ins(staged, originals)


def array_work(job: Launch) -> Any:
    return job.queue.current()


def zeros(job: Launch, shape: tuple[int, ...], dtype: Any) -> Any:
    return scratch.zeros(job.queue, shape, dtype)


def legacy(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        for n in (0, 1):
            if isinstance(args[n], Overload):
                args = (*args[:n], args[n + 1]._replace(overload=args[n]), *args[n + 2 :])
                break
        return function(*args, **kwargs)

    return call
