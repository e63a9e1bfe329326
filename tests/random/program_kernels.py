"""The kernels that random programs launch, and what each means in NumPy."""

import numpy as np

import ka


@ka.kernel
def blend(out, x, y, a):
    i = ka.global_id()
    out[i] = 0.5 * np.sin(a * x[i]) + 0.5 * y[i]


@ka.kernel
def accumulate(out, x, a):
    i = ka.global_id()
    out[i] += 0.1 * a * x[i]


@ka.kernel
def pair(first, second, x):
    i = ka.global_id()
    first[i] = np.cos(x[i])
    second[i] = 0.5 * (second[i] + first[i] ** 2)


@ka.kernel
def some(out, x, n):
    i = ka.global_id()
    if (i + n) % 3 == 0:
        out[i] = x[i]


@ka.kernel
def series(out, x, n):
    i = ka.global_id()
    value = x[i]
    for _ in range(n):
        value = np.sin(value) + 0.1 * x[i]
    out[i] = value


@ka.kernel
def smooth(out, x, a):
    i = ka.global_id()
    out[i] = x[i] + 0.2 * a * (x[i - 1] - 2 * x[i] + x[i + 1])


@ka.kernel
def rotate(out, x, n):
    i = ka.global_id()
    out[i] = x[(i + n) % len(x)]


@ka.kernel
def scatter(out, x, n):
    i = ka.global_id()
    ka.atomic_add(out, (i * n) // 2 % 5, x[i] / len(x))


@ka.kernel
def total(out, x):
    out[0] += x[ka.global_id()] / len(x)


@ka.kernel
def advance(s):
    i = ka.global_id()
    s.v[i] = np.tanh(s.v[i] + s.t * s.u[i])


@ka.kernel
def diffuse(out, m):
    j, i = ka.global_id()
    rows, columns = m.shape
    out[j, i] = (m[j, i] + m[(j + 1) % rows, i] + m[j, (i - 1) % columns]) / 3


@ka.kernel
def fragile(out, x, n):
    i = ka.global_id()
    out[i] = x[i + (i == 3) * (n // 7) * len(x)]


@ka.kernel
def lookup(out, x, places):
    i = ka.global_id()
    out[i] = x[places[i]]


@ka.kernel
def clear_ends(out, x):
    i = ka.global_id()
    out[i] = 0.0
    if 0 < i < len(x) - 1:
        out[i] += x[i + 1] * x[i - 1]


@ka.kernel
def spread(out, x):
    i = ka.global_id()
    ka.atomic_add(out, i - 1, 0.25 * x[i])
    ka.atomic_add(out, i + 1, -0.25 * x[i])


KERNELS = {name: each for name, each in globals().items() if isinstance(each, ka.Kernel)}


class InNumPy:
    def blend(out, x, y, a, ndrange):
        out[ndrange] = (0.5 * np.sin(a * x) + 0.5 * y)[ndrange]

    def accumulate(out, x, a, ndrange):
        out[ndrange] += (0.1 * a * x)[ndrange]

    def pair(first, second, x, ndrange):
        first[ndrange] = np.cos(x[ndrange])
        second[ndrange] = (0.5 * (second + first**2))[ndrange]

    def some(out, x, n, ndrange):
        chosen = [i for i in ndrange if (i + n) % 3 == 0]
        out[chosen] = x[chosen]

    def series(out, x, n, ndrange):
        value = x
        for _ in range(n):
            value = np.sin(value) + 0.1 * x
        out[ndrange] = value[ndrange]

    def smooth(out, x, a, ndrange):
        out[ndrange] = (x + 0.2 * a * (np.roll(x, 1) - 2 * x + np.roll(x, -1)))[ndrange]

    def rotate(out, x, n, ndrange):
        out[ndrange] = np.roll(x, -n)[ndrange]

    def scatter(out, x, n, ndrange):
        np.add.at(out, np.array(ndrange) * n // 2 % 5, x[ndrange] / len(x))

    def total(out, x, ndrange):
        out[0] += np.sum(x[ndrange]) / len(x)

    def advance(s, ndrange):
        s.v[ndrange] = np.tanh(s.v + s.t * s.u)[ndrange]

    def diffuse(out, m, ndrange):
        out[...] = (m + np.roll(m, -1, 0) + np.roll(m, 1, 1)) / 3

    def lookup(out, x, places, ndrange):
        out[ndrange] = x[places[ndrange]]

    def clear_ends(out, x, ndrange):
        out[ndrange] = np.pad(x[2:] * x[:-2], 1)[ndrange]

    def spread(out, x, ndrange):
        out[:-2] += 0.25 * x[1:-1]
        out[2:] -= 0.25 * x[1:-1]

    def fragile(out, x, n, ndrange):
        ids = np.array(ndrange)
        out[ids] = x[ids + (ids == 3) * (n // 7) * len(x)]
