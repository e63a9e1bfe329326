"""Random dtypes, and random kernels on records of them, against the same body on NumPy."""

import os
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from random_cases import module_of

import ka
from ka.fields import all_fields

COUNT = int(os.environ.get("KA_RANDOM_RECORDS", 2))
NUMBERS = ["i1", "u2", "i4", "i8", "f2", "f4", "f4", "f4", "f8", "f8"]
SHAPES = [(), (), (), (2,), (3,), (3,), (2, 2)]


def random_dtype(rng, align, depth=0):
    fields = []
    for name in "abcd"[: rng.randint(1 + (not depth), 4 - 2 * depth)]:
        if not depth and rng.random() < 0.2:
            fields.append((name, random_dtype(rng, align, 1), rng.choice([(), (2,)])))
        else:
            fields.append((name, rng.choice(NUMBERS), rng.choice(SHAPES)))
    return np.dtype(fields, align=align)


class RecordWriter:
    """Item `i` owns `p[i]` and `q[i]`, and reads any of `r`. Numbers stay small and whole, so all is exact."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, dtype

    def index(self, extent):
        return self.rng.choice([str(self.rng.randrange(extent))] * 3 + ["-1", f"i % {extent}"])

    def record(self, is_written):
        owned = ["p[i]", "p[i]", f"q[i, {self.index(2)}]", f"q[i][{self.index(2)}]", "one", "other"]
        return self.rng.choice(owned + ["r[i]", "r[::-1][i // 2]"] * (not is_written))

    def number(self, is_written=False):
        text, dtype = self.record(is_written), self.dtype
        while dtype.names:
            name = self.rng.choice(dtype.names)
            if text in ("p[i]", "r[i]") and self.rng.random() < 0.3:
                text = f"{text[0]}[{name!r}][i]"
            else:
                text += self.rng.choice([f"[{name!r}]", *[f".{name}"] * (dtype is self.dtype)])
            text += f"[{', '.join(map(self.index, dtype[name].shape))}]" if dtype[name].shape else ""
            dtype = dtype[name].base
        return text

    def value(self):
        return f"(int({self.number()}) * {self.rng.randint(1, 3)} + int({self.number()}) + i) % 11"

    def literal(self, dtype, shape=()):
        if shape:
            return f"[{', '.join(self.literal(dtype, shape[1:]) for _ in range(shape[0]))}]"
        if dtype.names:
            return f"({''.join(self.literal(dtype[name].base, dtype[name].shape) + ', ' for name in dtype.names)})"
        return self.rng.choice(["i % 5", "3", self.value()])

    def statement(self, depth):
        rng, name = self.rng, self.rng.choice(self.dtype.names)
        simple = [
            lambda: f"{self.number(True)} = {self.value()}",
            lambda: f"{self.number(True)} = {self.value()}",
            lambda: f"{self.number(True)} += {rng.randint(1, 2)}",
            lambda: f"{rng.choice(['p[i]', 'q[i, 0]', 'q[i]'])} = {self.record(False)}",
            lambda: f"{self.record(True)}[{name!r}] = {self.record(False)}[{name!r}]",
            lambda: f"p[i] = {self.literal(self.dtype)}",
            lambda: f"{rng.choice(['one', 'other'])} = {self.record(True)}",
            lambda: f"{rng.choice(['one', 'other'])} = {self.record(False)}.copy()",
            lambda: "one, other = other, one",
            lambda: f"p[i], q[i, 1] = q[i, 1]{rng.choice(['', '.copy()'])}, p[i]{rng.choice(['', '.copy()'])}",
            lambda: f"one = either({self.value()} > 5, {self.record(True)}, {self.record(True)})",
        ]
        if depth > 1 or rng.random() < 0.75:
            return [rng.choice(simple)()]
        head = rng.choice([f"if {self.value()} > 4:", "for _ in range(i % 3):", "for other in q[i]:"])
        return [head, *["    " + line for _ in range(rng.randint(1, 3)) for line in self.statement(depth + 1)]]

    def source(self):
        lines = ["one, other = p[i], q[i, 0]", *[line for _ in range(6) for line in self.statement(0)], "out[i] = one"]
        return (
            "def either(condition, a, b):\n    return a if condition else b\n\n\n"
            "def body(i, out, p, q, r):\n" + "".join(f"    {line}\n" for line in lines)
        )


def filled(dtype, shape, seed):
    made, rng = np.zeros(shape, dtype), np.random.default_rng(seed)
    for field in all_fields(dtype):
        part = made
        for name in field.path:
            part = part[name]
        part[...] = rng.integers(0, 11, part.shape)
    return made


def check(seed, backend):
    rng = random.Random(seed)
    dtype, n = random_dtype(rng, rng.random() < 0.5), rng.choice([5, 37])
    source = RecordWriter(rng, dtype).source()
    print(dtype, source, sep="\n")
    body = module_of(source).body
    expected = [filled(dtype, shape, k) for k, shape in enumerate([n, n, (n, 2), n])]
    arrays = [backend.asarray(each, copy=True) if seed % 2 else each.copy() for each in expected]
    for i in range(n):
        body(i, *[each.view(np.recarray) for each in expected])
    ka.kernel(lambda *given: body(ka.global_id(), *given))(*arrays, ndrange=n, backend=backend)
    for found, wanted in zip(arrays, expected):
        assert_array_equal(np.asarray(found), wanted)


@pytest.mark.parametrize("seed", range(COUNT))
def test_random_records(quick_backend, seed):
    check(seed, quick_backend)


@pytest.mark.parametrize("seed", range(COUNT, 4 * COUNT))
def test_random_records_on_the_debug_backend(seed):
    check(seed, ka.backend("debug"))
