"""Control flow, helpers and containers, against the same functions run by Python."""

import dataclasses
import enum
import functools
import itertools
import operator
import random
from typing import NamedTuple

import numpy as np
import pytest
from language_harness import agree, grid

import ka
from ka.compiler.frontend import trace
from ka.signature import ArraySpec, Options, Space


def early_returns(n, x):
    if n < 0:
        return -x
    for k in range(n):
        for j in range(k, 0, -2):
            if j * k == 12:
                return x * j
            if j == 1:
                break
        else:
            x += 1
    return x


def search(n, x):
    for k in range(2, n):
        if n % k == 0:
            found = k
            break
    else:
        found = -1
    while True:
        half = x / 2
        if half < 1:
            break
        x = half
    return found, half


def skipping(n, x):
    total = 0.0
    while (n := n - 1) > 0:
        if n % 2:
            if n == 3:
                continue
            step = 1
        else:
            step = x
        total += step
        if total > 9:
            break
    else:
        total = -total
    return total, n


def unrolled(n, x):
    for k, weight in enumerate((1, 2.5, 4), start=1):
        if k == n:
            continue
        if x > 20:
            break
        x = x * weight + k
    for k in range(3):
        x += k
    return x, k


def ranges(n, x):
    step = n or -3
    return (
        sum(k for k in range(-4, 9, step)),
        sum(k * j for k, j in zip(reversed(range(n)), range(1, 5))),
        len(range(9, n, -2)),
        sum(k for k in range(n) if k % 3),
        any(12 // (k - 3) < -5 for k in range(n)),
        all(k < n for k in (1, 2)),
        max((k * (5 - k) for k in range(n)), default=-1),
    )


def assigned_in_loops(n, x):
    for k in range(abs(n) + 1):
        if k > 0:
            x += previous  # noqa: F821
        previous = x * k  # noqa: F841
        if x > 20:
            break
    return k, x


def optional(n, x):
    best = None
    for k in range(n):
        if best is None or (k * 7) % 5 > best:
            best = (k * 7) % 5
    return -1 if best is None else best + 1


def matching(n, x):
    match n, x > 2:
        case (0 | 1, _):
            return 10
        case (k, _) if k > 6:
            return k
        case (-2, *rest):
            return len(rest)
    return 0


def test_loops_and_exits(ka_backend):
    functions = [early_returns, search, skipping, unrolled, ranges, assigned_in_loops, optional, matching]
    agree(ka_backend, functions, *grid([-2, 0, 1, 2, 5, 7, 9], np.array([0.5, 3, 11])), check_types=False)


class Vector(NamedTuple):
    x: float
    y: float = 2.0

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, scale):
        return self._replace(x=scale * self.x, y=scale * self.y)

    @property
    def norm(self):
        return abs(self.x) + abs(self.y)


@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    offset: float = dataclasses.field(default=1.0, kw_only=True)
    SCALE = 3

    def __call__(self, x):
        return self.SCALE * self.slope * x + self.offset

    @classmethod
    def through(cls, point):
        return cls(point.y, offset=point.x)


@dataclasses.dataclass
class Box:
    side: float
    area: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.area = self.side**2


class Shape:
    def __init__(self, size):
        self.__size = size

    def measure(self):
        return self.__size


class Double(Shape):
    def __init__(self, size):
        super().__init__(size + 1)

    def measure(self):
        return 2 * super().measure()


class Ruler(NamedTuple):
    length: float

    def measure(self):
        return self.length


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


class Side(enum.IntEnum):
    LEFT = 3


LINE, SETTINGS, WEIGHTS = Line(2.0), {"gain": 4, "mode": Mode.SLOW}, [1, 2, 3]
DIRECTIONS, SQUARES = ((0, 1), (1, 0), (-1, -1)), tuple(k * k for k in range(50))
TABLE = np.arange(60.0).reshape(6, 10) ** 2
TABLE.setflags(write=False)


def records(n, x):
    v = Vector(x)
    for _ in range(n):
        v = v + 2 * Vector(y=x, x=1)
    line = Line.through(v) if n > 1 else dataclasses.replace(LINE, slope=x)
    return v, v.norm, line(1), LINE(x), Box(x).area, Double(x).measure(), line == LINE, isinstance(v, tuple)


def methods_of_a_choice(n, x):
    chosen = Double(x) if n > 1 else Shape(n) if n else Ruler(x)
    return chosen.measure()


def unrolled_on_demand(n, x):
    grown, slots, last = (), [0.0] * 3, 0
    for k in range(3):
        grown += (k * x,)
    for k in range(3):
        slots[k] = x * k + last
        last = n
    return grown, slots


def variadic(first, *rest, scale=2, **named):
    return first * scale + sum(rest) + sum(named.values())


def scaler(factor):
    return lambda x, shift=1: factor * x + shift


def horner(x, coefficients):
    return coefficients[0] + x * horner(x, coefficients[1:]) if coefficients else 0


def functions(n, x):
    def shifted(y):
        return y + late

    late = n * 2
    chosen = scaler(x) if n > 1 else scaler(x + n) if n else shifted
    return (
        variadic(x, *(1, n), scale=3, **{"extra": n}),
        chosen(2),
        functools.partial(variadic, scale=n)(x),
        functools.reduce(operator.mul, map(shifted, (1, x))),
        horner(x, (1, 2, 3)),
        max((x, -n, 2), key=abs),
    )


