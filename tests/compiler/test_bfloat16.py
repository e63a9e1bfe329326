import math
import pickle
from fractions import Fraction

import numpy as np
import pytest

import ka
import ka.array as xp
from ka import ad
from ka.testing import check_gradients

bf16 = pytest.importorskip("ml_dtypes").bfloat16


def host(x):
    return np.asarray(x.numpy(), np.float64)


def nearest(number):
    """In exact arithmetic, with ties to even."""
    exact = Fraction(number)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** max(exponent - 7, -133)
    rounded = round(exact / step) * step
    return float(rounded) if abs(rounded) < 2**128 else np.inf * np.sign(float(number))


def test_conversions_round_once(ka_backend):
    @ka.kernel
    def convert(out, reals, wide, narrow, unsigned):
        i = ka.global_id()
        out[0, i] = reals[i]
        out[1, i] = ka.bfloat16(wide[i])
        out[2, i] = narrow[i]
        out[3, i] = unsigned[i]
        out[4, i] = np.float32(reals[i])

    ties = [m * 2.0**e for m in (1 + 2**-8, -1 - 3 * 2**-8, 2 - 2**-8) for e in (0, 127, -126)] + [3 * 2.0**-134]
    reals = np.array([tie * (1 + nudge) for tie in ties for nudge in (0, 2**-40, -(2**-40))] + [1e300, 1e-300])
    reals = reals if ka_backend.limits.has_float64 else reals[:-2].astype(np.float32)
    near = [(m << e) + nudge for e in (16, 22, 28, 40, 54) for m in (257, -259) for nudge in (0, 1, -1)]
    wide = np.resize(near, reals.size)
    narrow = np.resize(near[:12], reals.size).astype(np.int32)
    out = ka_backend.empty((5, reals.size), ka.bfloat16)
    convert(out, reals, wide, narrow, wide.astype(np.uint64), ndrange=reals.size, backend=ka_backend)
    with np.errstate(over="ignore"):
        singles = np.clip(reals.astype(np.float32), -np.finfo("f").max, np.finfo("f").max)
    rows = reals, wide, narrow, wide.astype(np.uint64), singles
    np.testing.assert_array_equal(host(out), [[nearest(x) for x in row.tolist()] for row in rows])


def test_the_kernel_language(ka_backend, capfd):
    @ka.kernel
    def mixed(out, totals, x, records, scale):
        i, tile, own = ka.global_id(), ka.local_array(8, ka.bfloat16), ka.private_array(2, x.dtype)
        tile[i] = own[1] = 0.1 + x[i] * scale
        ka.barrier()
        out[0, i] = tile[7 - i] - own[1]
        out[1, i] = 1 / 3 * math.sqrt(abs(x[i]))
        out[2, i] = x[i] * np.float16(0.1)
        out[3, i] = ka.group_sum(x[i])
        out[4, i] = (np.array([x[i], scale]) * records[i]["v"]).sum()
        out[5, i] = ka.bfloat16(np.float32(np.inf) * np.float32(i))
        out[6, i] = 0 <= ka.random_uniform(1, i, ka.bfloat16) < 1
        ka.atomic_add(totals, 0, scale)
        ka.atomic_max(totals, 1, x[i])
        if i == 0:
            print(x[1], scale)

    x, scale = np.arange(-2, 6).astype(bf16) / 4, bf16(1.5)
    records = np.zeros(8, [("tag", "u1"), ("v", bf16, 2)])
    records["v"] = 2
    out, totals = ka_backend.empty((7, 8), np.float32), ka_backend.zeros(2, bf16)
    mixed(out, totals, x, records, scale, ndrange=8, workgroup=8, backend=ka_backend)
    y = x * scale + bf16(0.1)
    rows = [y[::-1] - y, np.sqrt(abs(x)) * bf16(1 / 3), x.astype("f") * np.float16(0.1), [3] * 8, 2 * (x + scale)]
    rows.append([np.nan] + [np.inf] * 7)
    np.testing.assert_array_equal(host(out), [np.array(row, float) for row in [*rows, [1] * 8]])
    assert host(totals).tolist() == [12, 1.25]
    assert capfd.readouterr().out == "-0.25 1.5\n"


@ka.kernel
def scaled(y, x, w, a):
    i = ka.global_id()
    y[i] = x[i] * w[0] * a


def test_warm_and_jitted_launches_take_scalars(ka_backend):
    x, y, w = map(ka_backend.asarray, (np.arange(4).astype(bf16), np.empty(4, bf16), np.ones(1, bf16)))
    jitted = ka.jit(lambda a: scaled(y, x, w, a, ndrange=4))
    for n in range(-8, 8):
        scaled(y, x, w, bf16(n / 4), ndrange=4)
        assert host(y).tolist() == [i * n / 4 for i in range(4)]
        jitted(bf16(n))
        assert host(y).tolist() == [i * n for i in range(4)]


