"""Writes functions of small arrays and of views that alias, in the NumPy that both Python and a kernel can run.

Only integers decide branches and every operation is analytic, so complex steps give the derivatives.
"""

import random

VECTORS, MATRICES = ("a", "b", "c"), ("P", "Q")
PRELUDE = """\
import numpy as np

import ka

TABLE = np.array([[0.5, -1, 0.25], [2, 0.75, -0.5], [1, 0, -2]])
TABLE.setflags(write=False)


def nudge(v, by):
    v += by
    return v


def either(flag, first, second):
    if flag:
        return first
    return second


@ka.kernel
def kernel(x, m, out, shared, total, flags):
    i = ka.global_id()
    body(x[i], m[i], out[i], shared, total, flags[i])


def body(x, m, out, shared, total, flags):
    a, b, c, s = {start}, x * 0.5, np.array([x[1], 0.5, m[0, 2]]), x[0]
    P, Q = m.copy(), {matrix}
"""


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.counters = []
        self.sharing = self.random.choice([0.1, 0.3, 0.6])  # how often a value is a view

    def pick(self, *options):
        """Each option is a text, whose fields name the methods that fill them."""
        return self.random.choice(options).format_map(self)

    def __getitem__(self, name):
        return getattr(self, name)()

    def index(self):
        return self.pick("0", "1", "2", "-1", "flags[{slot}]", *[f"{counter} % 3" for counter in self.counters * 2])

    def slot(self):
        return self.random.randrange(6)

    def condition(self):
        return self.pick("flags[{slot}] > 0", "flags[{slot}] == 1", *[f"{k} == flags[{{slot}}]" for k in self.counters])

    def scalar(self):
        return self.pick("s", "0.25", "{vector_view}[{index}]", "{M}[{index}, {index}]", "{V}.sum()", "({V} @ {V})")

    def V(self):
        return self.random.choice(VECTORS)

    def M(self):
        return self.random.choice(MATRICES)

    def vector_view(self):
        """One that may be written."""
        return self.pick(
            *["{V}"] * 5, "x", "{V}[::-1]", "{matrix_view}[{index}]", "{matrix_view}[:, {index}]", "np.asarray({V})",
            "{M}.reshape(9)[2:5]", "m.ravel()[::4]", "{V}[None, :].T[:, 0]", "({V} if {condition} else {V})",
            "either({condition}, {V}, {V})", "(a, b, c)[{index}]",
        )  # fmt: skip

    def matrix_view(self):
        return self.pick(*["{M}"] * 5, "m", "{M}.T", "{M}[::-1]", "np.flip({M}, 1)", "either({condition}, P, Q)")

    def u(self):
        return self.pick("{vector_view}", "{V}", "{V}", "shared[{index}]", "TABLE[{index}]", "np.diag({M})")

    def U(self):
        return self.pick("{matrix_view}", "{M}", "shared", "TABLE")

    def new_vector(self):
        return self.pick(
            "np.sin({u} + {V})", "0.3 * ({M} @ {u})", "np.sin({V} @ {U})", "np.sin({V} * {scalar})",
            "{vector_view}.copy()", "np.roll({V}, 1)",
            "np.sin(np.cross({V}, {u}))", "{matrix_view}.mean(axis=0)", "np.array([{scalar}, s, 1]) / 4",
            "np.zeros(3, x.dtype)", "np.ones(3, x.dtype)", "np.where(flags[:3] > 0, {V}, {u})", "{V}[flags[3:]]",
            "np.concatenate([{V}[1:], {u}[:1]])", "np.cumsum({V}) / 3", "np.sin(np.einsum('ij,ij->i', {M}, {U}))",
        )  # fmt: skip

    def new_matrix(self):
        return self.pick(
            "np.sin({U} @ {M})", "np.sin(np.outer({V}, {u}))", "np.eye(3, dtype=x.dtype)", "{matrix_view}.copy()",
            "0.5 * ({matrix_view} + {u})", "np.stack([{V}, {u}, {u}])", "np.diag({V})", "np.cos({V}[:, None] - {U})",
            "np.array({matrix_view})", "-{matrix_view}",
        )  # fmt: skip

    def vector(self):
        return self.vector_view() if self.random.random() < self.sharing else self.new_vector()

    def matrix(self):
        return self.matrix_view() if self.random.random() < self.sharing else self.new_matrix()

    def simple(self):
        return self.pick(
            *["{V} = {vector}"] * 4, *["{M} = {matrix}"] * 3, "s = np.sin({scalar})", "a, b = {vector}, a",
            "P, Q = Q, P", "{V} += {u}", "{V} *= 0.5", "{M} -= {U}", "{M} += {u}", "{vector_view}[{index}] = {scalar}",
            "{vector_view}[:] = {u}", "{vector_view}[1:] -= {u}[:-1]", "{matrix_view}[{index}] = {vector}",
            "{matrix_view}[:, {index}] += {u}", "{matrix_view}[...] = {U}", "{V} = nudge({vector}, {scalar})",
            "{V}[flags[:2]] += {u}[1:]", "{V}[flags[3:] > 0] = s", "total[{index}] += {u}", "out[8] += {u}",
        )  # fmt: skip

    def block(self, depth, length):
        lines = []
        for _ in range(length):
            kind = self.random.random() if depth < 3 else 1
            if kind < 0.15:
                lines += [f"if {self.condition()}:", *self.inner(depth)]
                lines += ["else:", *self.inner(depth)] * (self.random.random() < 0.5)
            elif kind < 0.3:
                lines += self.loop(depth)
            elif kind < 0.35 and self.counters:
                lines += [f"if {self.condition()}:", "    " + self.pick("break", "continue")]
            else:
                lines.append(self.simple())
        return lines

    def inner(self, depth):
        return ["    " + line for line in self.block(depth + 1, self.random.randint(1, 3))]

    def loop(self, depth):
        counter, count = f"k{depth}", self.pick("flags[{slot}]", "flags[{slot}] + 1", "2")
        head = [f"for {counter} in range({count}):"]
        if self.random.random() < 0.25:
            head = [f"{counter} = 0", f"while {counter} < {count}:", f"    {counter} += 1"]
        self.counters.append(counter)
        body = self.inner(depth)
        self.counters.pop()
        return head + body

    def source(self):
        prelude = PRELUDE.format(start=self.pick("x", "x + 1", "m[0]"), matrix=self.pick("m", "m.T * 2", "m @ m"))
        lines = self.block(0, self.random.randint(3, 8))
        lines += [f"out[{row}] = {name}" for row, name in zip(("0", "1", "2:5", "5:8"), ("a", "b + c * s", *MATRICES))]
        return prelude + "".join(f"    {line}\n" for line in lines)
