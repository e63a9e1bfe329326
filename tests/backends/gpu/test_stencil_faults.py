"""A gathered adjoint repeats its neighbours' loads. Their faults must read as the plain launch's do."""

import numpy as np
import pytest

import ka
from ka import ad


@ka.kernel
def ahead(y, x):
    i = ka.global_id()
    a = x[i + 2]
    b = x[i]
    y[i] = a * b * x[i - 1]


@ka.kernel
def behind(y, x):
    i = ka.global_id()
    a = x[i + 1]
    b = x[i - 2]
    y[i] = a * b * x[i]


@ka.kernel
def linear(y, x):
    i = ka.global_id()
    a = x[i + 1] + x[i - 1]
    y[i] = a - 2 * x[i]


@ka.kernel
def plane(y, x):
    j, i = ka.global_id()
    a = x[j, i - 1]
    b = x[j + 1, i]
    y[j, i] = a * b * x[j, i]


def fault_of(backend, launch):
    with pytest.raises(ka.KernelIndexError) as caught:
        launch()
        backend.synchronize()
    return str(caught.value).replace(".adjoint", "").split("\n")[:2]


@pytest.mark.parametrize(
    ("kernel", "outputs", "inputs", "ndrange"),
    [
        (ahead, 5, 5, range(1, 4)),
        (ahead, 300, 300, range(1, 299)),
        (behind, 5, 5, range(1, 4)),
        (linear, 3, 5, range(1, 4)),
        (linear, 5, 4, range(1, 4)),
        (plane, (4, 2), (4, 2), (range(4), range(1, 2))),
    ],
)
def test_one_bad_item_is_named_with_its_line(ka_backend, kernel, outputs, inputs, ndrange):
    y, dy, x, dx = (ka_backend.asarray(np.ones(shape)) for shape in (outputs, outputs, inputs, inputs))
    plain = fault_of(ka_backend, lambda: kernel(y, x, ndrange=ndrange))
    pairs = ad.Duplicated(y, dy), ad.Duplicated(x, dx)
    assert fault_of(ka_backend, lambda: ad.reverse(kernel, *pairs, ndrange=ndrange)) == plain
