"""A new kind of value, with its functions and attributes, needs no change to the evaluator."""

import statistics

import numpy as np

import ka
from ka.compiler.frontend import operators, registry, sequences, subscripts
from ka.compiler.frontend.values import Abstract


class Pair(Abstract):
    def __init__(self, members):
        self.members = tuple(members)

    def length(self, t):
        return 2

    def iterate(self, t):
        return sequences.of_members(t, self.members)

    def get_item(self, t, key):
        return subscripts.get(t, self.members, key)

    def operate(self, t, name, *operands):
        rows = zip(*[side.members if isinstance(side, Pair) else (side, side) for side in operands])
        return Pair((operators.binary if len(operands) == 2 else operators.unary)(t, name, *row) for row in rows)

    def take_apart(self):
        return Pair, self.members

    def put_together(self, members):
        return Pair(members)


def test_a_new_value_crosses_operators_loops_and_branches(monkeypatch, interpreter):
    monkeypatch.setitem(registry._functions, ("statistics", "NormalDist"), lambda t, a, b: Pair((a, b)))
    monkeypatch.setitem(registry.attributes, Pair, {"first": lambda t, pair: pair.members[0]})

    @ka.kernel
    def kernel(out, x):
        pair = statistics.NormalDist(1.0, 2.0)
        for value in x:
            pair = value * pair + pair if value > 0 else -pair
        out[0], out[1], out[2], out[3] = pair.first, pair[1], sum(pair), len(pair)

    out, x, expected = np.zeros(4), np.array([2.0, -1.0, 0.5]), np.array([1.0, 2.0])
    kernel(out, x, ndrange=1, backend=interpreter)
    for value in x:
        expected = value * expected + expected if value > 0 else -expected
    assert out.tolist() == [*expected, expected.sum(), 2]
