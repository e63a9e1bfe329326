"""Writes random kernels as Python source. They are correct by construction:

- No races. An item writes only its own row of `y`, `z`, `m` and `w` and its own cell of `o` and `tile`.
  Between two barriers
  the group may instead only read all of them, or only update `tile` atomically. Atomics on one cell commute.
  Only a group's first item touches that group's row of `by_group`, and only the launch's first touches `by_first`.
  The same holds for the read-only `for_group` and `for_first`, so their derivatives need no atomics either.
- No faults, except by one chosen item. Indices are in range, divisors are not zero, and every loop is bounded.
- Stable. Floats stay within [-1, 1] under gentle functions. They are compared only with odd constants, and float32
  values never reach a float64, an integer or a condition.
"""

from dataclasses import dataclass, replace

COLUMNS = 3
ROWS = 7  # of the read-only inputs
HALO = 7  # of `u` and `o`, which are indexed by the global id plus a shift
PARAMETERS = "x, k, u, o, y, z, m, w, sums, counts, by_group, for_group, by_first, for_first, a, n"
VARIABLES = {
    "float64": ["f0", "f1", "f2"],
    "float32": ["g0"],
    "int": ["i0", "i1"],
    "int32": ["n0"],
    "uint8": ["b0"],
}
INTEGERS = ["int", "int32", "uint8"]
FLOAT_FORMS = [
    "0.5 * ({0} + {1})",
    "0.5 * ({0} - {1})",
    "{0} * {1}",
    "{0} * {1}",
    "0.6 * {0} + 0.3",
    "-{0}",
    "{0} / (1.0 + {1} ** 2)",
    "math.sin({0} + 0.4)",
    "math.cos({0})",
    "np.tanh({0})",
    "math.exp({0} - 1)",
    "math.log(1.7 + {0})",
    "math.sqrt(2.0 + {0}) - 1",
    "abs({0} + 0.0137) * 0.9",
    "min({0}, 0.93 * {1} + 0.0171)",
    "max({0}, 0.91 * {1} - 0.0193)",
]
INTEGER_FORMS = [
    *(f"{{0}} {op} {{1}}" for op in "++-*&|^"),
    *(f"{{0}} {tail}" for tail in ("+ 1", "- 3", "* 5", "* 101", "// 3", "% 5", "// 4", "% 8", ">> 1", "<< 3")),
    "{0} // (({1} & 7) + 1)",
    "{0} % (({1} & 3) + 2)",
    "~{0}",
    "abs({0})",
    "min({0}, {1})",
    "max({0}, {1})",
]


@dataclass(frozen=True)
class Place:
    """What a statement may do where it stands."""

    depth: int
    uniform: bool  # the whole group gets here together, and may meet
    memory: str = "own"  # or "read" or "atomic"
    loop: str | None = None  # the innermost loop that can be left: "free", or "uniform" if the group meets in it
    leave: str | None = "kernel"  # what `return` leaves: "kernel", "free" or "uniform" helper, or nothing
    counters: tuple[str, ...] = ()
    uniform_counters: tuple[str, ...] = ()
    is_pure: bool = False  # in a helper that expressions call


