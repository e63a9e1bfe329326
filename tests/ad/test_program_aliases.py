"""Memory with two names, and memory that NumPy or torch can change: a derivative is right, or refused."""

import math
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp


@pytest.fixture
def backend(ka_backend, monkeypatch):
    monkeypatch.setenv("KA_BACKEND", ka_backend.name)
    return ka_backend


def in_each_mode(f, *args):
    yield lambda: ad.value_and_grad(f, tuple(range(len(args))))(*args)
    yield lambda: ad.vjp(f, *args)
    yield lambda: ad.jvp(f, args, ad.make_zero(args))


def assert_refused(calls, message):
    for call in calls:
        with pytest.raises(ka.DifferentiationError, match=message) as caught:
            call()
        assert caught.value.location.file == __file__


@ka.kernel
def add_signed(y, x, w):
    y[0] += x[0] * math.copysign(1, w[0].real)


@ka.kernel
def multiply(y, x, w):
    i = ka.global_id()
    y[i] = x[i] * w[i]


@pytest.mark.parametrize(("first", "dtype"), [(0.0, float), (math.nan, float), (0.0, np.float32), (0.0, complex)])
def test_an_input_that_changes_only_its_sign_bit(backend, first, dtype):
    def f(x):
        y, w = backend.zeros(1), np.full(1, first, dtype)
        add_signed(y, x, w, ndrange=1, backend=backend)
        np.negative(w, out=w)
        add_signed(y, x, w, ndrange=1, backend=backend)
        return y[0]

    assert ad.grad(f)(np.ones(1)).tolist() == [0]


def doubling(a, b):
    a *= 2
    return xp.sum(a * b)


@pytest.mark.parametrize("place", ["numpy", "device"])
def test_arguments_that_share_memory(backend, place):
    x = np.ones(4) if place == "numpy" else backend.ones(4)
    assert_refused(in_each_mode(doubling, x, x), r"copy of the differentiated args\[1\]")
    assert_refused(in_each_mode(doubling, x[:3], x[1:]), r"\.copy\(\)")
    assert_refused(in_each_mode(lambda p: doubling(p.u, p.v), SimpleNamespace(u=x, v=x[::-1])), r"args\[0\]\.v")
    assert_refused(in_each_mode(lambda a: doubling(a, x), x), "another name")
    assert_refused([lambda: ad.grad(doubling)(x, x), lambda: ad.grad(doubling)(x, b=x[::-1])], "another")

    def through_the_original(a):
        x[:1] = 5
        return xp.sum(a * a)

    for call in in_each_mode(through_the_original, x):
        x[:1] = 1
        assert_refused([call], "changed under another name")


def test_a_numpy_argument_that_is_read_unseen(backend):
    def f(a, b):
        a *= 2
        return xp.sum(a) * b[0]

    x = np.ones(1)
    assert_refused([lambda: ad.grad(f)(x, x)], "another argument has the same memory")


def test_sharing_that_changes_nothing_is_fine(backend):
    def reads_first(a, b):
        total = xp.sum(a * b * b)
        a *= 2
        return total + xp.sum(a)

    x = np.array([1.0, 2, 3, 4])
    assert [g.tolist() for g in ad.grad(reads_first, (0, 1))(x, x)] == [(x * x + 2).tolist(), (2 * x * x).tolist()]
    assert [g.tolist() for g in ad.grad(doubling, (0, 1))(x[::2], x[1::2])] == [[4, 8], [2, 6]]

    def reuses_the_original(a):
        total = xp.sum(a * a) / len(x)
        x[:] = 0
        return total

    assert ad.grad(reuses_the_original)(x).tolist() == [0.5, 1, 1.5, 2]


def aliased(kind, backend):
    """A ka.Array of four zeros, and another library's view of it."""
    if kind == "torch":
        torch = pytest.importorskip("torch")
        is_cuda = backend.name.startswith("cuda") and torch.cuda.is_available()
        alias = torch.zeros(4, dtype=torch.float64, device="cuda" if is_cuda else "cpu")
    elif kind == "exposed":
        array = backend.zeros(4)
        return array, array.numpy()
    else:
        alias = np.zeros(4) if kind == "numpy" else np.zeros((4, 2))[:, 1]
    return backend.asarray(alias), alias


KINDS = ["numpy", "column", "exposed", "torch"]


@pytest.mark.parametrize("kind", KINDS)
def test_differentiated_memory_that_changes_through_an_alias(backend, kind):
    y, alias = aliased(kind, backend)
    alias[0] = 1
    is_shared = bool(y[0] == 1)

    def f(x, change=True):
        y[...] = x * x
        y[::2] *= 3
        if change:
            alias[1] *= 2
        return xp.sum(y)

    x = np.arange(1.0, 5)
    assert ad.grad(f)(x, False).tolist() == [6, 4, 18, 8]
    assert float(ad.jvp(lambda x: f(x, False), (x,), (np.ones(4),))[1]) == 36
    if not is_shared:
        assert ad.grad(f)(x).tolist() == [6, 4, 18, 8]
        return

    def returned(x):
        y[...] = x
        alias[3] = -1
        return y

    assert_refused([*in_each_mode(f, x), *list(in_each_mode(returned, x))[1:]], "changed through NumPy")
    assert_refused([lambda: ad.hvp(f, (x,), (x,))], "copy=True")


def test_checkpoints_of_shared_state_and_neighbours_that_are_not_differentiated(backend):
    both = np.zeros((3, 2))
    u = backend.asarray(both[:, 0])

    def step(u, n):
        u *= u

    def f(x):
        u[...] = x
        both[:, 1] += 1
        return xp.sum(ad.checkpointed(step, u, 3, snapshots=2))

    np.testing.assert_allclose(ad.grad(f)(np.array([1.0, 2, 0.5])), 8 * np.array([1, 2, 0.5]) ** 7)


@pytest.mark.parametrize("kind", KINDS)
def test_inputs_that_change_before_the_backward_pass(backend, kind):
    w, alias = aliased(kind, backend)

    def f(x):
        y = backend.empty(4)
        multiply(y, x * x, w, ndrange=4)
        return y

    x, w[...] = np.ones(4), 3
    y, pullback = ad.vjp(f, x)
    dx = backend.zeros(4)
    tape = ad.augmented_forward(
        multiply, ad.Duplicated(y, backend.ones(4)), ad.Duplicated(backend.ones(4), dx), w, ndrange=4
    )
    backend.synchronize()
    alias[:], x[:] = 7, 9
    tape.reverse()
    assert pullback(np.ones(4))[0].tolist() == [6] * 4 and dx.tolist() == [3] * 4


def test_an_input_that_another_thread_hands_to_numpy(backend):
    def f(x):
        w = backend.full(2, 3.0)
        total = xp.sum(x * w)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(lambda: w.numpy().fill(7)).result()
        return total

    assert ad.grad(f)(np.ones(2)).tolist() == [3, 3]
