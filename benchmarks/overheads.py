"""What a tiny launch costs through each way in: `python -m benchmarks.overheads [backend]`.

The unit is torch's `x + y` on small CPU tensors, in the same run. A row may take two plain launches and its own units.
"""

from __future__ import annotations

import argparse
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

import ka
from ka import ad

ITEMS, FACTOR, CHAIN, SAMPLES = 64, 0.9, 100, 7
START = np.linspace(0.5, 1.5, ITEMS)
VALUES, SLOPES = FACTOR * np.sin(START), FACTOR * np.cos(START)
TORCH_TARGET = 4  # times torch's own


@ka.kernel
def scale(y: Any, x: Any, a: float) -> None:
    i = ka.global_id()
    y[i] = a * math.sin(x[i])


def once(x: ka.Array) -> ka.Array:
    y = x.backend.empty(x.shape, x.dtype)
    scale(y, x, FACTOR, ndrange=ITEMS)
    return y


def chain(x: ka.Array) -> Any:
    y = x.copy()
    for _ in range(CHAIN // 2):
        scale(y, x, FACTOR, ndrange=ITEMS)
        scale(x, y, FACTOR, ndrange=ITEMS)
    return ka.array.sum(x)


def chain_slopes() -> Any:
    x, slopes = START, 1.0
    for _ in range(CHAIN):
        x, slopes = FACTOR * np.sin(x), slopes * FACTOR * np.cos(x)
    return slopes


@contextmanager
def idle_in_grad(backend: ka.Backend) -> Iterator[None]:
    """Another thread waits inside `ad.grad`, with a launch recorded."""
    inside, done = threading.Event(), threading.Event()

    def idle(x: ka.Array) -> Any:
        y = once(x)
        inside.set()
        done.wait()
        return ka.array.sum(y)

    thread = threading.Thread(target=ad.grad(idle), args=(backend.asarray(START, copy=True),))
    thread.start()
    try:
        while not inside.wait(0.1):
            if not thread.is_alive():
                raise RuntimeError("the other thread failed")
        yield
    finally:
        done.set()
        thread.join()


class Row(NamedTuple):
    run: Callable[[], Any]
    units: float  # the most that each launch may cost beyond two plain ones
    expected: Any
    result: Any = None  # the array that is checked, if `run` does not return it
    launches: int = 1
    during: Callable[[], AbstractContextManager[None]] = nullcontext


def rows(backend: ka.Backend) -> tuple[dict[str, Row], Callable[[], None]]:
    """The rows, and what puts their arrays back as they began."""
    x, y, dx, dy = [backend.empty(ITEMS) for _ in range(4)]
    tx = torch.tensor(START, device=backend.name)
    ty, side, gradient = torch.empty_like(tx), backend.stream(), ad.grad(chain)
    annotated = ad.Duplicated(y, dy), ad.Duplicated(x, dx), FACTOR

    def reset() -> None:
        x[...], y[...], dx[...], dy[...], ty[...] = START, 2, 1, 3, 2

    def plain() -> None:
        scale(y, x, FACTOR, ndrange=ITEMS)

    return {
        "plain": Row(plain, 0, VALUES, y),
        "on torch tensors": Row(lambda: scale(ty, tx, FACTOR, ndrange=ITEMS), 5, VALUES, ty),
        "on a side stream": Row(lambda: scale(y, x, FACTOR, ndrange=ITEMS, stream=side), 1, VALUES, y),
        "beside a thread in ad.grad": Row(plain, 0, VALUES, y, during=lambda: idle_in_grad(backend)),
        "ad.forward": Row(lambda: ad.forward(scale, *annotated, ndrange=ITEMS), 5, SLOPES, dy),
        "ad.reverse": Row(lambda: ad.reverse(scale, *annotated, ndrange=ITEMS), 5, 1 + 3 * SLOPES, dx),
        "x + y": Row(lambda: x + y, 2, START + 2),
        "each under ad.grad": Row(lambda: gradient(x), 20, chain_slopes(), launches=CHAIN),
    }, reset


def microseconds(run: Callable[[], Any], wait: Callable[[], None], calls: int) -> float:
    """The best of several batches."""
    best = math.inf
    for _ in range(SAMPLES):
        began = perf_counter()
        for _ in range(calls):
            run()
        wait()
        best = min(best, perf_counter() - began)
    return 1e6 * best / calls


def agrees(found: Any, expected: Any) -> bool:
    return bool(np.allclose(found.tolist(), expected, rtol=1e-10, atol=0))


def torch_operation(backend: ka.Backend, calls: int, rounds: int) -> bool:
    """Prints the time of a `ka.torch` operation and its gradient, and says whether all is right and in time."""
    leaf, passed = torch.tensor(START, device=backend.name, requires_grad=True), True
    operations = {
        "torch's own op and gradient": lambda x: FACTOR * x.sin(),
        "ka.torch, plain": ka.torch.function(once),
        "ka.torch, jitted": ka.torch.function(ka.jit(once)),
    }
    times = dict.fromkeys(operations, math.inf)
    for name, f in [*operations.items()] * rounds:
        times[name] = min(times[name], microseconds(lambda f=f: f(leaf).sum().backward(), backend.synchronize, calls))
    limit = TORCH_TARGET * times["torch's own op and gradient"]
    for name, f in operations.items():
        is_right = agrees(y := f(leaf).detach(), VALUES) and agrees(
            torch.autograd.grad(f(leaf), leaf, y * 0 + 1)[0], SLOPES
        )
        has_limit = name.endswith("jitted")
        verdict = "WRONG" if not is_right else "missed" if has_limit and times[name] > limit else ""
        print(f"{name:30}{times[name]:8.1f}{f'{limit:.1f}' * has_limit:>8}  {verdict}".rstrip())
        passed &= not verdict
    return passed


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.overheads", description=__doc__)
    parser.add_argument("backend", nargs="?", default="cpu", help="cpu or cuda")
    parser.add_argument("--calls", type=int, default=200, help="in each batch")
    parser.add_argument("--rounds", type=int, default=9, help="the rows take turns, as a machine's speed drifts")
    options = parser.parse_args(argv)
    backend, small = ka.backend(options.backend), torch.ones(ITEMS)
    table, reset = rows(backend)
    times, unit, wrong = dict.fromkeys(table, math.inf), math.inf, set()
    for name, row in [*table.items()] * options.rounds:
        unit = min(unit, microseconds(lambda: small + small, backend.synchronize, options.calls))
        with row.during():
            reset()
            calls = max(options.calls // row.launches, 1)
            times[name] = min(times[name], microseconds(row.run, backend.synchronize, calls) / row.launches)
            reset()  # the check is of a warm call, which takes the path that was timed
            returned = row.run()
            if not agrees(returned if row.result is None else row.result, row.expected):
                wrong.add(name)
    limits = {name: 2 * times["plain"] + row.units * unit for name, row in table.items()}
    missed = {name for name in table if times[name] > limits[name]}
    print(f"{backend.limits.device}; the unit is {unit:.2f} us\n{'':30}{'us':>8}{'limit':>8}")
    for name in table:
        verdict = "WRONG" if name in wrong else "missed" if name in missed else ""
        print(f"{name:30}{times[name]:8.1f}{limits[name]:8.1f}  {verdict}".rstrip())
    passed = torch_operation(backend, max(options.calls // 4, 1), min(options.rounds, 3))
    return bool(wrong or missed or not passed)


if __name__ == "__main__":
    sys.exit(main())
