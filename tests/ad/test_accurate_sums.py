"""Gradients with many shares, against sums made in float64."""

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.memory.backends import Backend
from ka_cpu.device import CpuDevice

F16, F32, C64 = np.float16, np.float32, np.complex64


class _WithoutFloat64(CpuDevice):
    def __init__(self):
        super().__init__()
        self.limits = self.limits._replace(has_float64=False)

    def cache_key(self):
        return f"{super().cache_key()} without float64"

    def compile(self, kernel):
        assert all(value.type.dtype != np.float64 for op in kernel.body.walk() for value in op.results)
        return super().compile(kernel)


@pytest.fixture(scope="module")
def without_float64():
    return Backend("without_float64", _WithoutFloat64())


def size_on(backend, large, small=300):
    """The debug backend interprets. Added in turn, 300 tenths are still off by 3e-6, and by 2% in float16."""
    return small if backend.name == "debug" else large


def assert_rounded_once(got, exact):
    got = np.asarray(got)
    np.testing.assert_allclose(got, np.broadcast_to(exact, got.shape), rtol=0.6 * np.finfo(got.dtype).eps)


def tenths(shape, dtype):
    return np.full(shape, 0.1, dtype)


def tenth(dtype):
    return float(np.real(dtype(0.1)))


def gradient_of_w(kernel, w, y, backend, *others, split=False, **options):
    """For `kernel(y, w, *others)`, with a tenth as each seed."""
    dw = ad.make_zero(w)
    args = ad.Duplicated(y, tenths(y.shape, y.dtype)), ad.Duplicated(w, dw), *others
    if split:
        ad.augmented_forward(kernel, *args, backend=backend, **options).reverse()
    else:
        ad.reverse(kernel, *args, backend=backend, **options)
    return dw


@ka.kernel
def first(y, w):
    y[ka.global_id()] = w[0]


@ka.kernel
def alternate(y, w):
    i = ka.global_id()
    y[i] = w[i % len(w)]