class Writer:
    def __init__(self, rng, shifts, firsts, groups, masked, float32, culprit):
        self.rng, self.groups, self.masked, self.float32 = rng, groups, masked, float32
        self.shifts, self.rank = shifts, len(shifts)
        self.firsts = firsts  # the global id of the first item
        self.culprit = culprit  # the item that may fault, or None
        self.pure_helpers, self.meeting_helpers, self.names = [], [], 0
        self.arguments = f"{PARAMETERS}, me, p" + ", tile, lane" * groups

    def pick(self, *options):
        """One of the options that are not None or False, called if it is a function."""
        option = self.rng.choice([option for option in options if option is not None and option is not False])
        return option() if callable(option) else option

    def fresh(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def module(self, group_size):
        lines = ["import math", "import numpy as np", "import ka", f"SIZE = {group_size}"]
        for _ in range(self.rng.randrange(3)):
            lines += self.helper(meets=self.groups and self.rng.random() < 0.5)
        if self.groups:
            start = [
                "lane = ka.local_linear_id()",
                "me = ka.group_linear_id() * SIZE + lane",
                "tile = ka.local_array(SIZE, np.float64, fill=0.25)",
            ]
        else:
            start = ["me = ka.global_linear_id()"]
        start += [f"p = ka.private_array({COLUMNS}, np.float64, fill=0.5)", f"f0, i0 = x[me % {ROWS}, 0], me"]
        end = ["y[me, 0] = 0.3 * (y[me, 0] + f0 + f1)", "y[me, 1] = 0.3 * (y[me, 1] + f2 + p[1])"]
        end += [f"{self.cell('o')} {self.pick('=', '+=', '*=')} f1 * {self.cell('u', Place(0, False))}"]
        end += ["m[me, 0] += np.int32(i0 + 3 * i1) ^ n0 ^ b0"] + ["z[me, 0] *= g0"] * self.float32
        body = self.block(Place(self.pick(1, 2, 3, 3), self.groups), self.rng.randint(1, 7))
        body += self.as_owner(Place(0, False))
        header = [f"@ka.kernel(masked={self.masked})", f"def kernel({PARAMETERS}):"]
        return "\n".join(lines + header + indented(start + self.variables() + body + end)) + "\n"

    def variables(self):
        floats = [f"f1, f2 = x[i0 % {ROWS}, 1], np.float64(a)"] + ["g0 = np.float32(f1)"] * self.float32
        return [*floats, f"i1, n0, b0 = ka.global_id({self.rank - 1}), k[me % {ROWS}], np.uint8(me * 37)"]

    def helper(self, meets):
        name = self.fresh("helper")
        place = Place(2, True, leave="uniform") if meets else Place(2, False, leave="free", is_pure=True)
        body = [*self.variables(), *self.block(place, 3), f"return {self.real(place, 'float64')}"]
        (self.meeting_helpers if meets else self.pure_helpers).append(name)
        return [f"def {name}(f0, i0, {self.arguments}):", *indented(body)]

    # Expressions

    def index(self, place, extent):
        return self.pick(
            lambda: f"{self.whole(place, self.pick(*INTEGERS), 1)} % {extent}",
            lambda: f"{self.pick('me', *place.counters)} % {extent}",
            self.pick("0", "-1") if extent == "SIZE" else self.pick("0", "1", "-1"),
        )

    def own(self, place, array):
        return f"{array}[me, {self.index(place, COLUMNS)}]"

    def cell(self, array, place=None):
        """The item's own cell or, given a place, one near it."""
        parts = []
        for axis, shift in enumerate(self.shifts):
            near = self.pick("", "", " + 1", " - 1", " - 2", *(f" + {t}" for t in place.counters)) if place else ""
            parts.append(f"ka.global_id({axis}) + {shift}{near}")
        return f"{array}[{', '.join(parts)}]"

    def real(self, place, dtype, depth=2):
        if depth and self.rng.random() < 0.8:
            operands = self.real(place, dtype, depth - 1), self.real(place, dtype, depth - 1)
            if self.rng.random() < 0.1:
                return f"({operands[0]} if {self.condition(place, 0)} else {operands[1]})"
            return f"({self.pick(*FLOAT_FORMS).format(*operands)})"
        if dtype == "float32":
            return self.pick("g0", "g0", lambda: self.own(place, "z"), "np.float32(f0)", "(g0 * a)")
        if self.rng.random() < 0.5:
            return self.pick(*VARIABLES[dtype])
        shares = place.memory == "read"
        return self.pick(
            lambda: f"x[{self.index(place, ROWS)}, {self.index(place, COLUMNS)}]",
            lambda: self.own(place, self.pick("y", "w")),
            lambda: f"p[{self.index(place, COLUMNS)}]",
            lambda: f"(np.float64({self.pick('i0', 'n0', 'b0', *place.counters)} % 7) / 8)",
            "(f1 * a)",
            *[lambda: self.cell("u", place)] * 3,
            lambda: self.cell("o"),
            lambda: f"x[{self.pick('n', '2', *place.counters)}, {self.index(place, COLUMNS)}]",
            self.groups and place.memory == "own" and not place.is_pure and "tile[lane]",
            shares and (lambda: f"math.sin(tile[{self.index(place, 'SIZE')}])"),
            shares and (lambda: f"math.sin(tile[(lane + {self.rng.randint(1, 3)}) % SIZE])"),
            shares and (lambda: f"y[me - lane + i0 % SIZE, {self.index(place, COLUMNS)}]"),
        )

    def whole(self, place, dtype, depth=2):
        if depth and self.rng.random() < 0.7:
            operands = self.whole(place, dtype, depth - 1), self.whole(place, dtype, depth - 1)
            signed = dtype != "uint8" and self.rng.random() < 0.1
            form = self.pick("{0} // -3", "{0} % -4", "-{0}") if signed else self.pick(*INTEGER_FORMS)
            return f"({form.format(*operands)})"
        if self.rng.random() < 0.6:
            return self.pick(*VARIABLES[dtype])
        source = self.pick(
            "me",
            "i1",
            "n0 * b0",
            "b0 + me % 100",
            f"k[i0 % {ROWS}]",
            f"m[me, i1 % {COLUMNS}]",
            "int(f0 * 3.7 + 4.1234)",
            "f1 > 0.2137",
            self.groups and "lane",
            *(f"me + {counter}" for counter in place.counters),
        )
        return f"{'int' if dtype == 'int' else 'np.' + dtype}({source})"

    def condition(self, place, depth=1):
        return self.pick(
            lambda: f"{self.real(place, 'float64', depth)} {self.pick('<', '>')} {self.rng.uniform(-0.2, 0.6):.5f}",
            lambda: f"{self.whole(place, self.pick(*INTEGERS), depth)} % 3 {self.pick('==', '!=')} 1",
            lambda: f"{self.pick('i0', 'n0', 'b0')} {self.pick('<', '>=')} {self.pick('i1', 'n0')}",
            lambda: f"{self.rng.randrange(4)} <= me < {self.rng.randrange(3, 30)}",
            depth > 0 and (lambda: f"({self.condition(place, 0)} {self.pick('and', 'or')} {self.condition(place, 0)})"),
            depth > 0 and (lambda: f"not {self.condition(place, 0)}"),
            depth > 0 and self.masked is False and "ka.in_range()",
        )

    def shared_count(self, place):
        """From 0 to 3, and the same for the whole group."""
        return self.pick(
            "n",
            self.pick("2", "3"),
            self.groups and "(ka.group_linear_id() + n) % 4",
            self.groups and f"int(k[ka.group_linear_id() % {ROWS}]) % 4",
            place.uniform and "ka.group_max(i0 % 4)",
            *(f"({counter} + 1) % 3" for counter in place.uniform_counters),
        )

    # Statements

    def block(self, place, length=None):
        return [line for _ in range(length or self.rng.randint(1, 3)) for line in self.statement(place)]

    def statement(self, place):
        nests = place.depth > 0
        inner = replace(place, depth=place.depth - 1)
        return self.pick(
            *[lambda: [self.assignment(place)]] * 3,
            *[not place.is_pure and (lambda: [self.write(place)])] * 2,
            not place.is_pure and (lambda: self.as_owner(place)),
            nests and (lambda: self.branch(inner)),
            nests and (lambda: self.loop(inner)),
            nests and place.uniform and (lambda: self.loop(inner)),
            nests and place.uniform and place.memory == "own" and (lambda: self.sharing(inner)),
            place.uniform and (lambda: [self.meeting(place)]),
            *[self.culprit is not None and (lambda: [self.risk(place)])] * 2,
            (bool(place.loop) or self.rng.random() < 0.4) and (lambda: self.jump(place)),
        )

    def assignment(self, place):
        dtype = self.pick("float64", "float64", "float64", self.float32 and "float32", "int", self.pick(*INTEGERS))
        target = self.pick(*VARIABLES[dtype])
        if dtype in INTEGERS:
            return f"{target} {self.pick('=', '+=', '^=')} {self.whole(place, dtype)}"
        if dtype == "float64" and self.pure_helpers and self.rng.random() < 0.3:
            return f"{target} = {self.call(place, self.pure_helpers)}"
        if dtype == "float64" and self.rng.random() < 0.1:
            return "f0, f1, f2 = f1, f2, f0"
        return f"{target} {self.pick('=', '=', '*=')} {self.real(place, dtype)}"

    def risk(self, place):
        """A statement that may fault."""
        guilty, step = f"(me == {self.culprit})", self.pick("n", "i0 % 3", *place.counters)
        return self.pick(
            f"assert not ({guilty} and {step} == 2), i1",
            f"f1 = x[{guilty} * 5 + {step}, 0]",
            f"f2 = x[2, {step} * {guilty}] * x[{step} + 4 * {guilty}, 1]",
            f"w[me, {step} * {guilty}] = f0",
            f"p[{guilty} * ({step} - 1)] = f1",
            f"i1 //= {step} + 1 - 2 * {guilty}",
        )

    def call(self, place, helpers):
        operands = f"{self.real(place, 'float64', 1)}, {self.whole(place, 'int', 1)}"
        return f"{self.pick(*helpers)}({operands}, {self.arguments})"

    def write(self, place):
        value, assign = self.real(place, "float64"), self.pick("=", "=", "*=")
        owns = place.memory != "read"
        row, atomic = self.pick(*enumerate(("add", "min", "max", "xor")))
        return self.pick(
            f"p[{self.index(place, COLUMNS)}] {assign} {value}",
            f"ka.atomic_add(sums, {self.index(place, COLUMNS).replace('-1', '2')}, {value})",
            f"ka.atomic_{atomic}(counts, ({row}, i0 % {COLUMNS}), {self.whole(place, 'int32')})",
            f"{self.own(place, 'm')} {self.pick('=', '+=')} {self.whole(place, 'int32')}",
            f"{self.own(place, 'w')} {assign} {value}",
            *[f"{self.cell('o')} {assign} {value}"] * 2,
            *[owns and f"{self.own(place, 'y')} {assign} {value}"] * 2,
            self.float32 and f"{self.own(place, 'z')} {assign} {self.real(place, 'float32')}",
            *[self.groups and place.memory == "own" and f"tile[lane] {assign} {value}"] * 2,
            *[place.memory == "atomic" and f"ka.atomic_add(tile, i1 % SIZE, {value} / SIZE)"] * 6,
        )

    def as_owner(self, place):
        """Reads and updates at indices that many items share, which a test of the ids leaves to one of them."""
        inside, axes, counter = replace(place, uniform=False), range(self.rank), self.fresh("t")
        tests, column = [f"ka.global_id({axis}) == {first}" for axis, first in enumerate(self.firsts)], self.pick(0, 1)
        source, target = f"for_first[{column}]", f"by_first[{self.pick(0, 1)}]"
        if self.groups and self.rng.random() < 0.6:
            tests, row = [f"ka.local_id({axis}) == 0" for axis in axes], ", ".join(f"ka.group_id({n})" for n in axes)
            source, target = f"for_group[{row}, {column}]", f"by_group[{row}, {self.pick(0, 1)}]"
        value, test = f"{source} * {self.real(inside, 'float64', 1)}", " and ".join(tests)
        body = [self.pick(f"f1 = {value}", f"{target} {self.pick('=', '*=')} {value}", f"f2 = {target} * {source}")]
        if self.rng.random() < 0.3:
            body = [f"for {counter} in range({self.pick('n', 'n - 1', 'i0 % 3')}):", *indented(body)]
        return self.pick(
            *[[f"if {test}:", *indented(body)]] * 2,
            [f"if not ({test}):", "    f2 = -f2", "else:", *indented(body)],
            [f"for {counter}0 in range(n - 1):", *indented([f"if {test}:", *indented(body)])],
            [f"for {counter}0 in range(2):", f"    if not ({test}):", "        break", *indented(body)],
        )

    def meeting(self, place):
        value, target = self.real(place, "float64", 1), self.pick(*VARIABLES["float64"])
        can_call = bool(self.meeting_helpers) and place.memory == "own"
        return self.pick(
            "ka.barrier()",
            f"{target} = ka.group_{self.pick('sum', 'scan')}({value}) / SIZE",
            f"{target} = ka.group_{self.pick('min', 'max')}({value})",
            f"n0 = ka.group_{self.pick('sum', 'scan', 'min', 'max')}({self.whole(place, 'int32', 1)})",
            f"{target} = ka.group_broadcast({value}, ka.group_{self.pick('min', 'max')}(lane))",
            can_call and (lambda: f"{target} = {self.call(place, self.meeting_helpers)}"),
        )

    def sharing(self, place):
        memory = self.pick("read", "read", "atomic")
        leave = "kernel" if place.leave == "kernel" else None
        inside = replace(place, memory=memory, loop=None, leave=leave)
        before = [f"tile[lane] = {self.real(place, 'float64', 1)}"]
        if memory == "read":
            first, after = f"f2 = math.sin(tile[(lane + {self.rng.randint(1, 5)}) % SIZE])", []
        else:
            first, after = "ka.atomic_add(tile, i0 % SIZE, f0 / SIZE)", ["tile[lane] = f1 = math.sin(tile[lane])"]
        return [*before, "ka.barrier()", first, *self.block(inside), "ka.barrier()", *after]

    def test(self, place, uniform):
        """A condition, and the place under it."""
        if uniform:
            return f"{self.shared_count(place)} {self.pick('>', '!=', '==')} {self.rng.randrange(3)}", place
        return self.condition(place), replace(place, uniform=False)

    def branch(self, place):
        condition, inside = self.test(place, self.rng.random() < 0.4)
        lines = [f"if {condition}:", *indented(self.block(inside))]
        return lines + (["else:", *indented(self.block(inside))] if self.rng.random() < 0.5 else [])

    def jump(self, place):
        jumps = []
        if place.loop == "free" or (place.loop and place.uniform):
            jumps += [("break", place.loop == "uniform"), ("continue", place.loop == "uniform")]
        if place.leave == "kernel":
            jumps.append(("return", False))
        elif place.leave == "free" or (place.leave and place.uniform):
            jumps.append((f"return {self.real(place, 'float64', 1)}", place.leave == "uniform"))
        if not jumps:
            return [self.assignment(place)]
        jump, uniform = self.pick(*jumps)
        condition, inside = self.test(place, uniform)
        if jump == "return":
            condition = f"{condition} and me % 3 == {self.rng.randrange(3)}"
        return [f"if {condition}:", *indented([self.assignment(inside), jump])]

    def loop(self, place):
        counter, meets = self.fresh("t"), place.uniform and self.rng.random() < 0.7
        inside = replace(place, uniform=meets, loop="uniform" if meets else "free", counters=(*place.counters, counter))
        if meets:
            inside = replace(inside, uniform_counters=(*place.uniform_counters, counter))
        count = self.shared_count(place) if meets or self.rng.random() < 0.3 else f"{self.whole(place, 'int', 1)} % 4"
        body = indented(self.block(inside))
        if self.rng.random() < 0.35:
            also = "" if meets else self.pick("", f" and {self.condition(place, 0)}")
            return [f"{counter} = {count}", f"while {counter} > 0{also}:", f"    {counter} -= 1", *body]
        if self.rng.random() < 0.15:
            bound, kind = self.fresh("e"), self.pick("int", "np.int32", "np.float64")
            test = f"while {counter} < {self.pick(f'-{bound}', f'abs({bound})')}:"
            start = f"{counter}, {bound} = 0, {kind}(-2 * ({count}))"
            return [start, test, f"    {counter} += 1", *body, f"    {bound} += n > 0"]
        span = self.pick(
            *[f"range({count})"] * 3,
            f"range({count}, 0, -1)",
            f"reversed(range({count}))",
            f"range(1, 2 * ({count}), 2)",
            "range(0, x.shape[0], 4)",
            "range(-(-len(x) // 4))",
        )
        return [f"for {counter} in {span}:", *body]


def indented(lines):
    return [f"    {line}" for line in lines]
