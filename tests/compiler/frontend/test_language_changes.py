"""Lists, objects and views that change at run time, and other everyday Python, against Python itself."""

import dataclasses
import enum
import functools
import gc
import weakref
from types import SimpleNamespace
from typing import NamedTuple

import numba
import numpy as np
import pytest
from language_harness import agree, grid

import ka

SPEEDS = {0: 1.0, 2: 3.5, 5: -1.0}


@dataclasses.dataclass
class Particle:
    x: float
    v: float

    def kick(self, n):
        for k in range(n):
            self.v -= self.x / 2
            if k == 1:
                return


class Point(NamedTuple):
    x: float
    y: float

    def count(self):
        return 7


def same_condition_twice(n, x):
    if n > 1:
        t = x * 2
    if n > 2:
        x += t
    if n > 0:
        sign = 1
    elif n <= 0:
        sign = -1
    return x, sign


def accumulators(n, x):
    sums, table = [0, 0, 0], {"hits": 0}
    alias = sums
    for k in range(n):
        if k == 3:
            break
        for axis in range(3):
            sums[axis] += x * axis
        sums[k - 1] -= 1
        table["hits"] += 1
    return alias, table["hits"]


def exchanges(n, x):
    rows = [[x, 1.0], [n * 1.0, 2.0]]
    for row in rows:
        if row[0] > row[1]:
            row[0], row[1] = row[1], row[0]
    return rows


def particle(n, x):
    p = Particle(x, 0)
    while p.x > 0.25 and n:
        p.kick(n)
        p.x += p.v
    return p.x, p.v


def loops_see_stores(n, x):
    running, named = [x, 1, n], {"a": 1, "b": 2}
    for k, value in enumerate(running):
        running[(k + 1) % 3] += value
    for _, value in named.items():
        named["b"] = value + n
    return running, named["b"]


def late_binding(n, x):
    return [f(x) for f in [lambda y: y * k for k in range(3)]]  # noqa: B023


def searches(n, x):
    found = (n, 2, 5, 2)
    first = next((k for k in range(n) if k * x > 2), -1)
    return found.count(2), found.index(5), first, SPEEDS[n], Point(n, x).count(), np.argmax((x, n, 2.0))


def lengths(n, x):
    return [k * x for k in range(n - 1, n + 2)], sum([k * x for k in range(n)]), np.unravel_index(n, (2, 3))


def next_power_of_two(n):
    power = 1
    while power < n:
        power *= 2
    return power


def constant_loops(n, x):
    length = 0
    for k in range(3):
        length += k
    terms = (x,) * next_power_of_two(length)
    while len(terms) > 1:
        terms = tuple(terms[k] + terms[k + 1] for k in range(0, len(terms), 2))
    found, k = [], 0
    while k < 4:
        found.append(k)
        k += 2
    while k < 9:
        k += 1
        if k > n + 2:
            break
    return terms, found, k


def chosen_lists(n, x):
    pair = [x, 1.0] if n else [0.0, x]
    pair[0] += 1
    return pair, Units(x).metre


@dataclasses.dataclass
class Units:
    scale: float

    def __getattr__(self, name):
        return self.scale * len(name)


@functools.singledispatch
def flux(condition, x):
    return condition * x


@flux.register
def _(condition: Point, x):
    return condition.y


def dispatches(n, x):
    return flux(n, x), flux(Point(n, x) if n else 3, x)


def test_changes_agree_with_python(ka_backend):
    functions = [same_condition_twice, accumulators, exchanges, particle, loops_see_stores, late_binding]
    agree(
        ka_backend,
        [*functions, searches, lengths, constant_loops, chosen_lists, dispatches],
        *grid([0, 2, 5], [0.5, 3.0]),
        check_types=False,
    )


def on_rows(out, rows, i):
    out[i, :] = rows[i]
    out[i, 1:] = out[i, :-1]
    out[i, :-2] += out[i, 2:]
    mine = out[i]
    mine *= 2
    mine[:2] -= (1, i)
    mine[3] = mine @ rows[0] + np.linalg.norm(rows[i]) + Point(*rows[i, i : i + 2]).y + rows[i].argmin()