def containers(n, x):
    first, *middle, last = (x, *[k * n for k in range(4) if k != 1], 7)
    grown = []
    for k in range(3):
        grown.append(WEIGHTS[k] * x)
    grown[0] += 1
    named = {name: value * 2 for name, value in zip("ab", (n, x))}
    pairs = sum(a * b for a, b in itertools.product((1, n), repeat=2))
    return first, middle[::-1], last, grown, named["b"], pairs, sorted((x, n, 2))[1]


def tables(n, x):
    mode = Mode.FAST if n > 2 else SETTINGS["mode"]
    return (
        DIRECTIONS[n % 3],
        (x, 1, n)[n % 3 - 3],
        SQUARES[n * 7],
        TABLE[n, 2 * n % 10] + TABLE[-1][n] + TABLE.sum() + np.sum(TABLE[n]),
        mode.value + (mode is Mode.SLOW) + Side.LEFT * SETTINGS.get("gain"),
        np.finfo(np.float32).eps,
    )


def test_helpers_records_and_containers(ka_backend):
    columns = grid([0, 1, 2, 5], np.array([0.5, -3]))
    cases = [records, methods_of_a_choice, unrolled_on_demand, functions, containers, tables]
    agree(ka_backend, cases, *columns, check_types=False)


def test_numba_functions_and_kernels_are_helpers(ka_backend):
    import numba

    @numba.njit
    def cube(x):
        total = 0
        for _ in numba.prange(3):
            total += x
        return total * x

    @ka.kernel
    def inner(out, scale):
        i = ka.global_id()
        if i == 1:
            return
        out[i] = cube(i) * scale

    @ka.kernel
    def outer(out):
        inner(out, 2)
        out[ka.global_id()] += 1

    out = np.zeros(3)
    outer(out, ndrange=3, backend=ka_backend)
    assert out.tolist() == [1, 1, 25]


def defined(folder, text):
    (path := folder / "generated.py").write_text(text)
    scope = {"ka": ka}
    exec(compile(text, str(path), "exec"), scope)
    return scope


def random_body(rng, depth, in_loop):
    def condition():
        return f"({rng.choice('abn')} + {rng.choice('abn')}) % {rng.randint(2, 4)} == {rng.randint(0, 1)}"

    def nested(head, loop):
        return [head, *("    " + line for line in random_body(rng, depth - 1, loop))]

    lines = []
    for _ in range(rng.randint(1, 3)):
        choice = rng.randrange(8 if depth else 2)
        if choice < 2:
            lines.append(f"{rng.choice('ab')} = ({rng.choice('abn')} * 3 + {rng.choice('ab157')}) % 101")
        elif choice < 5:
            lines += nested(f"if {condition()}:", in_loop)
            lines += nested("else:", in_loop) if rng.random() < 0.4 else []
        else:
            counter = f"k{depth}"
            heads = [
                f"for {counter} in range(n % 4):",
                f"for {counter} in (1, a):",
                f"while ({counter} := {counter} + 1) < 3:",
            ]
            lines += [f"{counter} = n % 4", *nested(heads[choice - 5], True)]
            lines += nested("else:", in_loop) if rng.random() < 0.3 else []
    if depth < 3 and rng.random() < 0.4:
        lines.append(rng.choice(["return a, b + 1", *["break", "continue"] * in_loop]))
    return lines


@pytest.mark.parametrize("seed", range(3))
def test_random_control_flow(interpreter, tmp_path, seed):
    rng, text = random.Random(seed), ""
    for n in range(12):
        body = ["a, b = n, 2", *random_body(rng, 3, False), "return a, b"]
        text += f"def f{n}(n):\n" + "".join(f"    {line}\n" for line in body)
    scope = defined(tmp_path, text)
    agree(interpreter, [scope[f"f{n}"] for n in range(12)], list(range(12)))


def test_hundreds_of_early_returns_and_terms(interpreter, tmp_path):
    exits = "".join(f"    if n == {k}:\n        return {k * k}\n" for k in range(300))
    text = f"def long(n):\n{exits}    return {' + '.join(['n'] * 400)}\n"
    agree(interpreter, [defined(tmp_path, text)["long"]], [0, 13, 299, 300])


def traced(function):
    arguments = {"a": ArraySpec(np.dtype("f4"), 1, True)}
    return trace(function, arguments, Space(1, True, (64,), False), Options()).kernel


def names(kernel):
    return [op.name for op in kernel.body.walk()]


def test_early_returns_of_a_helper_need_no_flags():
    def clamp(x):
        if x < 0:
            return 0
        if x > a_half:
            return x * x
        return x

    def kernel(a):
        for k in range(a.size):
            a[k] = clamp(a[k])

    a_half = 0.5
    found = traced(kernel)
    assert names(found).count("if") == 2 and "loop" not in names(found) and found.workgroup is None


def test_nested_loops_are_not_traced_exponentially(tmp_path, monkeypatch):
    from ka.compiler.frontend import statements

    depth = 12
    lines = ["def kernel(a):"]
    for level in range(depth):
        lines += ["    " * (level + 1) + text for text in (f"s{level} = 0.0", "for _ in range(a.size):")]
    lines.append("    " * (depth + 1) + f"s{depth} = ka.local_array(4, a.dtype)[0]")
    lines += ["    " * (level + 2) + f"s{level} += s{level + 1}" for level in reversed(range(depth))]
    scope = defined(tmp_path, "\n".join([*lines, "    a[0] = s0\n"]))
    monkeypatch.setattr(statements, "MAX_STATEMENTS", 3 * depth**2)
    kernel = traced(scope["kernel"])
    assert names(kernel).count("for") == depth and len(kernel.memories(ka.ir.Scope.LOCAL)) == 1
    assert all(value.type is not ka.ir.F64 for op in kernel.body.walk() for value in op.results)
