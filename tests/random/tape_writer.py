"""Writes random kernels on which reverse mode must choose what to tape, refill, checkpoint or copy.

They load tiles in many ways, some of which leave stale cells, and read any cell. They carry values round loops whose
lengths lie on both sides of each limit, and eliminate in private arrays with indices that may or may not meet.
"""

import random

GROUP = 4
CELLS = 12  # of each tile

_HEADER = f"""\
import math

import ka


@ka.kernel
def kernel(y, x, own, w, counts, n, few):
    i, me = ka.global_id(), ka.local_id()
    first = ka.local_array({CELLS}, x.dtype)
    second = ka.local_array({CELLS}, x.dtype)
    row = ka.private_array(5, x.dtype, 0.5)
    a, b, c, turn = own[i, 0], own[i, 1], x[0], 0
"""


def indented(lines):
    return [f"    {line}" for line in lines]


class TapeWriter:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = []
        self.readable = []  # (array, its length)
        self.names = 0
        self.budget = 400  # on the product of the trips of a nest

    def index(self, length):
        terms = [self.rng.choice([*self.counters * 3, "me", "turn", "1", "few"]) for _ in range(2)]
        return f"({terms[0]} + {self.rng.randint(1, 3)} * {terms[1]}) % {length}"

    def cell(self):
        array, length = self.rng.choice([("x", "len(x)"), ("x", "len(x)"), ("own[i]", 7), *self.readable * 4])
        return f"{array}[{self.index(length)}]"

    def number(self):
        """Contractions, so that long loops neither blow up nor amplify rounding."""
        p, q = self.rng.choice("abc"), self.rng.choice(["a", "b", "c", self.cell(), self.cell()])
        return self.rng.choice([f"math.sin({p} * {self.cell()} + {q})", f"math.cos({p}) * math.sin({q})"])

    def update(self):
        rng, v = self.rng, self.rng.choice("abc")
        if rng.random() < 0.25:
            return [rng.choice(["turn += 2", "turn = (turn * 3 + 1) % 7", f"y[i, 3] += 0.01 * {self.number()}",
                                f"w[i] = 0.5 * {self.number()}", f"{v} += 0.01 * w[i]"])]  # fmt: skip
        line = rng.choice([f"{v} = 0.99 * {v} + 0.01 * {self.number()}", f"{v} *= 1 + 0.003 * {self.number()}"])
        test = rng.choice([None, None, None, f"{self.index(3)} == 0", f"{self.cell()} > 0.1", "a * b < c"])
        return [f"if {test}:", f"    {line}"] if test else [line]

    def name(self):
        self.names += 1
        return f"k{self.names}"

    def loop(self, body, uniform):
        rng, k, budget = self.rng, self.name(), self.budget
        options = [("3", 3), ("few", 3), ("17", 17), ("min(n, 20)", 20), ("n", 70), ("n", 70), ("66", 66)]
        options += [("n - ka.group_id()", 70), ("int(x[0] * 0.1 + 9.5)", 10)] + [("counts[i]", 70)] * 2 * (not uniform)
        count, most = rng.choice([option for option in options if option[1] <= max(budget, 3)])
        self.counters.append(k)
        self.budget //= most
        lines = indented(body(k))
        self.counters.pop()
        self.budget = budget
        if rng.random() < 0.15:
            return [f"{k} = 0", f"while {k} * {k} < ({count}) ** 2:", *lines, f"    {k} += 1"]
        return [f"for {k} in range({count}):", *lines]

    def alone(self, depth):
        """Code without barriers."""
        lines = []
        for _ in range(self.rng.randint(1, 3)):
            kind = self.rng.choice(["update"] * 3 + ["loop", "loop", "row", "matrix"] * bool(depth))
            if kind == "loop":
                lines += self.loop(lambda k: self.alone(depth - 1), uniform=False)
            else:
                lines += self.update() if kind == "update" else getattr(self, kind)(depth - 1)
        return lines

    def row(self, depth):
        """A private array, new or old, that is filled and then read."""
        rng, e = self.rng, self.name()
        array = rng.choice(["row", f"{e}s"]) if ("row", 5) not in self.readable else f"{e}s"
        lines = [f"{array} = ka.private_array(5, x.dtype)"] * (array != "row")
        k = rng.choice(self.counters or ["few"])
        count = rng.choice(["5", "few", "few + 1", f"min(5, 4 - {k})", f"min(5, {k})", f"{k} % 5"])
        value = rng.choice([self.cell(), self.cell(), self.number(), "w[i]"])
        lines += self.by_way_of_another(e, count, f"{array}[{e}]", f"{value} * math.cos({e})")
        self.readable.append((array, 5))
        lines += self.alone(depth)
        self.readable.pop()
        return lines

    def by_way_of_another(self, counter, cells, target, value):
        """A loop that stores values, which may pass through a private array that is filled within it or before."""
        rng, via = self.rng, self.name() + "s"
        make = [f"{via} = ka.private_array(3, x.dtype)", "for h in range(few):"]
        make.append(f"    {via}[h] = x[h] * {rng.choice('1a')}")
        head, store = f"for {counter} in range({cells}):", f"    {target} = {value} * {via}[{counter} % 3]"
        plain = [head, f"    {target} = {value}"]
        lines = rng.choice([plain, plain, [*make, head, store], [head, *indented(make), store]])
        return rng.choice([lines, ["if few > 1:", *indented(lines)]])

    def matrix(self, depth):
        rng, m = self.rng, self.name() + "s"
        rows = rng.choice(["k + 1, few + 3", "k + 1, few + 3", "k, few + 3", "few + 3", "k - 1, -1, -1"])
        guard = rng.choice(["True", "True", "r != k", "r == k or s != k"])
        columns = rng.choice(["k + 1, few + 3", "few + 3", "k, few + 3"])
        return [
            f"{m} = ka.private_array((6, 6), x.dtype)",
            "for r in range(few + 3):",
            "    for s in range(few + 3):",
            f"        {m}[r, s] = x[(r + 2 * s) % len(x)] * {rng.choice(['a', '1'])}",
            "for k in range(few + 3):",
            f"    for r in range({rows}):",
            f"        for s in range({columns}):",
            f"            if {guard}:",
            f"                {m}[r, s] -= 0.1 * math.sin({m}[r, k] * {m}[k, s])",
            f"b = 0.9 * b + 0.1 * math.sin({m}[few + 2, few + 1] + {m}[0, few])",
        ]

    def load(self, tile, k):
        rng, start = self.rng, f"{GROUP} * {k}"
        value = rng.choice([f"x[({start} + e) % len(x)]"] * 4 + [f"x[({k} + e) % len(x)] * a", "w[i] * (e + 1)"])
        if self.readable and rng.random() < 0.3:
            value = f"{self.readable[0][0]}[(e + 1) % {CELLS}] ** 2"
        guard = rng.choice(
            ["True"] * 3 + [f"{start} + e < 9", f"{start} + e < n", f"not {start} + e >= 2 * n"]
            + [f"e < 9 - {k} and e != 2"]
            + [f"{start} + e > 6", f"({k} + e) % 3 > 0", f"{k} < 2 or e > 5", f"x[{k} % len(x)] > 0", f"{k} == e"]
        )  # fmt: skip
        cells = rng.choice(
            [f"me, {CELLS}, {GROUP}", f"me, few * 3, {GROUP}", "3 * me, 3 * me + few", "me, me + 1"] * 2
            + [f"me, min({CELLS}, n - {start}), {GROUP}", f"me, min({CELLS}, {k}), {GROUP}"]
        )  # fmt: skip
        place = rng.choice(["e"] * 5 + [f"(e + {k}) % {CELLS}", f"{CELLS - 1} - e"])
        if rng.random() < 0.2:
            return [*self.by_way_of_another("e", cells, f"{tile}[{place}]", value), "ka.barrier()"]
        lines = [f"for e in range({cells}):", f"    if {guard}:", f"        {tile}[{place}] = {value}"]
        return lines + rng.choice([[], [], ["    else:", f"        {tile}[{place}] = 0.25"]]) + ["ka.barrier()"]

    def tiled(self, tiles):
        """A loop over tiles, which may hold another."""

        def body(k):
            mine = tiles[: self.rng.randint(1, 2)]
            before, lines = list(self.readable), []
            for tile in mine:
                lines += self.load(tile, self.rng.choice([k, k, *self.counters]))
                self.readable.append((tile, CELLS))
            if tiles[len(mine) :] and self.rng.random() < 0.3:
                lines += self.tiled(tiles[len(mine) :])
            lines += [f"a += 0.01 * math.sin(a * {mine[-1]}[{self.index(CELLS)}])", *self.alone(1)]
            lines += self.rng.choice([[], [], [], ["c += 0.01 * math.sin(ka.group_sum(a))"]])
            self.readable = before
            return [*lines, "ka.barrier()"]

        early = self.load(tiles[0], "few") if self.rng.random() < 0.2 else []
        return early + self.loop(body, uniform=True)

    def module(self):
        rng = self.rng
        body = self.tiled(["first", "second"]) if rng.random() < 0.6 else self.loop(lambda k: self.alone(2), False)
        steps = self.loop(lambda k: self.alone(0), uniform=True)
        body = rng.choice([body, steps + body, body + steps, body + ["if me < 3:", *indented(steps)]])
        leave = rng.choice([[], [], [], ["if i == 5:", "    return"]])
        lines = [*leave, *body, "y[i, 0], y[i, 1], y[i, 2] = a * b, b, c * a"]
        return _HEADER + "\n".join(indented(lines)) + "\n"