def test_views_are_copied_and_updated_as_in_numpy(ka_backend):
    rows = np.array([[3.0, 0, 4, 0], [2, 1, 4, 2]])
    out, expected = np.zeros((2, 2, 4))
    for i in range(2):
        on_rows(expected, rows, i)
    kernel = ka.kernel(lambda out, rows: on_rows(out, rows, ka.global_id())).bind(ka_backend, ndrange=2)
    kernel(out, rows)
    assert out.tolist() == expected.tolist()


def test_a_copy_between_overlapping_arguments_is_refused():
    @ka.kernel
    def shift(to, source):
        to[:] = source

    a = np.arange(4.0)
    with pytest.raises(ka.CompileError, match=r"to and source overlap(?s:.*)to\[:\] = source"):
        shift(a[1:], a[:-1], ndrange=1, backend="cpu")


def test_numba_signatures_convert(interpreter):
    truncated = numba.njit("int64(float32)")(lambda x: x * 3)
    either = numba.njit(["float32(float32)", "float64(float64)"])(lambda x: x * x)
    narrowed = numba.njit(lambda x: numba.float32(x))
    agree(interpreter, [lambda x: (truncated(x=x), either(x), narrowed(x))], np.array([0.7]), check_types=False)


def test_old_formats_and_enums(interpreter, capsys):
    side = enum.Enum("Side", "LEFT RIGHT")

    @ka.kernel
    def show(n, x, where):
        print("%3d%% %s %+.2f %x %s" % (x, x, x, n, where.name), "{} {y:.1e} {{}}".format(n, y=x))  # noqa: UP031, UP032

    show(26, 2.5, side.RIGHT, ndrange=1, backend=interpreter)
    assert capsys.readouterr().out == "  2% 2.5 +2.50 1a RIGHT 26 2.5e+00 {}\n"


def test_attributes_beside_a_dataclass_s_fields_are_passed():
    @dataclasses.dataclass
    class Grid:
        spacing: float
        scale = 1.0

        def __post_init__(self):
            self.inverse, self.notes = 1 / self.spacing, []

    launch = ka.kernel(lambda a, grid: a.fill(grid.inverse * grid.scale)).forall(1)
    a, grid = np.zeros(1), Grid(0.5)
    for _ in range(300):  # often enough for the native launcher to take over
        launch(a, grid)
    assert a[0] == 2
    grid.scale = 3.0
    launch(a, grid)
    assert a[0] == 6


def test_changes_inside_compared_objects_and_class_methods_are_noticed():
    @dataclasses.dataclass
    class Model:
        @classmethod
        def order(cls):
            return 1

    flags, first, second, table = {1}, SimpleNamespace(g=1), SimpleNamespace(g=1), {"g": 1}

    def read(model):
        return len(flags | {5}), first == second, table == {"g": 1}, model.order()

    kernel, a = ka.kernel(lambda a, model: a.fill(read(model))).forall(1), np.zeros(4)
    for change in (
        lambda: None,
        lambda: flags.add(2),
        lambda: setattr(first, "g", 2),
        lambda: table.update(g=2),
        lambda: setattr(Model, "order", classmethod(lambda cls: 2)),
    ):
        change()
        kernel(a, Model())
        assert tuple(a) == read(Model())


def test_a_launch_frees_its_arguments(ka_backend):
    kernel, a = ka.kernel(lambda a: a.fill(1)), np.zeros(2)
    kernel(a, ndrange=1, backend=ka_backend)
    watched = weakref.ref(a)
    del a
    gc.collect()
    assert watched() is None


def test_specialize_needs_no_range():
    @ka.kernel
    def ones(a):
        a[ka.global_id()] = 1

    a = np.zeros(3)
    ones.specialize(a, backend="cpu").forall(2)(a)
    assert a.tolist() == [1, 1, 0] and len(ones.overloads) == 1
