"""Long runs of like stores become loops only where nothing can tell."""

import numpy as np

import ka

N = 300


def shuffled(out, x, k):
    a, b, c = np.empty(N), np.empty(N), np.empty(N)
    for n in range(N):
        a[n], c[n] = x[n], -x[n]
    old = [a[n] for n in ka.unroll(range(N))]
    for n in ka.unroll(range(N)):
        b[n] = old[n]
    a[k] = b[k + 1] = 7
    for n in ka.unroll(range(N)):
        c[n] += old[n] if n % 2 else 0.0  # these must not see the 7
    a[k + 2] = c[k]
    for n in ka.unroll(range(N)):
        c[n] += b[n]
        b[n] = 0
    b[k] = 1
    for n in ka.unroll(range(N)):
        a[n] = old[n]
    for n in range(N):
        out[n] = a[n] + 1000 * b[n] + c[n] / 1024


def test_the_values_stay(interpreter):
    x, got, want = np.arange(N) + 1.0, np.zeros(N), np.zeros(N)
    ka.kernel(shuffled)(got, x, 5, ndrange=1, backend=interpreter)
    shuffled(want, x, 5)
    np.testing.assert_array_equal(got, want)


def test_a_large_inverse_is_short(interpreter):
    @ka.kernel
    def invert(a):
        a[...] = np.linalg.inv(a)

    assert invert.inspect(np.eye(20), stage="source", ndrange=1, backend=interpreter).count("\n") < 400
