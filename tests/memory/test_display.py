import numpy as np
import pytest

import ka
from ka import ad
from ka.memory import transfers


def expected_repr(values, backend):
    text = np.array2string(values, separator=", ", prefix="ka.Array(")
    return f"ka.Array({text}, shape={values.shape}, dtype={values.dtype}, backend={backend.name!r})"


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300_000,), (7, 50_000), (70, 2, 2000)])
def test_values_are_shown_as_numpy_shows_them(ka_backend, shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    array = ka_backend.asarray(values)
    assert (repr(array), str(array)) == (expected_repr(values, ka_backend), str(values))


def test_only_the_corners_of_a_large_array_leave_the_device(ka_backend, monkeypatch):
    array, sizes, read = ka_backend.zeros((1000, 1000), np.float32), [], transfers.read
    monkeypatch.setattr(transfers, "read", lambda array: sizes.append(array.size) or read(array))
    assert "..." in repr(array)
    assert sum(sizes) == (array.size if ka_backend.device.is_host else 49)


def test_repr_has_no_values_while_work_is_recorded():
    cpu, seen = ka.backend("cpu"), []
    x = cpu.ones(2, np.float32)

    def double(x):
        seen.append(repr(x))
        return 2 * x

    jitted = ka.jit(double)
    assert [jitted(x).tolist() for _ in range(3)] == [[2, 2]] * 3
    with cpu.capture():
        seen.append(repr(x))
    assert set(seen) == {"ka.Array(<being recorded>, shape=(2,), dtype=float32, backend='cpu')"}


def test_repr_keeps_the_derivative(ka_backend):
    values, seen = np.arange(300_000, dtype=np.float32), []

    def first(x):
        seen.append(repr(x))
        return x[0]

    gradient = ad.grad(first)(ka_backend.asarray(values)).numpy()
    assert seen == [expected_repr(values, ka_backend)] and gradient[0] == gradient.sum() == 1
