"""Run with the `modest_opencl` plug-in. Programs in float32 work, and the rest is refused."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ka
from ka import ad


@ka.kernel
def spread(y, x, a):
    ka.atomic_add(y, ka.global_id() % 2, a[0] * x[ka.global_id()])


@pytest.mark.parametrize(("dtype", "message"), [(np.float64, "float64"), (np.int64, "64-bit atomics")])
def test_what_it_lacks_is_refused(dtype, message):
    with pytest.raises(ka.Error, match=message):
        spread(*np.ones((3, 4), dtype), ndrange=4, backend="opencl")


def test_gradients_with_shared_cells_and_scalars():
    backend, x = ka.backend("opencl"), np.linspace(0, 1, 5000, dtype=np.float32)

    def loss(x, a, scale):
        spread(y := backend.zeros(2, np.float32), x, a, ndrange=len(x))
        return (y * scale).mean() + 0.5 * ka.array.cumsum(x)[-1]

    gradient = ad.grad(loss, argnums=(0, 1, 2))
    for function in (gradient, *[ka.jit(gradient)] * 3):
        dx, da, dscale = function(backend.asarray(x), backend.full(1, 3, np.float32), 4.0)
        assert_allclose(dx.numpy(), 6.5, rtol=1e-5)
        assert_allclose([da.numpy()[0], float(dscale)], [2 * x.sum(), 1.5 * x.sum()], rtol=1e-4)
