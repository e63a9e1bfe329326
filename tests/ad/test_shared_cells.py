"""Cells that several items, or several arguments, reach."""

import numpy as np
import pytest
from gradient_helpers import floats

import ka
from ka import ad


@ka.kernel
def atomic_product(y, x):
    while True:
        old = y[0]
        if ka.atomic_cas(y, 0, old, old * x[ka.global_id()]) == old:
            break


def test_an_atomic_made_of_compare_and_swap(ka_backend):
    x, dy = 1 + np.arange(1, 301) / 1e4, floats(0)
    y = ad.Duplicated(floats(1), dy)
    ad.forward(atomic_product, y, ad.Duplicated(x, x.copy()), ndrange=300, backend=ka_backend)
    assert dy[0] == pytest.approx(300 * x.prod())
    with pytest.raises(ka.DifferentiationError, match="(?s)several items.*atomic_cas"):
        ad.reverse(atomic_product, y, ad.Duplicated(x, 0 * x), ndrange=300, backend=ka_backend)


def test_a_swap_that_would_lose_a_tangent(ka_backend):
    @ka.kernel
    def both_load_first(y, x):
        old = y[0]
        ka.barrier()
        ka.atomic_cas(y, 0, old, old * x[ka.global_id()])

    arguments = ad.Duplicated(floats(3), floats(0)), ad.Duplicated(floats(1, 1), floats(1, 1))
    with pytest.raises(ka.DifferentiationError, match="not its value"):
        ad.forward(both_load_first, *arguments, ndrange=2, workgroup=2, backend=ka_backend)


def test_items_along_one_axis_that_store_the_same(ka_backend):
    @ka.kernel
    def double(y, x):
        y[ka.global_id(0)] = 2 * x[ka.global_id(0)]

    dx = floats(0, 0)
    arguments = ad.Duplicated(floats(0, 0), floats(1, 3)), ad.Duplicated(floats(1, 1), dx)
    ad.reverse(double, *arguments, ndrange=(2, 1 if ka_backend.name == "debug" else 40), backend=ka_backend)
    assert dx.tolist() == [2, 6]


@pytest.mark.parametrize("mode", [ad.forward, ad.reverse])
def test_scratch_that_is_read_as_another_dtype(mode):
    @ka.kernel
    def through(y, x, z, imaginary):
        z[0] = x[0] * 2j
        y[0] = imaginary[0]

    z = np.zeros(1, complex)
    with pytest.raises(ka.DifferentiationError, match="z and imaginary overlap but differ in dtype"):
        mode(through, ad.Duplicated(floats(0), floats(1)), ad.Duplicated(floats(1), floats(1)), z, z.imag, ndrange=1)


def test_shadows_that_overlap_see_each_others_stores(ka_backend):
    @ka.kernel
    def store_then_load(y, a, b, x):
        i = ka.global_id()
        a[i] = 2 * x[i]
        b[i] = 3 * x[i]
        y[i] = a[i]

    for mode in (ad.forward, ad.reverse):
        whole, shadow = ka_backend.zeros(5), ka_backend.zeros(5)
        dy, dx = ka_backend.ones(4), ka_backend.full(4, float(mode is ad.forward))
        a, b = (ad.Duplicated(whole[:n], shadow[:n]) for n in (4, 5))
        y, x = ad.Duplicated(ka_backend.zeros(4), dy), ad.Duplicated(ka_backend.ones(4), dx)
        mode(store_then_load, y, a, b, x, ndrange=4)
        assert (dy if mode is ad.forward else dx).tolist() == [3] * 4


def test_a_stencil_over_two_views_of_one_array(gathering_interpreter):
    @ka.kernel
    def two_stencils(y, a, b):
        i = ka.global_id()
        y[i] = a[i] + a[i + 1] + b[i] + b[i + 1]

    backend = gathering_interpreter
    x, dx = backend.ones(6), backend.zeros(6)
    y = ad.Duplicated(backend.zeros(4), backend.ones(4))
    ad.reverse(two_stencils, y, ad.Duplicated(x[:-1], dx[:-1]), ad.Duplicated(x[1:], dx[1:]), ndrange=4)
    assert dx.tolist() == [1, 3, 4, 4, 3, 1]


def test_a_stencil_beside_a_recurrence_in_its_output(gathering_interpreter):
    @ka.kernel
    def relax(y, x, c, n):
        i = ka.global_id()
        for _ in range(n):
            y[i, 1] = 0.5 * y[i, 1] + c[i]
        ka.atomic_add(y, (i, 0), x[i] + x[i + 1])

    backend = gathering_interpreter
    y = ad.Duplicated(backend.zeros((4, 2)), backend.ones((4, 2)))
    dx, dc = backend.zeros(5), backend.zeros(4)
    ad.reverse(relax, y, ad.Duplicated(backend.ones(5), dx), ad.Duplicated(backend.ones(4), dc), 3, ndrange=4)
    assert (dx.tolist(), dc.tolist()) == ([1, 2, 2, 2, 1], [1.75] * 4)


@ka.kernel
def read_by_an_owner(y, x):
    i = ka.global_id()
    if ka.local_id() == 0:
        y[i] = x[ka.group_id()] ** 2


@ka.kernel
def read_in_a_loop(y, x):
    i = ka.global_id()
    for _ in range(1 - i % 2):
        y[i] = x[i // 2] ** 2


@pytest.mark.parametrize("kernel", [read_by_an_owner, read_in_a_loop])
def test_a_share_of_zero_keeps_its_own_derivative(ka_backend, kernel):
    def total(x):
        y = ka_backend.zeros(4)
        kernel(y, x, ndrange=4, workgroup=2)
        return y.sum()

    (product,) = ad.hvp(total, (ka_backend.zeros(2),), (ka_backend.ones(2),))
    assert product.tolist() == [2, 2]
