"""Random index arithmetic, against a list of which item touches which cell."""

import linecache
import random
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

import ka
from ka.compiler.analysis.indices import Indices, Paths
from ka.compiler.analysis.ownership import is_owned
from ka.compiler.frontend import trace
from ka.compiler.passes.pipeline import prepare
from ka.compiler.passes.updates import UpdateAnalysis
from ka.signature import ArraySpec, Options, ScalarSpec, Space

CELLS = 4096


def write(rng, rank):
    """A kernel's source, in which each access is a line `y[...] *= 3`."""
    ids = [f"ka.{name}({axis})" for axis in range(rank) for name in ("global_id", "global_id", "local_id", "group_id")]
    sizes = [f"ka.{name}({axis})" for axis in range(rank) for name in ("global_size", "group_size", "num_groups")]

    def number():
        return rng.choice(["1", "2", "3", "4", "8", "n", "n", "m", "(n + 1)", "(n * m)", *sizes])

    def term(names):
        name = rng.choice(names)
        shapes = ["{0}"] * 4 + ["{0} * {1}"] * 6 + ["-{0}", "{0} // {1}", "{0} % {1}", "({0} ^ {1})", "min({0}, {1})"]
        shapes += ["({0} >> 1)", "({0} & 3)", "{1}", "int(np.int64({0} * 32).astype(np.int8) * np.int8(2))"]
        return rng.choice([*shapes, "int({0} * np.int32({1}))"]).format(name, number())

    def index(names):
        return " + ".join(term(names) for _ in range(rng.randint(1, 3)))

    lines, names, pad = [], ids, " "
    for counter in "kl"[: rng.randint(0, 2)]:
        start, stop = rng.choice(["0", term(ids)]), rng.choice([number(), index(ids)])
        test = f"{index(names)} {rng.choice(['==', '==', '<', '!=', '>='])} {rng.choice(['0', number()])}"
        kind = rng.choice(["for", "for", "while", "if", "if", "return"])
        if kind == "for":
            lines.append(f"{pad}for {counter} in range({start}, {stop}, {rng.choice(['1', number()])}):")
        elif kind == "while":
            lines += [f"{pad}{counter} = {start}", f"{pad}while {counter} < {stop}:", f"{pad} {counter} += {number()}"]
        else:
            joined = rng.choice([test, f"{test} {rng.choice(['and', 'or'])} {term(names)} < {number()}"])
            lines.append(f"{pad}if {joined}:" + " return" * (kind == "return"))
        names = names + [counter] * 3 * (kind in ("for", "while"))
        pad += " " * (kind != "return")
    row, column = rng.choice(["0", index(names)]), index(names)
    for extra in ["0", rng.choice([number(), term(names)])][: rng.randint(1, 2)]:
        lines.append(f"{pad}y[2048 + {row}, 2048 + {column} + {extra}] *= 3")
    return "def kernel(y, n, m):\n" + "\n".join(lines) + "\n"


class Cells(defaultdict):
    def __getitem__(self, cell):
        self.setdefault(cell, set()).add(self.item)
        return 0

    def __setitem__(self, cell, value):
        pass


def items_share_a_cell(code, ranges, workgroup, n, m, with_padding):
    groups = [-(-len(span) // width) for span, width in zip(ranges, workgroup)]
    cells = Cells()
    scope = {
        "np": np,
        "ka": SimpleNamespace(
            global_id=lambda axis: ranges[axis].start + cells.item[axis] * ranges[axis].step,
            local_id=lambda axis: cells.item[axis] % workgroup[axis],
            group_id=lambda axis: cells.item[axis] // workgroup[axis],
            global_size=lambda axis: len(ranges[axis]),
            group_size=workgroup.__getitem__,
            num_groups=groups.__getitem__,
        ),
    }
    exec(code, scope)
    for cells.item in np.ndindex(*(np.multiply(groups, workgroup) if with_padding else map(len, ranges))):
        with np.errstate(over="ignore"):
            scope["kernel"](cells, n, m)
    return any(len(items) > 1 for items in cells.values())


def write_mirrored(rng, rank):
    """One that updates both `y[i, j]` and `y[j, i]`, under a guard that may or may not keep items apart."""
    lines = [" i = ka.global_id(0)"]
    if rank == 1:
        lines.append(f" for j in range({rng.choice(['i', 'i + 1', 'i + 2', 'i, n', 'i - 1, n', 'n'])}):")
    else:
        guard = f"j {rng.choice(['<', '<=', '>', '>=', '!='])} {rng.choice(['i', 'i', 'i + 1', 'i - 1', 'n'])}"
        lines += [" j = ka.global_id(1)", f" if {guard}:"]
    lines += [f"  y[2048 + {a}, 2048 + {b}] *= 3" for a, b in ("ij", rng.choice(["ji", "ji", ("j", "i + 1")]))]
    return "def kernel(y, n, m):\n" + "\n".join(lines) + "\n"


def check(seed, write=write):
    """Returns what was proved of each of a few launches, and what is so."""
    rng = random.Random(seed)
    rank, with_padding, step = rng.choice([1, 1, 2]), rng.random() < 0.2, rng.choice([1, 1, 1, 2])
    source, name, scope = write(rng, rank), f"<ownership {seed}>", {"ka": ka, "np": np}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(code := compile(source, name, "exec"), scope)
    workgroup, whole = tuple(rng.choice([1, 2, 4]) for _ in range(rank)), ScalarSpec(np.dtype(np.int64), True)
    specs = {"y": ArraySpec(np.dtype(np.float32), 2, True), "n": whole, "m": whole}
    options = Options(masked=not with_padding)
    kernel = trace(scope["kernel"], specs, Space(rank, step == 1, workgroup, True), options).kernel
    analysis = UpdateAnalysis(kernel)
    for _ in range(4):
        starts = [rng.choice([0, 0, 3]) for _ in range(rank)]
        ranges = [range(start, start + step * rng.choice([1, 2, 3, 4, 7, 8]), step) for start in starts]
        n, m = rng.randint(1, 9), rng.randint(1, 4)
        given = dict(zip((*kernel.scalars, *kernel.arrays[0].shape), (n, m, CELLS, CELLS)))
        for axis, span, width in zip(kernel.axes, ranges, workgroup):
            given |= {
                axis.size: len(span),
                axis.start: span.start,
                axis.step: step,
                axis.groups: -(-len(span) // width),
            }
        shared = items_share_a_cell(code, ranges, workgroup, n, m, with_padding)
        owned = False
        for paths in (Paths(kernel), Paths(prepare(kernel))):
            for ops in paths.accesses.values():
                owned |= is_owned(Indices(paths, {}), ops) or is_owned(Indices(paths, given), ops)
        collides = bool(analysis.judge(given).collision)
        assert not (owned and shared) and not (collides and not shared), (source, ranges, workgroup, n, m, with_padding)
        yield owned, collides, shared


def test_what_is_proved_is_so_and_most_of_what_is_so_is_proved():
    owned, collides, shared = np.array([row for seed in range(100) for row in check(seed)]).T
    assert owned.sum() > 0.5 * (~shared).sum() > 20
    assert collides.sum() > 0.9 * shared.sum() > 20


def test_triangles_that_mirror_each_other_are_owned():
    owned, _, shared = np.array([row for seed in range(60) for row in check(seed, write_mirrored)]).T
    assert owned.sum() > 0.4 * (~shared).sum() > 20 and shared.sum() > 20
