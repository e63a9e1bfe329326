"""Generators, and lists of arrays with a run-time index, against the same code in plain Python."""

import itertools
import operator

import numpy as np
import pytest
from language_harness import agree

import ka
from ka import ad


def divisors(n):
    for d in range(1, n + 1):
        if n % d == 0:
            yield d
        if d > 9:
            return


def hailstones(n):
    while True:
        yield n
        n = 3 * n + 1 if n % 2 else n // 2


def several(n):
    yield -1
    if n > 5:
        yield from divisors(n)
    for d in divisors(n):
        yield from (d, 2 * d)


def countdown(depth):
    if depth:
        yield depth
        yield from countdown(depth - 1)


def exits(n):
    total, last = 0, 0.5
    for d in several(n):
        if d == 2:
            continue
        if d == 7:
            break
        if total > 30:
            return -total, last
        total, last = total + d, d / 2
    else:
        total += 1000
    return total, last


def nested(n):
    seen = [0, 0]
    for a in divisors(n):
        for b in hailstones(a):
            seen[b % 2] += 1
            if b == 1:
                break
            if b == 22:
                return a, b, seen[0]
    return seen[0], seen[1], a if n else 0


def sees_the_loop(n):
    total = 0

    def until_full():
        while total < n:
            yield total + 1

    for step in until_full():
        total += step
    return total


def folds(n):
    return (
        sum(d * d for d in divisors(n) if d != 2),
        min(several(n)),
        max(divisors(n), default=-5),
        max(divisors(n), key=lambda d: d % 4, default=-5),
        any(d > 4 for d in divisors(n)),
        all(map(operator.mod, divisors(n), (2, 2, 3))),
        next(filter(lambda h: h % 4 == 0, hailstones(n + 1))),
        sum(d for m in range(2) for d in divisors(n + m)),
        6 in divisors(n),
    )


def paired(n):
    return (
        sum(k * d for k, d in enumerate(divisors(n), 1)),
        sum(k * h * w for k, h, w in zip(range(n), hailstones(n), (2, 3, 5, 7))),
        sum(itertools.chain(divisors(n), (n, 1))),
        *countdown(2),
        tuple(k * n for k in countdown(3))[1],
    )


def multiples(v, n):
    for d in divisors(n):
        yield d * v


def with_arrays(n):
    v = np.array([1, n])
    total, last = np.zeros(2, int), v
    for w in multiples(v, n):
        total += w - last
        last = w
    return (*total, *last, *sum(multiples(v, n + 1)))


def test_generators_mean_what_they_do_in_python():
    agree("cpu", [exits, nested, sees_the_loop, folds, paired, with_arrays], [0, 1, 4, 6, 7, 9, 12, 14, 30])


class Cells:
    def __init__(self, starts, members):
        self.starts, self.members = starts, members

    def near(self, cell):
        for other in range(max(cell - 1, 0), min(cell + 2, len(self.starts) - 1)):
            for k in range(self.starts[other], self.starts[other + 1]):
                yield self.members[k]


def pair_energy(i, x, cells):
    energy = 0.0
    for j in cells.near(i // 2):
        if j != i:
            energy += (x[i] - x[j]) ** 3 * x[j]
    return energy


@ka.kernel
def energies(out, x, cells):
    i = ka.global_id()
    out[i] = pair_energy(i, x, cells)


def test_neighbour_list_and_its_derivatives(ka_backend):
    cells, x = Cells(np.array([0, 2, 2, 5, 8]), np.arange(8)[::-1].copy()), np.linspace(0, 1, 8) ** 2
    held = Cells(ka_backend.asarray(cells.starts), ka_backend.asarray(cells.members))

    def loss(x):
        out = ka_backend.zeros(8, float)
        energies(out, x, held, ndrange=8)
        return ka.array.sum(out)

    def gradient(x):
        return np.array([sum(pair_energy(i, x + 1e-30j * e, cells) for i in range(8)).imag * 1e30 for e in np.eye(8)])

    first, second = ad.jvp(ad.grad(loss), (ka_backend.asarray(x),), (ka_backend.asarray(x),))
    np.testing.assert_allclose(first.numpy(), gradient(x), rtol=1e-12)
    np.testing.assert_allclose(second.numpy(), 3 * gradient(x), rtol=1e-12)  # the energy is of degree four


def twice(n):
    values = divisors(n)
    return sum(values) + sum(values)


def in_a_loop(n):
    values, total = divisors(n), 0
    for _ in range(n):
        total += next(values)
    return total


def receives(n):
    def echo():
        got = yield n
        yield got

    return sum(echo())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (twice, "only once"),
        (in_a_loop, "only once"),
        (receives, "gives no value"),
        (lambda n: len(list(divisors(n))), "decided at run time"),
        (lambda n: sum(a * b for a, b in zip(divisors(n), divisors(n))), "decided at run time"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ka.CompileError, match=message):
        agree("cpu", [function], [3])


@ka.kernel
def route(outs, counts, ins, which):
    i = ka.global_id()
    source = ins[which[i]]
    total = 0.0
    for k in range(len(source)):
        total += source[k] * source[-1]
    outs[which[i]][0] += total
    ka.atomic_add(counts[which[i] % 2], 0, source.shape[0])


def test_a_long_list_of_arrays_takes_a_run_time_index():
    ins = [np.arange(1.0, 2 + n % 3) + n for n in range(35)]
    outs, counts, which = [np.zeros(1) for _ in ins], (np.zeros(1, int), np.zeros(1, int)), np.arange(700) * 3 % 35
    route(outs, counts, ins, which, ndrange=700, backend="cpu")
    assert [out[0] for out in outs] == [20 * a.sum() * a[-1] for a in ins]
    assert [count[0] for count in counts] == [20 * sum(map(len, ins[n::2])) for n in (0, 1)]
    with pytest.raises(ka.KernelIndexError, match="35"):
        route(outs, counts, ins, which + 1, ndrange=700, backend="cpu")
        ka.backend("cpu").synchronize()


def test_gradient_through_a_list_of_arrays(ka_backend):
    @ka.kernel
    def squares(out, arrays, which):
        i = ka.global_id()
        out[i] = arrays[which[i]][i % 2] ** 2

    arrays, which = [np.array([n, n + 0.5]) for n in range(34)], np.array([33, 0, 33, 7])
    shadows = [np.zeros(2) for _ in arrays]
    given = ad.Duplicated(np.zeros(4), np.ones(4)), ad.Duplicated(arrays, shadows), which
    ad.reverse(squares, *given, ndrange=4, backend=ka_backend)
    expected = np.zeros((34, 2))
    expected[33, 0], expected[0, 1], expected[7, 1] = 132, 1, 15
    assert (shadows == expected).all()
