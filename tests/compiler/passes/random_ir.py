"""Seeded random kernels as IR, free of races, that end, and whose collectives pass the barrier check."""

import random

import numpy as np

from ka.ir import BOOL, F16, F64, I32, I64, U8, Axis, Builder, Kernel, Memory, Param, Scope, const
from ka.ir.sites import Field, TextSite, check_index
from ka.location import Location

GROUP, ITEMS, COLUMNS, TABLE = 4, 7, 6, 12
EDGES = [2**63 - 1, -(2**63), 2**62, 2**32, -(2**31)]


class Pool:
    """The values in scope. `same` holds the integers that are the same for the group."""

    def __init__(self, same, ints, floats):
        self.same, self.ints, self.floats = list(same), list(ints), list(floats)

    def copy(self):
        return Pool(self.same, self.ints, self.floats)


class Writer(Builder):
    def __init__(self, seed, collectives):
        super().__init__(Kernel("random", [Axis.make(0, True, GROUP)]))
        self.random, self.collectives, self.lines = random.Random(seed), collectives, 0
        self.risk = self.random.choice([0, 0, 0.05, 0.3])
        shapes = {"out": ("f8", 2), "tally": ("i8", 2), "table": ("i8", 1), "x": ("f8", 1), "twin": ("f8", 2)}
        kernel = self.kernel
        kernel.arrays = [Memory.argument(name, np.dtype(kind), ndim, True) for name, (kind, ndim) in shapes.items()]
        self.out, self.tally, self.table, self.x, self.twin = kernel.arrays
        kernel.overlaps = ((0, 4),)
        kernel.scalars = [Param(I64, "m"), Param(I64, "n"), Param(F64, "s")]
        kernel.skips_padding = not collectives or self.random.random() < 0.7
        self.tile = Memory.scratch("tile", Scope.LOCAL, F64, [GROUP], fill=[const(0, F64)])
        self.own = Memory.scratch("own", Scope.PRIVATE, F64, [3])
        self.row, self.local = self.id("position", 0), self.id("local_id", 0)
        same = [*kernel.scalars[:2], self.id("group_id", 0), self.x.shape[0]]
        pool = Pool(same, [self.global_id(0), self.local], [kernel.scalars[2]])
        for n in range(3):
            self.store(self.own, [const(n)], const(n, F64))
        self.statements(pool, 0, True)
        self.keep(pool)

    def chance(self, odds):
        return self.random.random() < odds

    def pick(self, values):
        return self.random.choice(values[-4:] if self.chance(0.5) else values)

    def integer(self, pool, same=False):
        if self.chance(0.2):
            return const(self.random.choice(EDGES) if self.chance(0.05) else self.random.randint(-3, 8))
        value = self.pick(pool.same if same or self.chance(0.3) else pool.ints)
        return self.op("add", value, self.random.randint(-2, 2)) if self.chance(0.4) else value

    def condition(self, pool, same=False):
        if not same and self.chance(0.2):
            return self.op("lt", self.pick(pool.floats), self.pick(pool.floats))
        name = self.random.choice(["lt", "le", "eq", "ne"])
        result = self.op(name, self.integer(pool, same), self.integer(pool, same))
        if self.chance(0.25):
            other = lambda: [self.condition(pool, same)]  # noqa: E731
            sides = (other, lambda: [const(self.chance(0.5), BOOL)])
            (result,) = self.if_(result, *self.random.sample(sides, 2))
        return self.op("not", result) if self.chance(0.2) else result

    def index(self, pool, extent, same=False):
        if self.chance(0.4):
            return const(self.random.randrange(3))
        value = self.integer(pool, same)
        if self.chance(self.risk):
            return value
        if self.chance(0.5):
            return self.op("mod", value, extent)
        return self.op("max", self.op("min", value, self.op("sub", extent, 1)), 0)

    def checked(self, memory, *indices):
        self.lines += 1
        self.location = Location("random.py", self.lines, "random", "")
        check_index(self, memory.name, list(indices), list(memory.shape))
        return memory, indices

    def cell(self, pool, memory):
        return self.checked(memory, self.row, self.index(pool, memory.shape[1]))

    def statements(self, pool, depth, together):
        kinds = [self.arithmetic] * 4 + [self.real] * 2 + [self.read] * 3 + [self.keep] * 2 + [self.private, self.rare]
        nests = [self.branch] * 2 + [self.counted, self.repeat, self.stepping, self.sweep, self.mirrored, self.recur]
        for _ in range(self.random.randint(1, 4) if depth else self.random.randint(4, 14)):
            if depth < 3 and self.chance(0.3):
                self.random.choice(nests)(pool, depth + 1, together)
            elif together and self.collectives and self.chance(0.3):
                self.collective(pool)
            else:
                self.random.choice(kinds)(pool)

    def arithmetic(self, pool):
        same = self.chance(0.3)
        name = self.random.choice("add sub add sub mul floordiv mod min max and or xor shl shr".split())
        value = self.op(name, self.integer(pool, same), self.integer(pool, same))
        if self.chance(0.15):
            narrow = self.cast(value, self.random.choice([U8, I32]))
            value = self.cast(self.op(name, narrow, self.random.randint(1, 9)), I64)
        if self.chance(0.15):
            value = self.op(self.random.choice(["neg", "abs"]), value)
        (pool.same if same else pool.ints).append(value)

    def real(self, pool):
        a, b = self.pick(pool.floats), self.pick(pool.floats)
        if self.chance(0.3):
            b = self.cast(self.integer(pool), F64)
        name = self.random.choice(["add", "sub", "mul", "div"])
        if self.chance(0.15):
            pool.floats.append(self.cast(self.op(name, self.cast(a, F16), self.cast(b, F16)), F64))
        else:
            pool.floats.append(self.op(name, a, b))

    def read(self, pool):
        same = self.chance(0.4)
        if self.chance(0.4):
            index = self.index(pool, self.table.shape[0], same)
            (pool.same if same else pool.ints).append(self.load(*self.checked(self.table, index)))
        elif self.chance(0.5):
            pool.floats.append(self.load(*self.checked(self.x, self.index(pool, self.x.shape[0]))))
        else:
            pool.floats.append(self.load(*self.cell(pool, self.random.choice([self.out, self.twin]))))

    def keep(self, pool):
        self.store(*self.cell(pool, self.random.choice([self.out, self.twin])), self.pick(pool.floats))
        self.atomic("add", *self.cell(pool, self.tally), self.integer(pool))

    def private(self, pool):
        self.store(*self.checked(self.own, const(self.random.randrange(3))), self.pick(pool.floats))
        pool.floats.append(self.load(*self.checked(self.own, self.index(pool, const(3)))))

    def rare(self, pool):
        if self.chance(0.6):
            self.when(self.condition(pool, self.chance(0.3)), lambda: self.emit("retire"))
        elif self.chance(0.6):
            self.emit("print", [self.integer(pool)], attr=TextSite("print", (Field(0, "int64"), "\n"), None))
        else:
            ok = self.op("ne", self.integer(pool), 5)
            self.emit("check", [ok], attr=TextSite("KernelAssertionError", (f"{self.lines}",), None))

    def collective(self, pool):
        kind = self.random.choice(["tile", "tile", "add", "min", "max", "scan", "broadcast"])
        if kind == "tile":
            self.store(self.tile, [self.local], self.pick(pool.floats))
            self.emit("barrier")
            pool.floats.append(self.load(*self.checked(self.tile, self.index(pool, const(GROUP)))))
            self.emit("barrier")
        elif kind == "scan":
            pool.ints += self.emit("group_scan", [self.integer(pool)], [I64])
        elif kind == "broadcast":
            first = self.emit("group_reduce", [self.local], [I64], attr="min")[0]
            pool.same += self.emit("group_broadcast", [self.integer(pool), first], [I64])
        else:
            pool.same += self.emit("group_reduce", [self.integer(pool)], [I64], attr=kind)

    def inner(self, pool, depth, together, same, carried=()):
        """A nested block's statements, and a uniform integer, another integer and a float to yield."""
        pool = pool.copy()
        for values, value in zip((pool.same if same else pool.ints, pool.ints, pool.floats), carried):
            values.append(value)
        self.statements(pool, depth, together and same)
        return self.state(pool)

    def state(self, pool):
        return [self.integer(pool, True), self.integer(pool), self.pick(pool.floats)]

    def adopt(self, pool, same, results):
        for values, value in zip((pool.same if same else pool.ints, pool.ints, pool.floats), results):
            values.append(value)

    def branch(self, pool, depth, together):
        same = self.chance(0.4)
        condition = self.condition(pool, same)

        def side():
            results = self.inner(pool, depth, together, same)
            if self.chance(0.1):
                self.emit("retire")
            return results

        for _ in range(self.random.choice([1, 1, 2])):
            self.adopt(pool, same, self.if_(condition, side, side))

    def counted(self, pool, depth, together):
        same = self.chance(0.6)
        count = const(self.random.randint(0, 3)) if self.chance(0.3) else self.op("min", self.integer(pool, same), 3)

        def body(i, *carried):
            inside = pool.copy()
            (inside.same if same else inside.ints).append(i)
            return self.inner(inside, depth, together, same, carried)

        self.adopt(pool, same, self.for_(count, self.state(pool), body))

    def repeat(self, pool, depth, together):
        same = self.chance(0.6)
        start = const(5) if self.chance(0.4) else self.op("and", self.integer(pool, same), 7)

        def body(left, *carried):
            half = self.op("floordiv", left, 2)
            return [self.op("lt", 0, half), half, *self.inner(pool, depth, together, same, carried)]

        self.adopt(pool, same, self.loop([start, *self.state(pool)], body)[1:])

    def stepping(self, pool, depth, together):
        """`while i < n`, or one of its mirror images."""
        same, name, step = self.chance(0.6), self.random.choice(["lt", "le"]), self.random.choice([1, 1, 2, -1, -3])
        start, limit = (self.op("and", self.integer(pool, same), 3) for _ in range(2))
        initial = [start, *self.state(pool)]

        def test(i):
            return self.op(name, *(i, limit)[:: 1 if step > 0 else -1])

        def body(i, *carried):
            following = self.op("add", i, step)
            return [test(following), following, *self.inner(pool, depth, together, same, [i, *carried[1:]])]

        last, _, *others = self.if_(test(start), lambda: self.loop(initial, body), lambda: initial)
        self.adopt(pool, same, [last, *others])

    def sweep(self, pool, depth, together):
        """Loops whose indices are linear in their counters."""

        def nest(index, total, levels):
            step = self.integer(pool) if self.chance(0.2) else const(self.random.choice([1, 1, 1, -1, 2, 0]))

            def body(i, total):
                at = self.op("add", index, self.op("mul", i, step))
                for offset in self.random.sample([0, 1, -1, 2], self.random.randint(1, 2)):
                    total = self.op("add", total, self.load(*self.checked(self.x, self.op("add", at, offset))))
                if self.chance(0.3):
                    self.random.choice([self.read, self.rare, self.keep])(pool.copy())
                return nest(at, total, levels - 1) if levels else [total]

            return self.for_(self.op("min", self.integer(pool), 4), [total], body)

        start = self.op("add", self.op("and", self.integer(pool), 3), 4)
        pool.floats += nest(start, self.pick(pool.floats), self.random.randrange(2))

    def recur(self, pool, depth, together):
        """A loop that may read what its last trip wrote."""
        step = self.random.choice([1, -1, 0])

        def body(i):
            at = self.op("add", self.op("mul", i, step), 2 if step > 0 else 3)
            for _ in range(self.random.choice([1, 1, 2])):
                behind = self.op("sub", at, step if self.chance(0.7) else 1)
                value = self.op("add", self.load(*self.checked(self.out, self.row, behind)), self.pick(pool.floats))
                self.store(*self.checked(self.twin if self.chance(0.2) else self.out, self.row, at), value)

        self.for_(self.op("min", self.integer(pool), 3), [], body)

    def mirrored(self, pool, depth, together):
        """Two sides that compute nearly the same thing of different operands."""
        shape = self.random.random()

        def side():
            inside = pool.copy()
            if self.chance(0.3):
                self.read(inside)
            values, choices = [self.pick(inside.floats) for _ in range(3)], random.Random(shape)
            for _ in range(8):
                name = "add" if self.chance(0.05) else choices.choice(["sub", "mul", "div"])
                values.append(self.op(name, values[-1], choices.choice(values)))
            return values[-2:]

        pool.floats += self.if_(self.condition(pool), side, side)


def inputs(seed):
    rng = np.random.default_rng(seed)
    out = rng.normal(size=(2 * GROUP, COLUMNS))
    arrays = [out, np.zeros(out.shape, np.int64), rng.integers(-1, 7, TABLE), rng.normal(size=TABLE + 4), out[::, :]]
    return arrays, [int(rng.integers(0, 5)), int(rng.integers(-2, 9)), 1.5]
