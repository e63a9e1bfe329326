"""Writes a random step of a model, whose source runs on ka.array and kernels or on NumPy alone.

`s` has the vectors u, v, w, p and q, of which the last two may overlap, the matrix m, the NumPy vector `table`, and the
clock t, dt and count. `a` is a float and `n` an int. No launch has a race, and all values stay near 1.
"""

import itertools

ROWS = 3
LAUNCHED = """blend blend accumulate pair some series smooth rotate scatter total advance fragile lookup clear_ends
spread""".split()
HEAD = """import math
import numpy as np
def make(xp, k, eager, N):
    def step(s, a, n):
"""


class ProgramWriter:
    def __init__(self, rng, is_aligned, for_derivatives):
        """If `is_aligned`, p and q are the same elements or share none."""
        self.rng, self.is_aligned, self.for_derivatives = rng, is_aligned, for_derivatives
        self.lines, self.depth, self.names = [], 2, itertools.count()
        self.vectors = ["s.u", "s.v", "s.w", "s.p", "s.q", "s.m[0]", "s.m[2]"]
        self.totals, self.floats, self.ints = [], ["a", "a", "s.t"], ["n", "s.count"]
        self.branches_on_data = False

    def module(self, statements):
        for _ in range(statements):
            self.statement()
        self.add(f"return {self.expression(1)}, {self.total()}, {self.vector()}, {self.number()}")
        return HEAD + "".join(self.lines) + "    return step\n"

    def add(self, line):
        self.lines.append("    " * self.depth + line + "\n")

    def one(self, *options):
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def define(self, among, value):
        name = f"x{next(self.names)}"
        self.add(f"{name} = {value}")
        among.append(name)
        return name

    def integer(self):
        n = self.rng.choice(self.ints)
        return self.one(f"{n} % 4", f"({n} + 1) % 3", f"({n} * 2**70 + 1) % 5", "1", "2")

    def number(self):
        a, b = self.rng.choices(self.floats, k=2)
        plain = (a, a, "0.5", "0.0", "1.0", f"np.cos({a})", f"({a} * {b} / 4)", f"({a} / (1 + {self.integer()}))")
        return self.one(*plain, "math.sin(n % 2)", "(s.t < 1) * 0.5", "min(s.dt, 1)")

    def vector(self, apart_from=()):
        """`apart_from` names vectors with which it must share no memory."""
        roots = {_root(name) for name in apart_from}
        recent = self.vectors + self.vectors[7:] * 2
        return self.rng.choice([name for name in recent if _root(name) not in roots])

    def view(self, apart_from=()):
        return self.vector(apart_from) + self.one("", "", "", "[::-1]")

    def total(self):
        x = self.expression(1)
        fresh = (f"xp.sum({x}) / N", f"xp.mean({x})", f"xp.max({x})", f"{self.vector()}[2] * 1.0", "xp.mean(s.m)")
        return self.one(*fresh, *self.totals)

    def expression(self, depth=2):
        """A new vector."""
        x = self.expression(depth - 1) if depth > 1 else self.view()
        y = self.expression(depth - 1) if depth > 1 and self.rng.random() < 0.4 else self.view()
        options = [
            *(f"xp.sin({x})", f"xp.tanh({x} * {y})", f"(({x} + {y}) / 2)", f"({x} * {self.number()})"),
            *(f"({self.number()} - {x})", f"({x} / (1 + {y} * {y}))", f"({x} * s.table)", f"{x}.copy()"),
            *(f"xp.roll({x}, 1)", f"(xp.cumsum({x}) / N)", f"xp.mean(s.m * {x}, axis=0)"),
            *(f"xp.where(s.table > 0, {x}, {y})", f"xp.concatenate([{x}[3:], {y}[:3]])", f"(s.m @ {x} / N @ s.m)"),
            *[f"({x} - {total})" for total in self.totals],
        ]
        if not self.for_derivatives:
            options.append(f"{x}.astype(np.float32).astype(np.float64)")
        return self.rng.choice(options)

    def statement(self):
        kinds = [self.launch] * 7 + [self.update] * 4 + [self.temporary] * 4 + [self.member] * 2 + [self.matrix] * 2
        kinds += [self.block] * 2 * (self.depth < 4) + [self.host_step] * (not self.for_derivatives)
        self.rng.choice(kinds)()

    def launch(self):
        name = self.rng.choice(LAUNCHED)
        out = self.vector()
        ids = self.one(*["range(N)"] * 5, "range(1, N - 1)", "range(0, N, 2)", "range(4 + n % 2)")
        x, y = (self.one(self.view([out]), self.view([out]), self.expression(1), "s.table") for _ in range(2))
        if name in ("blend", "accumulate", "series") and self.rng.random() < 0.3:
            x = out
        arguments = {
            "blend": [out, x, y, self.number()],
            "accumulate": [out, x, self.number()],
            "smooth": [out, x, self.number()],
            **dict.fromkeys(["total", "clear_ends", "spread"], [out, x]),
            "lookup": [out, x, f"xp.cumsum(xp.where(s.table > xp.mean({out}) * 0, 3, {self.integer()})) % N"],
            "advance": ["s"],
            "fragile": [out, x, "n"],
        }.get(name, [out, x, self.integer()])
        if name == "pair":
            outs = ["s.p", "s.q"] if self.is_aligned and self.rng.random() < 0.5 else [out, self.vector([out])]
            arguments = [*outs, self.view(outs)]
        ids = "range(1, N - 1)" if name in ("smooth", "spread") else ids
        self.add(f"k.{name}({', '.join(arguments)}, ndrange={ids})")

    def update(self):
        out, x = self.vector(), self.one(self.view, self.expression, self.expression)
        if self.rng.random() < 0.2:
            x = self.vector()
            inside = f"{x}[1:-1] + 0.2 * ({x}[2:] - 2 * {x}[1:-1] + {x}[:-2]) * {self.number()}"
            return self.add(f"{out}[1:-1] = {inside}; {out}[0] = {out}[-2]; {out}[-1] = {out}[1]")
        to, of = self.one(*[("...", "...")] * 4, ("1:", ":-1"), (":-2", "2:"), ("::2", "::2"), (":1", "-2:-1"))
        source = x if of == "..." else f"{x}[{of}]"
        self.add(
            self.one(
                *[f"{out}[{to}] = {source}"] * 3,
                f"{out}[{to}] += 0.1 * {source}",
                f"{out}[{to}] -= {source}",
                f"{out}[{to}] *= {self.number()}",
                f"{out}[{to}] = {self.one('0', self.number, self.total)}",
                f"{out}[{self.integer()}] = {self.one(self.number, self.total)}",
                f"xp.sin({x}, out={out})",
            )
        )

    def temporary(self):
        like = self.vector()
        kind = self.one("expression", "expression", "expression", "zeros", "empty", "total", "number")
        if kind == "expression":
            self.define(self.vectors, self.expression())
        elif kind == "zeros":
            self.define(self.vectors, self.one(f"xp.zeros_like({like})", f"xp.full_like({like}, {self.number()})"))
        elif kind == "empty":
            x = self.view()
            name = self.define(self.vectors, f"xp.empty_like({like})")
            self.lines[-1] = self.lines[-1][:-1] + f"; k.rotate({name}, {x}, {self.integer()}, ndrange=range(N))\n"
        elif kind == "total":
            self.define(self.totals, self.total())
        else:
            self.define(self.floats, self.number())

    def member(self):
        a, b, c = self.rng.sample(["s.u", "s.v", "s.w"], 3)
        swaps = f"{a}, {b} = {b}, {a}", f"{a}, {b}, {c} = {b}, {c}, {a}"
        self.add(self.one(*swaps, f"{a} = {self.expression()}", "s.t += s.dt", "s.count += 60"))

    def matrix(self):
        self.add(
            self.one(
                f"s.m[...] = xp.tanh(s.m + {self.view()})",
                "s.m[...] -= xp.mean(s.m, axis=1, keepdims=True)",
                "s.m[0] = s.m[-2]; s.m[-1] = s.m[1]; s.m[:, 0] = s.m[:, -2]",
                f"new = s.m * {self.view()}; s.m[1, 1:-1] += (new[0, 1:-1] - new[1, 2:] + new[2, :-2]) / 8",
                "new = xp.zeros_like(s.m); new[1:, 1:] = s.m[:-1, :-1]; new[:2] += s.m[1:] ** 2; s.m = xp.tanh(new)",
                f"{self.vector()}[:3] = xp.max(xp.sin(s.m), axis=1) - xp.sum(s.m * {self.view()}, axis=1) / N",
                "s.m[:, :3] = s.m[:, 1:4].T",
                "new = xp.empty_like(s.m); k.diffuse(new, s.m, ndrange=new.shape); s.m = new",
                "k.diffuse(s.m, s.m * s.m, ndrange=s.m.shape)",
            )
        )

    def host_step(self):
        kind = self.one("peek", "peek", "halve", "reverse")
        if kind == "peek":
            name = self.define(self.floats, f"eager.peek({self.vector()}, {self.number()})")
            if self.rng.random() < 0.3:
                self.branches_on_data = True
                self.block(f"if {name} > 0.01:")
        elif kind == "halve":
            self.add(f"eager.halve({self.vector()})")
        else:
            self.define(self.vectors, f"eager.reverse({self.vector()}) * {self.vector()}")

    def block(self, head=None):
        heads = "if n % 2:", "if s.t < 1:", "for _ in range(2):", "for _ in range(1 + n % 2):"
        self.add(head := head or self.one(*heads))
        self.body()
        if head.startswith("if") and self.rng.random() < 0.5:
            self.add("else:")
            self.body()

    def body(self):
        outer = list(self.vectors), list(self.totals), list(self.floats)
        self.depth += 1
        for _ in range(self.rng.randint(1, 3)):
            self.statement()
        self.depth -= 1
        self.vectors, self.totals, self.floats = outer


def _root(name):
    return "s.p" if name == "s.q" else name