def test_gradients_are_summed_widely(ka_backend):
    def total(w, a):
        y = ka_backend.empty(1000, bf16)
        scaled(y, x, w, a, ndrange=1000)
        return xp.sum(y)

    x, w = ka_backend.asarray(np.ones(1000, bf16)), ka_backend.asarray(np.ones(1, bf16))
    dw, da = ad.grad(total, argnums=(0, 1))(w, bf16(1))
    assert (dw.dtype, host(dw)[0], float(da)) == (bf16, 1000, 1000)  # a sum in bfloat16 would stop at 256
    _, slope = ad.jvp(lambda w: total(w, bf16(1)), (w,), (w,))
    assert float(slope) == 1000


def test_arrays():
    values = np.array([[3, -1, 0.5], [2, 8, -4]], bf16)
    x, exact = xp.asarray(values), values.astype(float)
    results = [x @ x.T, xp.sort(x), xp.mean(x, axis=0), xp.cumsum(x, axis=1), x * 2.0, pickle.loads(pickle.dumps(x))]
    wanted = [exact @ exact.T, np.sort(exact), exact.mean(0), exact.cumsum(1), exact * 2, exact]
    for found, expected in zip(results, wanted):
        assert found.dtype == bf16
        np.testing.assert_array_equal(host(found), expected.astype(bf16).astype(float))
    assert xp.finfo(x).eps == 2**-7
    assert xp.isdtype(xp.bfloat16, "real floating") and not xp.isdtype(bf16, ("integral", np.float16))
    check_gradients(lambda x: xp.sum(x * x), x)


def test_tensors_share_memory():
    torch = pytest.importorskip("torch")
    x, y = torch.arange(4, dtype=torch.bfloat16), torch.empty(4, dtype=torch.bfloat16)
    scaled(y, x, x[2:], bf16(1), ndrange=4)
    assert y.tolist() == [0, 2, 4, 6]
    back = torch.from_dlpack(ka.backend("cpu").asarray(np.array([1.5, -3], bf16)))
    assert (back.dtype, back.tolist()) == (torch.bfloat16, [1.5, -3])


def test_a_backend_without_it_refuses(interpreter):
    device = type(interpreter.device)()
    device.takes_bfloat16 = False
    other = type(interpreter)("other", device)
    with pytest.raises(ka.LaunchError, match="has no bfloat16"):
        scaled(*[other.empty(4, bf16) for _ in range(3)], 1.0, ndrange=4)


def test_a_custom_rule_gives_the_gradient_on_the_host():
    def square(x):
        return x * x

    ad.custom_rule(square)(lambda x: (3 * x,))
    x = xp.asarray(np.array([1, 2], bf16))
    assert host(ad.grad(lambda x: xp.sum(square(x).astype(np.float32)))(x)).tolist() == [3, 6]


def test_bools_and_float16_convert(ka_backend):
    @ka.kernel
    def convert(out, x, halves):
        out[0], out[1], out[2], out[3] = x[0] < x[1], halves[0], x.max(0), x[1] * np.True_

    out = ka_backend.empty(4, bf16)
    convert(out, np.array([1, 3, 2], bf16), np.float16([1 + 3 * 2**-9]), ndrange=1, backend=ka_backend)
    assert host(out).tolist() == [1, 1 + 2**-7, 3, 3]
    assert host(out * np.True_).tolist() == host(out).tolist()


@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_a_kernel_sums_an_array_in_float32(backend):
    @ka.kernel
    def reduce(out, a):
        results = a.sum(), a.mean(), a @ a, np.linalg.norm(a), np.einsum("i->", a[:512]), np.clip(a[0], 0.0, 1.0)
        for n, result in enumerate(results):
            assert result.dtype == a.dtype
            out[n] = result

    reduce(out := np.zeros(6), np.full(1024, 1.5, bf16), ndrange=1, backend=backend)
    assert out.tolist() == [1536, 1.5, 2304, 48, 768, 1]


@pytest.mark.parametrize("dtype", [bf16, np.float16])
def test_halves_are_widened_on_the_host(dtype):
    ones = xp.ones(4096, dtype=dtype)
    total = xp.convolve(ones, ones, "valid")
    assert (total.dtype, host(total).tolist()) == (dtype, [4096])
    matrix = np.array([[0, -2], [3, 0]], dtype)
    for given in (matrix, xp.asarray(matrix)):
        rotation, _ = ka.polar(given)
        assert rotation.dtype == np.float32 and xp.allclose(rotation, np.array([[0, -1], [1, 0]]), atol=1e-6)
    assert ka.matrix_function(dtype, np.diag([1.0, 2.0])).tolist() == [[1, 0], [0, 2]]


def test_casts_are_those_of_float16():
    x = xp.ones(2, dtype=bf16)
    assert xp.add(x, 1, out=xp.empty(2, dtype=np.float16)).tolist() == [2, 2]
    with pytest.raises(TypeError, match="cannot be stored"):
        x += 1j
    assert host(ka.jit(lambda x: np.add(x, 0.5, dtype=bf16))(x)).tolist() == [1.5, 1.5]
