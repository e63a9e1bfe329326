"""What a jitted call costs in Python: a tiny step in a loop, and recording."""

import math
import time

import numpy as np
import torch

import ka
from benchmarks.overheads import FACTOR, ITEMS, START, agrees, microseconds, scale
from ka import ad

LAUNCHES = 2  # in a step


def step(x, y, factor):
    scale(y, x, factor, ndrange=ITEMS)
    scale(x, y, factor, ndrange=ITEMS)


def loop(step, steps):
    def total(start):
        x, y = start.copy(), start.copy()
        for _ in range(steps):
            step(x, y, FACTOR)
        return ka.array.sum(x)

    return total


def reference(steps):
    """The loop's sum and its gradient."""
    x, slopes = START, 1.0
    for _ in range(LAUNCHES * steps):
        x, slopes = FACTOR * np.sin(x), slopes * FACTOR * np.cos(x)
    return x.sum(), slopes


class Overheads:
    def __init__(self, backend, steps, rounds):
        self.backend, self.steps, self.rounds = backend, steps, rounds
        self.x, jitted = backend.asarray(START, copy=True), ka.jit(step)
        self.loops = {"plain": loop(step, steps), "step": loop(jitted, steps), "grad": ad.grad(loop(jitted, steps))}
        for call in [*self.loops.values()] * 3:
            call(self.x)
        self.kept, _ = self.first_calls(steps)  # with its compiled code

    def timed(self, call):
        began = time.perf_counter()
        call(self.x)
        self.backend.synchronize()
        return time.perf_counter() - began

    def first_calls(self, steps):
        """A new jitted gradient, and the times of the calls that record, optimise and first replay it."""
        gradient = ka.jit(ad.grad(loop(step, steps)))
        return gradient, [self.timed(gradient) for _ in range(3)]

    def measure(self):
        steps, small, best = self.steps, torch.ones(ITEMS), {}
        eager = ad.grad(loop(step, steps))
        for _ in range(self.rounds):
            times = {name: self.timed(call) / steps for name, call in self.loops.items()}
            times["unit"] = 1e-6 * microseconds(lambda: small + small, self.backend.synchronize, steps)
            (gradient, short), (_, long) = self.first_calls(steps), self.first_calls(10 * steps)
            times |= {"eager": self.timed(eager), "recording": short[0], "short": sum(short), "long": sum(long)}
            best = {name: min(seconds, best.get(name, math.inf)) for name, seconds in times.items()}
        total, slopes = reference(steps)
        checks = [(self.loops["step"], total), (self.loops["grad"], slopes), (gradient, slopes)]
        return {
            "units": (best["step"] - best["plain"]) / best["unit"],
            "units_under_grad": (best["grad"] - 2 * best["plain"]) / best["unit"],
            "recording": best["recording"] / best["eager"],
            "growth": best["long"] / best["short"],
            "seconds": best,
            "is_right": all(agrees(call(self.x), expected) for call, expected in checks),
        }
