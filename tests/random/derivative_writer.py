"""Writes random functions, and kernels that differentiate them.

NumPy can run each function on complex numbers, so complex steps give its derivatives without ka.
"""

import random

INPUTS = 5  # two numbers, and a vector of three
MODES = ("grad", "value_and_grad", "vjp", "late vjp", "jvp", "jacobian")

_HEADER = """\
from typing import NamedTuple

import numpy as np

import ka
from ka import ad

IS_REFERENCE = False


class Pair(NamedTuple):
    p: float
    q: float


def damped(x, y):
    r = x
    for _ in range(3):
        r = r * 0.5
    return np.sin(r) * y, np.cos(r)


@ad.custom_rule(damped)
def _(x, y):
    s, c = damped(x, 1.0)
    return (c * y / 8, s), (-s / 8, None)


def slope(a, b):
    if IS_REFERENCE:
        return b * np.cos(a * b) + b
    return ad.grad(lambda s: np.sin(s * b) + s * b)(a)


"""

_CALLS = {
    "grad": "(dp, dq), dv = ad.grad(total, (0, 1))(pair, v)",
    "value_and_grad": "_, ((dp, dq), dv) = ad.value_and_grad(total, argnums=[0, 1])(pair, v)",
    "vjp": "(dp, dq), dv = ad.vjp(f, pair, v)[1]((1.0, weights))",
    "late vjp": "_, pull = ad.vjp(f, pair, v)\n    table[i] = 0.0\n    (dp, dq), dv = pull((1.0, weights))",
    "jvp": "d = np.zeros(5)\n    for k in range(5):\n        e = np.eye(5)[k]\n"
    "        d[k] = ad.jvp(total, (pair, v), (Pair(e[0], e[1]), e[2:]))[1]\n    dp, dq, dv = d[0], d[1], d[2:]",
    "jacobian": "(first, fv), (second, sv) = ad.jacobian(f, (0, 1))(pair, v)\n"
    "    dp, dq, dv = first.p + weights @ second.p, first.q + weights @ second.q, fv + weights @ sv",
}


class DerivativeWriter:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.counters = []
        self.mode = MODES[seed % len(MODES)]

    def index(self):
        return self.rng.choice(["0", "1", "2", "n % 3", *[f"{counter} % 3" for counter in self.counters]])

    def number(self, depth=2):
        rng = self.rng
        if not depth or rng.random() < 0.15:
            cell = f"{rng.choice(['u', 'w', 'row', 'm[1]', 'tail[::-1]'])}[{self.index()}]"
            return rng.choice(["a", "b", "a", "b", "c", "pair.q", cell, cell, f"{rng.uniform(-1, 1):.2f}"])
        x, y = self.number(depth - 1), self.number(depth - 1)
        return rng.choice([
            f"({x} + {y})", f"({x} - {y})", f"({x} * {y})", f"({x} * {y})", f"({x} / (2 + np.sin({y})))",
            f"np.cos({x})", f"np.sqrt(1 + {x} * {x})", f"({x} if {self.test()} else {y})", "(u @ w)",
            f"damped({x}, {y})[{rng.randrange(2)}]", f"slope({x}, {y})", "(w * m[0]).sum()",
        ])  # fmt: skip

    def vector(self):
        x = self.number(1)
        return self.rng.choice([f"u * {x}", f"w[::-1] + {x}", "m @ u", "u * w - row", f"m.T[{self.index()}] * {x}"])

    def test(self):
        return self.rng.choice([f"({self.number(0)} + 0.0).real < 0.123", "n > 2", "(a - b).real > 0.017"])

    def block(self, depth):
        return [line for _ in range(self.rng.randint(1, 3)) for line in self.statement(depth)]

    def nested(self, depth, counter=None):
        self.counters += [counter] * bool(counter)
        lines = [f"    {line}" for line in self.block(depth - 1)]
        self.counters = [other for other in self.counters if other != counter]
        return lines

    def statement(self, depth):
        rng, k = self.rng, f"k{depth}"
        kind = rng.choice(["number", "sum", "vector", "cell", "matrix"] + ["if", "for", "break", "while"] * bool(depth))
        if kind == "number":
            return [f"{rng.choice('ab')} = np.sin({self.number()})"]
        if kind == "sum":
            return [f"total += {self.number()}"]
        if kind == "vector":
            return [f"{rng.choice(['u[:] =', 'w[:] =', 'tail *=', 'm[2] ='])} np.sin({self.vector()})"]
        if kind == "cell":
            return [f"{rng.choice(['u', 'w', 'tail'])}[{self.index()}] = np.sin({self.number()})"]
        if kind == "matrix":
            return [rng.choice(["m[:] = np.sin(m @ m.T)", f"m[{self.index()}, {self.index()}] *= np.cos(a)"])]
        if kind == "if":
            return [f"if {self.test()}:", *self.nested(depth), "else:", *self.nested(depth)]
        if kind == "while":
            return [f"{k} = 0", f"while {k} * {k} < n:", *self.nested(depth, k), f"    {k} += 1"]
        trips = rng.choice(["2", "17", "n", "min(n, 3)"] if depth == 1 else ["2", "n", "min(n, 3)"])
        leave = [f"    if {self.test()}:", "        break"] * (kind == "break")
        return [f"for {k} in range({trips}):", *self.nested(depth, k), *leave]

    def module(self):
        body = "\n".join(f"        {line}" for _ in range(2) for line in self.block(2))
        return f"""{_HEADER}def function(c, row, n):
    def f(pair, u):
        a, b = pair
        total = a * 0.0
        w, m = u * b, u[:, None] * u + c
        tail = m[:, 2]
{body}
        return total + a * b, u * w + m @ w

    return f


@ka.kernel
def kernel(out, x, table, counts, weights, c):
    i = ka.global_id()
    f, pair, v = function(c * x[i, 0], table[i], counts[i]), Pair(x[i, 0], x[i, 1]), x[i, 2:]

    def total(pair, v):
        first, second = f(pair, v)
        return first + second @ weights

    {_CALLS[self.mode]}
    out[i, 0], out[i, 1], out[i, 2:] = dp, dq, dv
"""