@ka.kernel
def blocks(y, w):
    i = ka.global_id()
    y[i] = w[i // (len(y) // len(w))]


@ka.kernel
def clamped(y, w):
    i = ka.global_id()
    y[i] = w[min(i, len(w) - 1)]


@ka.kernel
def look_up(y, w, index):
    i = ka.global_id()
    y[i] = w[index[i]]


@ka.kernel
def one_item(y, w):
    for k in range(len(y)):
        y[k] = w[0]


@ka.kernel
def one_item_wrapping(y, w):
    k = 0
    while k * k < len(y) ** 2:
        y[k] = w[k % 2]
        k += 1


@ka.kernel
def through_private(y, w):
    own = ka.private_array(2, w.dtype)
    for k in range(2):
        own[k] = w[k]
    for k in range(len(y)):
        y[k] = own[k % 2]


@ka.kernel
def through_tile(y, w):
    tile, me = ka.local_array(4, w.dtype), ka.local_id()
    tile[me] = w[me]
    ka.barrier()
    for k in range(me, len(y), 4):
        y[k] = tile[(k // 4 + me) % 4]


@ka.kernel
def columns(y, w, x):
    r, j = ka.global_id()
    y[r, j] = np.float32(x[r, j]) * np.float32(w[j])


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize(
    ("kernel", "cells", "items"),
    [(first, 1, None), (alternate, 2, None), (blocks, 2, None), (clamped, 1, None), (one_item, 1, 1),
     (one_item_wrapping, 2, 1), (through_private, 2, 1), (through_tile, 4, 4)],
    ids=lambda value: getattr(value, "__name__", None),
)  # fmt: skip
def test_a_cell_that_is_read_many_times(ka_backend, kernel, cells, items, dtype):
    n = size_on(ka_backend, 100_000)
    y, w = np.zeros(n * cells, dtype), np.ones(cells, dtype)
    dw = gradient_of_w(kernel, w, y, ka_backend, ndrange=items or len(y), workgroup=items)
    assert_rounded_once(dw, n * tenth(dtype))


@pytest.mark.parametrize("dtype", [F16, F32, C64])
def test_a_table_read_by_loaded_indices(ka_backend, dtype):
    n = size_on(ka_backend, 200_000, 600)
    index = np.random.default_rng(0).integers(0, 2, n) * 7
    dw = gradient_of_w(look_up, np.ones(9, dtype), np.zeros(n, dtype), ka_backend, index, ndrange=n, split=True)
    assert_rounded_once(dw, np.bincount(index, minlength=9) * tenth(dtype))


@pytest.mark.parametrize("dtype", [F16, C64])
def test_few_look_ups_in_a_large_table_take_little_memory(ka_backend, dtype, monkeypatch):
    @ka.kernel
    def rows(y, w, index):
        i, j = ka.global_id()
        y[i, j] = w[index[i], j]

    index = np.random.default_rng(0).integers(0, 300_000, 1200)
    index[::2] = 299_999
    w, dw = (ka_backend.ones((2, 300_000), dtype).T for _ in range(2))
    y, dy = (ka_backend.asarray(tenths((1200, 2), dtype)) for _ in range(2))
    sizes, allocate = [], ka_backend.device.allocate
    monkeypatch.setattr(ka_backend.device, "allocate", lambda nbytes: sizes.append(nbytes) or allocate(nbytes))
    ad.reverse(rows, ad.Duplicated(y, dy), ad.Duplicated(w, dw), index, ndrange=y.shape, backend=ka_backend)
    assert max(sizes) < dw.nbytes / 8
    assert_rounded_once(dw.numpy(), 1 + np.bincount(index)[:, None] * tenth(dtype))
    index[5] = 300_000
    with pytest.raises(ka.KernelIndexError, match=r"w\[index"):
        ad.reverse(rows, ad.Duplicated(y, dy), ad.Duplicated(w, dw), index, ndrange=y.shape, backend=ka_backend)
        ka_backend.synchronize()


def test_float16_storage_with_float32_arithmetic(ka_backend):
    shape = size_on(ka_backend, 8192), 3
    dw = gradient_of_w(columns, np.ones(3, F16), np.zeros(shape, F16), ka_backend, np.ones(shape, F16), ndrange=shape)
    assert_rounded_once(dw, shape[0] * tenth(F16))


def test_a_float16_stencil_is_rounded_once(ka_backend):
    @ka.kernel
    def three(y, w):
        i = ka.global_id()
        y[i] = w[i] + w[i + 1] + w[i + 2]

    seeds, dw = np.random.default_rng(0).random(60).astype(F16), np.ones(62, F16)
    args = ad.Duplicated(np.zeros(60, F16), seeds.copy()), ad.Duplicated(np.ones(62, F16), dw)
    ad.reverse(three, *args, ndrange=60, backend=ka_backend)
    assert dw.tolist() == (1 + np.convolve(seeds.astype(float), [1, 1, 1])).astype(F16).tolist()


@pytest.mark.parametrize("dtype", [F16, F32])
def test_views_that_repeat_cells(ka_backend, dtype):
    n = size_on(ka_backend, 50_000)
    w, dw = np.ones(3, dtype), np.ones(3, dtype)
    views = [np.lib.stride_tricks.as_strided(each[1:], (n,), (0,)) for each in (w, dw)]
    y = ad.Duplicated(np.zeros(n, dtype), tenths(n, dtype))
    ad.reverse(alternate, y, ad.Duplicated(*views), ndrange=n, backend=ka_backend)
    assert_rounded_once(dw, [1, 1 + n * tenth(dtype), 1])


@pytest.mark.parametrize("dtype", [F16, F32, C64])
def test_a_crowded_array_that_is_written_and_overlaps_another(ka_backend, dtype):
    @ka.kernel
    def spread(y, w, rest, between):
        w[1] = 2 * rest[1] + between[0]
        for k in range(len(y)):
            y[k] = rest[0]

    n = size_on(ka_backend, 20_000)
    whole, shadow = np.ones(6, dtype), np.zeros(6, dtype)
    views = [ad.Duplicated(whole[part], shadow[part]) for part in np.s_[0:4:2, 2::2, 1:2]]
    ad.reverse(spread, ad.Duplicated(np.zeros(n, dtype), tenths(n, dtype)), *views, ndrange=1, backend=ka_backend)
    assert_rounded_once(shadow, np.array([0, 1, 0, 0, 2, 0]) * n * tenth(dtype))


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_active_scalars(ka_backend, dtype, in_a_loop):
    @ka.kernel
    def fill(y, w):
        for k in range(ka.global_id(), len(y), ka.global_size()):
            y[k] = w

    n = size_on(ka_backend, 100_000)
    y = ad.Duplicated(np.zeros(n, dtype), tenths(n, dtype))
    _, dw = ad.reverse(fill, y, ad.Active(dtype(1)), ndrange=1 if in_a_loop else n, backend=ka_backend)
    assert_rounded_once(dtype(dw), n * tenth(dtype))


def test_batches(ka_backend):
    n = size_on(ka_backend, 20_000)
    seeds, dws = (tenths(n, F16), tenths(n, F16) * 2), (np.zeros(1, F16), np.zeros(1, F16))
    args = ad.BatchDuplicated(np.zeros(n, F16), seeds), ad.BatchDuplicated(np.ones(1, F16), dws)
    ad.reverse(first, *args, ndrange=n, backend=ka_backend)
    assert_rounded_once(np.concatenate(dws), np.array([1, 2]) * n * tenth(F16))


_USES = {
    "broadcast": lambda w, x: w * x,
    "broadcast_to": lambda w, x: xp.broadcast_to(w, x.shape) * x,
    "take": lambda w, x: xp.take(w, np.arange(x.size) % 4).reshape(x.shape) * x,
    "matmul": lambda w, x: x @ xp.stack([w, 0 * w], axis=1),
    "matvec": lambda w, x: x @ w,
}


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("use", _USES)
def test_array_operations(ka_backend, use, dtype):
    n = size_on(ka_backend, 100_000, 420)
    x = ka_backend.asarray(tenths((n, 4), dtype))
    dw = ad.grad(lambda w: _USES[use](w, x).sum())(ka_backend.ones(4, dtype))
    assert dw.dtype == dtype
    assert_rounded_once(dw.numpy(), n * tenth(dtype))


def test_five_million_rows(ka_backend):
    n = size_on(ka_backend, 5_000_000)
    x = ka_backend.full((n, 4), 0.1, F32)
    assert_rounded_once(ad.grad(lambda w: (w * x).sum())(ka_backend.ones(4, F32)).numpy(), n * tenth(F32))


def test_a_float16_product_over_4096_rows(ka_backend):
    n = size_on(ka_backend, 4096, 70)
    a = ka_backend.ones((n, 2), F16)
    assert (ad.grad(lambda b: (a @ b).sum())(ka_backend.ones((2, 2), F16)).numpy() == n).all()


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_broadcast_result(ka_backend, dtype):
    n = size_on(ka_backend, 100_000)
    _, pullback = ad.vjp(lambda w: xp.broadcast_to(w, (n, 2)), ka_backend.ones(2, dtype))
    assert_rounded_once(pullback(tenths((n, 2), dtype))[0].numpy(), n * tenth(dtype))


def test_a_float16_weight_in_many_launches(ka_backend):
    n, x = size_on(ka_backend, 1000, 100), ka_backend.full(2, 0.1, F16)

    def cost(w):
        total = w * 0
        for step in range(n):
            total = total + (w if step % 2 else w[::-1]) * x
        return total.sum()

    assert_rounded_once(ad.grad(cost)(ka_backend.ones(2, F16)).numpy(), n * tenth(F16))


def test_a_small_broadcast_in_many_launches(ka_backend):
    n, x = size_on(ka_backend, 600, 60), ka_backend.full((50, 2), 0.1, F32)

    def cost(w):
        total = x * 0
        for _ in range(n):
            total += w * x
        return total.sum()

    np.testing.assert_allclose(ad.grad(cost)(ka_backend.ones(2, F32)).numpy(), 50 * n * tenth(F32), rtol=1e-5)


def test_a_crowded_array_that_changes_between_launches(ka_backend):
    x = ka_backend.ones((100, 2), F32)

    def cost(w):
        total = 0
        for _ in range(3):
            total = total + (w * x).sum() + (w[0] * x).sum()
            w *= 2
        return total

    assert ad.grad(cost)(ka_backend.ones(2, F32)).numpy().tolist() == [2100, 700]


@pytest.mark.parametrize("dtype", [F16, F32])
def test_second_order(ka_backend, dtype):
    n = size_on(ka_backend, 50_000)
    x, zero = ka_backend.asarray(tenths((n, 2), dtype)), ka_backend.zeros(2, dtype)

    def cost(w):
        return (w * x * w).sum()

    assert_rounded_once(ad.hvp(cost, (zero,), (zero + 1,))[0].numpy(), 2 * n * tenth(dtype))
    assert_rounded_once(ad.grad(lambda w: ad.grad(cost)(w).sum())(zero).numpy(), 2 * n * tenth(dtype))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_device_without_float64(without_float64, dtype):
    for kernel, cells, items in [(first, 1, None), (one_item, 1, 1), (through_private, 2, 1), (through_tile, 4, 4)]:
        test_a_cell_that_is_read_many_times(without_float64, kernel, cells, items, dtype)
    test_a_crowded_array_that_is_written_and_overlaps_another(without_float64, dtype)
    test_active_scalars(without_float64, dtype, in_a_loop=False)
    test_array_operations(without_float64, "broadcast", dtype)


def test_millions_of_shares_and_infinite_ones_without_float64(without_float64):
    n = 5_000_000
    seeds, dw = tenths(2 * n, F32), np.zeros(2, F32)
    seeds[1] = np.inf
    args = ad.Duplicated(np.zeros(2 * n, F32), seeds), ad.Duplicated(np.ones(2, F32), dw)
    ad.reverse(alternate, *args, ndrange=2 * n, backend=without_float64)
    np.testing.assert_allclose(dw, [n * tenth(F32), np.inf], rtol=1e-6)


def weigh(w, x):
    return w * x


@pytest.mark.parametrize("dtype", [F16, F32])
def test_through_torch(dtype):
    torch = pytest.importorskip("torch")
    import ka.torch

    w = torch.from_numpy(np.ones(4, dtype)).requires_grad_()
    y = ka.torch.function(weigh)(w, torch.from_numpy(tenths((100_000, 4), dtype)))
    y.backward(torch.ones_like(y))
    assert_rounded_once(w.grad.numpy(), 100_000 * tenth(dtype))


def test_a_weight_that_the_members_of_a_torch_batch_share():
    torch = pytest.importorskip("torch")
    import ka.torch

    w = torch.ones(4, dtype=torch.float16, requires_grad=True)
    y = torch.vmap(ka.torch.function(weigh), (None, 1))(w, torch.from_numpy(tenths((4, 500), F16)))
    y.backward(torch.ones_like(y))
    assert_rounded_once(w.grad.numpy(), 500 * tenth(F16))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_through_jax(dtype):
    jax = pytest.importorskip("jax")
    import ka.jax

    x = jax.numpy.asarray(tenths((100_000, 4), dtype))
    weighed = ka.jax.function(weigh, out_shapes=lambda w, x: x)
    assert_rounded_once(jax.grad(lambda w: weighed(w, x).sum())(jax.numpy.ones(4, dtype)), 100_000 * tenth(dtype))


@ka.kernel
def first_item_reads(y, x):
    value = y[ka.global_id()]
    if ka.local_id() == 0:
        value *= x[ka.group_id()]
    y[ka.global_id()] = value


@ka.kernel
def one_item_reads_in_a_loop(y, x):
    for _ in range(1 if ka.global_id() == 0 else 0):
        if ka.global_id() == 0:
            y[0] = y[0] * x[0]


@pytest.mark.parametrize(("kernel", "expected"), [(first_item_reads, [3, 3]), (one_item_reads_in_a_loop, [3, 0])])
def test_items_that_skip_a_read_leave_its_share_alone(ka_backend, kernel, expected):
    y, dy, x, dx = ka_backend.full(128, 3.0), ka_backend.ones(128), ka_backend.ones(2), ka_backend.zeros(2)
    ad.reverse(kernel, ad.Duplicated(y, dy), ad.Duplicated(x, dx), ndrange=128, workgroup=64)
    assert dx.tolist() == expected
