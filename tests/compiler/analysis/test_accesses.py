"""Stencils and reaches of random kernels, against a list of which item touches which cell."""

import itertools
import linecache
import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

import ka
from ka.compiler.analysis.accesses import Accesses
from ka.compiler.frontend import trace
from ka.compiler.passes.pipeline import prepare
from ka.signature import ArraySpec, Options, ScalarSpec, Space

SHAPE, N = (7, 9), 16


def analysed(source, step=1):
    name, scope = f"<accesses {hash(source)}>", {"ka": ka}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), scope)
    specs = {"y": ArraySpec(np.dtype(np.float64), 2, True), "n": ScalarSpec(np.dtype(np.int64), True)}
    kernel = prepare(trace(scope["kernel"], specs, Space(2, step == 1, (1, 1), True), Options()).kernel)
    return Accesses(kernel), kernel.arrays[0]


def write(rng):
    lines, names = ["i, j = ka.global_id(0), ka.global_id(1)", "for k in range(40):"], rng.choice(["ij", "ji", "ii"])
    shapes = ["{} + {}"] * 8 + [
        "{} + n + {}",
        "2 * {} + {}",
        "-{} + {}",
        "({} + {}) % n",
        "{} + k + {}",
        "{} // 2 + {}",
    ]
    usual = rng.choices(shapes, k=2)
    for _ in range(rng.randint(1, 3)):
        chosen = usual if rng.random() < 0.85 else rng.choices(shapes, k=2)
        cell = ", ".join(shape.format(name, rng.randint(-2, 2)) for shape, name in zip(chosen, names))
        lines.append(f" ka.atomic_add(y, ({cell}), 1.0)")
    return "def kernel(y, n):\n" + "".join(f" {line}\n" for line in lines)


def cells_by_item(source, start, step):
    found = defaultdict(set)
    fake = SimpleNamespace(atomic_add=lambda y, cell, value: found[fake.item].add(cell))
    fake.global_id = lambda axis: start + step * fake.item[axis]
    exec(source, scope := {"ka": fake})
    for fake.item in np.ndindex(SHAPE):
        scope["kernel"](None, N)
    return found


def test_stencils_and_reaches_are_so():
    stencils = reaches = rings = 0
    for rng in map(random.Random, range(80)):
        source, start, step = write(rng), rng.choice([0, 3]), rng.choice([1, 1, 2])
        (accesses, y), cells = analysed(source, step), cells_by_item(source, start, step)
        if stencil := accesses.stencil(y):
            stencils += 1
            given = {accesses.kernel.scalars[0]: N, **{axis.start: start for axis in accesses.kernel.axes}}
            origin = [sum(n * given[atom] for atom, n in form.terms.items()) for form in stencil.origin]
            for item, touched in cells.items():
                moved = np.add(origin, [item[stencil.axes.index(axis)] for axis in range(2)])
                assert touched == {tuple(moved + offset) for offset in stencil.offsets.values()}, source
        meeting = [(a, b) for a, b in itertools.combinations(cells, 2) if cells[a] & cells[b]]
        for axis, (distance, period) in accesses.reach(y).items():
            reaches, rings = reaches + 1, rings + bool(period)
            gaps = [abs(a[axis] - b[axis]) for a, b in meeting]
            assert all((min(gap % N, -gap % N) if period else gap) <= distance for gap in gaps), source
    assert stencils > 5 and reaches > 50 and rings > 1


def test_reductions():
    for body, kind in [
        ("ka.atomic_add(y, (0, n), 1.0); ka.atomic_add(y, (1, 1), 2.0)", "add"),
        ("ka.atomic_max(y, (0, n), 1.0)", "max"),
        ("ka.atomic_add(y, (0, n), 1.0); ka.atomic_max(y, (1, 1), 2.0)", None),
        ("ka.atomic_add(y, (0, n), ka.atomic_add(y, (1, 1), 2.0))", None),
        ("ka.atomic_add(y, (0, n), y[1, 1])", None),
    ]:
        accesses, y = analysed(f"def kernel(y, n):\n {body}\n")
        assert accesses.reduction(y) == kind, body
