"""Random programs give NumPy's values and derivatives, whether they run plainly, jitted or checkpointed.

KA_RANDOM_PROGRAMS sets how many each test tries, and KA_RANDOM_SEED picks another series.
"""

import itertools
import os
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from program_kernels import KERNELS, InNumPy
from program_writer import ROWS, ProgramWriter
from random_cases import failure_of, module_of, smallest

import ka
from ka import ad
from ka import array as xp

COUNT = os.environ.get("KA_RANDOM_PROGRAMS")
FIRST = 10_000 * int(os.environ.get("KA_RANDOM_SEED", 0))
MEMBERS = ("u", "v", "w", "m", "p", "q")
# The places of p and q in one array of 2 * N elements. In the first three, items of a launch share no element.
OVERLAPS = [
    lambda both, n: (both[:n], both[n:]),
    lambda both, n: (both[:n], both[:n]),
    lambda both, n: (both[::2], both[1::2]),
    lambda both, n: (both[:n], both[1 : n + 1]),
    lambda both, n: (both[2 : n + 2], both[:n][::-1]),
]
# For each call: n, the clock, and whether p and q lie another way. The 4th and the last have nothing new to record.
CALLS = [(2, 0, 0), (2, 0, 0), (2, 0, 0), (2, 0, 0), (3, 0, 0), (4, 2, 0), (2, 0, 1), (8, 0, 0), (2, 0, 0)]


@dataclass(frozen=True)
class Program:
    seed: int
    size: int
    overlaps: tuple[int, int]
    branches_on_data: bool
    source: str


def program(seed, for_derivatives):
    rng = random.Random(2 * seed + for_derivatives)
    is_aligned = rng.random() < 0.5
    writer = ProgramWriter(rng, is_aligned, for_derivatives)
    source = writer.module(rng.randint(2, 7 if for_derivatives else 12))
    overlaps = tuple(rng.sample(range(3 if is_aligned else len(OVERLAPS)), 2))
    return Program(seed, rng.choice([8, 13, 13, 64, 64, 1001, 20_000]), overlaps, writer.branches_on_data, source)


class Model:
    def __init__(self, u, v, w, m, both, overlap, table, t, dt):
        self.u, self.v, self.w, self.m, self.table = u, v, w, m, table
        self.p, self.q = OVERLAPS[overlap](both, len(u))
        self.t, self.dt, self.count = t, dt, 0


class Reference(np.ndarray):
    def __setitem__(self, key, value):
        super().__setitem__(key, np.array(value))  # NumPy misses some overlaps of vectors whose strides differ


def on_host(x):
    return x.numpy() if isinstance(x, ka.Array) else np.asarray(x)


def peek(x, a):
    return float(on_host(x)[1]) / 2 + a / 4


def halve(x):
    x[...] = on_host(x) / 2


def reverse(x):
    return on_host(x)[::-1].copy()


def steps_of(case, backend):
    """The step on ka and on NumPy."""
    make, host_steps = module_of(case.source).make, (peek, halve, reverse)
    plain, eager = ({each.__name__: mark(each) for each in host_steps} for mark in (lambda each: each, ka.eager))
    kernels = SimpleNamespace(**{name: kernel.bind(backend) for name, kernel in KERNELS.items()})
    return make(xp, kernels, SimpleNamespace(**eager), case.size), make(
        np, InNumPy, SimpleNamespace(**plain), case.size
    )


def calls_of(case):
    """For each call, new arrays, the rest of a model's members, and `a` and `n`."""
    rng, size = np.random.default_rng(case.seed), case.size
    for n, t, way in CALLS:
        arrays = [rng.uniform(-1, 1, shape) for shape in (size, size, size, (ROWS, size), 2 * size)]
        rest = case.overlaps[way], rng.uniform(-1, 1, size), t + rng.uniform(0.1, 0.2), rng.uniform(0.001, 0.002)
        yield arrays, rest, rng.uniform(0.3, 0.9), n


def require_close(what, found, expected):
    found, expected = on_host(found), np.asarray(expected)
    if found.shape != expected.shape or not np.abs(found - expected).max() <= 1e-9 * (1 + np.abs(expected).max()):
        raise AssertionError(f"{what}: {found} in place of {expected}")


class Counted:
    """A function, and a check that its Python runs only for calls that are new."""

    def __init__(self, function):
        ticks = self.ticks = itertools.count()
        self.last = next(ticks)

        def counted(*args):
            next(ticks)
            return function(*args)

        self.function = counted

    def require_replay(self, what, call):
        self.last, runs = (now := next(self.ticks)), now - self.last - 1
        assert not (runs and call in (3, len(CALLS) - 1)), f"{what} ran its Python again, in call {call}"


def fault_of(step, model, a, n, backend):
    with pytest.raises(ka.KernelIndexError) as caught:
        step(model, a, n)
        backend.synchronize()
    return caught.value.message, [place.line for place in caught.value.location.chain()]


def check_values(case, backend):
    step, in_numpy = steps_of(case, backend)
    counted = Counted(step)
    jitted = ka.jit(ka.jit(counted.function) if case.seed % 4 == 3 else counted.function)
    checks = []

    def placed(arrays):
        is_numpy = case.seed % 5 == 4 and backend.name == "cpu"
        return [each.copy() if is_numpy else backend.asarray(each, copy=True) for each in arrays]

    for call, (arrays, rest, a, n) in enumerate(calls_of(case)):
        given = [each.copy().view(Reference) for each in arrays]
        reference = Model(*given, *rest)
        try:
            results = in_numpy(reference, a, n)
        except IndexError:
            models = [Model(*placed(arrays), *rest) for _ in range(2)]
            assert fault_of(jitted, models[0], a, n, backend) == fault_of(step, models[1], a, n, backend)
            counted.require_replay("jit", None)
            continue
        for name, function in (("plain", step), ("jit", jitted))[call > 0 :]:
            own = placed(arrays)
            model = Model(*own, *rest)
            found = [*function(model, a, n), *[getattr(model, member) for member in MEMBERS], *own]
            expected = [*results, *[getattr(reference, member) for member in MEMBERS], *given]
            checks += [
                (f"{name} has a wrong value {k} in call {call}", *two) for k, two in enumerate(zip(found, expected))
            ]
            assert (model.t, model.count) == (reference.t, reference.count), f"{name} has a wrong clock"
            assert type(found[3]) is type(results[3]), f"{name} returns a number of another type"
            for member in MEMBERS[:4]:
                sources = [getattr(model, member) is each for each in own]
                assert sources == [getattr(reference, member) is each for each in given], f"{name} misplaces {member}"
        counted.require_replay("jit", None if case.branches_on_data else call)
    for check in checks:  # at the end, as a later call must not change an earlier one's results
        require_close(*check)


def cost_of(lib, step, loop):
    def cost(arrays, a, n, rest):
        model = Model(*[each.copy() for each in arrays], *rest)
        model.loss = 0.0

        def advance(s, number):
            vector, total, other, factor = step(s, a, n + 2 * (number % 2))
            s.loss = s.loss + lib.mean(vector * other) * factor + total

        model = loop(advance, model, 3)
        return model.loss + sum(lib.mean(lib.sin(getattr(model, member)) * model.table) for member in MEMBERS)

    return cost


def plainly(step, state, steps):
    for number in range(steps):
        step(state, number)
    return state


def with_snapshots(step, state, steps):
    return ad.checkpointed(step, state, steps, snapshots=1)


def gradient(cost):
    return ad.value_and_grad(cost, argnums=(0, 1))


FORMS = {
    "jit(grad)": lambda step: ka.jit(gradient(cost_of(xp, step, plainly))),
    "grad(checkpointed)": lambda step: gradient(cost_of(xp, step, with_snapshots)),
    "grad(jit)": lambda step: gradient(ka.jit(cost_of(xp, step, plainly))),
    "jit(grad(checkpointed))": lambda step: ka.jit(gradient(cost_of(xp, step, with_snapshots))),
    "grad of a jitted step": lambda step: gradient(cost_of(xp, ka.jit(step), plainly)),
    "jit(grad(jit))": lambda step: ka.jit(gradient(ka.jit(cost_of(xp, step, plainly)))),
    "checkpointed of a jitted step": lambda step: gradient(cost_of(xp, ka.jit(step), with_snapshots)),
}


def check_gradients(case, backend):
    step, in_numpy = steps_of(case, backend)
    counted, rng = Counted(step), np.random.default_rng(case.seed)
    form = list(FORMS)[case.seed % len(FORMS)]
    functions = ("grad", gradient(cost_of(xp, step, plainly))), (form, FORMS[form](counted.function))
    for call, (arrays, (overlap, *rest), a, n) in enumerate(calls_of(case)):
        if n > 4:  # it may fault
            continue
        directions = [rng.uniform(-1, 1, each.shape) for each in arrays]
        moved = [(each + 1e-30j * direction).view(Reference) for each, direction in zip(arrays, directions)]
        expected = cost_of(np, in_numpy, plainly)(moved, a + 0.7e-30j, n, (overlap, *rest))
        for name, function in functions[call > 0 :]:
            value, (slopes, slope) = function(
                [backend.asarray(each, copy=True) for each in arrays], a, n, (overlap, *rest)
            )
            require_close(f"{name} has a wrong value in call {call}", value, expected.real)
            along = 0.7 * slope + sum(np.vdot(on_host(each), direction) for each, direction in zip(slopes, directions))
            require_close(f"{name} has a wrong slope in call {call}", along, expected.imag * 1e30)
        counted.require_replay(form, call if form.startswith("jit") else None)


def require(check, case, backend):
    if backend.name != "cpu" and not COUNT:
        pytest.skip("other backends compile slowly: set KA_RANDOM_PROGRAMS")
    if backend.name == "debug":
        pytest.skip("the debug backend records nothing")
    if failure := failure_of(lambda case: check(case, backend), case):
        small = smallest(lambda case: check(case, backend), case, failure, seconds=5)
        failure.add_note(f"With N = {case.size} and the overlaps {case.overlaps}, cut down to:\n{small.source}")
        raise failure


@pytest.mark.filterwarnings("ignore:Python needs the value of a number that came from ka.eager")
@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(COUNT or 2)))
def test_values(ka_backend, seed):
    require(check_values, program(seed, False), ka_backend)


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(COUNT or 1)))
def test_gradients(ka_backend, seed):
    require(check_gradients, program(seed, True), ka_backend)
