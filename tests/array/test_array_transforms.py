"""Transforms and library products: values against SciPy and NumPy, and derivatives against their matrices."""

from functools import partial

import numpy as np
import pytest
import scipy.fft
from array_cases import IS_LONG, is_thorough
from library_cases import close, rng, sample, with_float64

import ka
from ka import ad
from ka import array as xp
from ka.array import cosine, fourier
from ka.array.stockham import transform_rows
from ka.device import host_routines
from ka.launch.routines import _overload, call
from ka.memory.views import is_contiguous


@pytest.fixture
def device(ka_backend):
    return with_float64(ka_backend)


CASES = [
    ("fft", (3, 12), True, {}),
    ("ifft", (11, 2), True, {"axis": 0, "norm": "ortho"}),
    ("fft", (2, 1), True, {"norm": "forward"}),
    ("fftn", (2, 4, 3), True, {"s": (3, 6), "axes": (2, 1)}),
    ("ifftn", (2, 4, 3), True, {"axes": (1,)}),
    ("rfft", (2, 6), False, {}),
    ("rfft", (9, 2), False, {"axis": 0, "norm": "ortho"}),
    ("rfftn", (2, 3, 4), False, {}),
    ("rfftn", (2, 3, 4), False, {"axes": (2, 1), "norm": "forward"}),
    ("irfft", (2, 4), True, {}),
    ("irfft", (4, 2), True, {"n": 9, "axis": 0}),
    ("irfft", (2, 4), True, {"n": 1}),
    ("irfftn", (2, 3, 3), True, {"norm": "ortho"}),
    ("irfft2", (2, 4, 3), True, {}),
    ("irfft2", (3, 3), True, {"s": (3, 5), "norm": "forward"}),
    ("hfft", (2, 4), True, {}),
    ("ihfft", (2, 6), False, {}),
    *[
        (name, shape, False, {"axis": axis, "norm": norm})
        for name in ("dct", "idct", "dst", "idst")
        for shape, axis, norm in [((2, 6), 1, None), ((2, 3, 2), 1, "ortho"), ((1, 2), 0, "forward")]
    ],
    ("dct", (4, 2), True, {"axis": 0, "type": 3, "n": 3}),
]


def cases_for(device):
    """Without a library each case compiles kernels of its own."""
    has_library = device.device.is_host or device.device.has_routine("c2c")
    return CASES if has_library or IS_LONG else [("dct", (2, 4), False, {"norm": "ortho"})]


def check_values(device):
    for name, shape, is_complex, options in cases_for(device):
        x = sample(shape, is_complex)
        given = device.asarray(x, copy=True)
        close(getattr(xp.fft, name)(given, **options), getattr(scipy.fft, name)(x, **options))
        close(given, x, 0)


def test_transforms_agree_with_scipy(device):
    check_values(device)
    if cases_for(device) is not CASES:
        return
    x = sample((3, 71))
    close(xp.fft.rfft(device.asarray(x)[::-1, 1:]), scipy.fft.rfft(x[::-1, 1:]))
    close(xp.fft.rfft(device.asarray(x)[0, 1:]), scipy.fft.rfft(x[0, 1:]))
    close(xp.fft.fft(device.asarray(x[:, :16], np.float32)), scipy.fft.fft(x[:, :16].astype(np.float32)), 1e-6)
    close(xp.fft.irfft(device.zeros((0, 3), complex)), np.zeros((0, 4)))
    close(xp.fft.fftshift(xp.fft.fftfreq(5, 0.1, device=device)), np.fft.fftshift(np.fft.fftfreq(5, 0.1)))
    close(xp.fft.rfftfreq(2, device=device), np.fft.rfftfreq(2))


def test_transforms_that_are_large_enough_for_threads():
    x = sample((1, 450, 301), True)
    for name, given, options in [
        ("ifftn", x, {"norm": "ortho"}),
        ("fft", x, {"axis": 1}),
        ("rfftn", x.real, {"axes": (2, 1), "norm": "forward"}),
        ("irfft2", x, {}),
        ("dst", x.real, {}),
    ]:
        close(getattr(xp.fft, name)(given, **options), getattr(scipy.fft, name)(given, **options))


def test_the_transform_in_kernels_takes_any_length():
    for length in (24, 11, 35 if IS_LONG else 1):
        x = sample((2, length), True)
        close(transform_rows(ka.backend("cpu").asarray(x), True), np.fft.fft(x))
        close(transform_rows(ka.backend("cpu").asarray(x), False), np.fft.ifft(x, norm="forward"))


@pytest.mark.parametrize("names", [("c2c", "r2c", "c2r"), ()][: 1 + IS_LONG])
def test_the_ways_of_other_devices_on_the_cpu(monkeypatch, names):
    def checked_call(routine, inputs, *outputs):
        (x,), axes = inputs, list(routine.axes)
        assert is_contiguous(x) and not routine.power
        assert axes == list(range(x.ndim))[-len(axes) :] or (routine.name, axes) == ("c2c", list(range(len(axes))))
        results = call(routine, inputs, *outputs)
        if routine.name == "c2r":  # cuFFT is undefined unless the input is the spectrum of its result
            signal, spectrum = (ad.stop_gradient(each).numpy() for each in (results[0], x))
            close(scipy.fft.rfftn(signal, axes=axes, norm="forward"), spectrum)
        return results

    monkeypatch.setattr(fourier, "call", checked_call)
    monkeypatch.setattr(fourier, "_takes_any_layout", lambda x: False)
    for module in fourier, cosine:
        monkeypatch.setattr(module, "has_library", lambda backend, name: name in names)
    check_values(ka.backend("cpu"))
    if IS_LONG:
        test_derivatives_of_transforms_are_their_matrices(ka.backend("cpu"))


@pytest.mark.parametrize("missing", ["_extension", "_scipy"])
def test_a_host_transforms_without_scipy_or_its_extension(monkeypatch, missing):
    monkeypatch.setattr(host_routines, missing, lambda: None)
    _overload.cache_clear()
    check_values(ka.backend("cpu"))
    _overload.cache_clear()


def test_bad_transforms_are_refused(ka_backend):
    x = ka_backend.zeros(4, np.complex64)
    for error, words, work in [
        (ValueError, "at least one point", lambda: xp.fft.fft(x, n=0)),
        (ValueError, "at least one point", lambda: xp.fft.irfft(x[:1])),
        (ValueError, "norm must be", lambda: xp.fft.fft(x, norm="unit")),
        (ValueError, "2 lengths", lambda: xp.fft.fftn(x, s=(2, 2), axes=(0,))),
        (ValueError, "types 2 and 3", lambda: xp.fft.dct(x, type=1)),
        (TypeError, "real numbers", lambda: xp.fft.rfft(x)),
        (np.exceptions.AxisError, "out of bounds", lambda: xp.fft.fft(x, axis=1)),
    ]:
        with pytest.raises(error, match=words):
            work()


def test_derivatives_of_transforms_are_their_matrices(device):
    if not is_thorough(device):
        pytest.skip("its kernels' derivatives take seconds to compile")
    for name, shape, is_complex, options in cases_for(device):
        x, reference = sample(shape, is_complex), lambda x: getattr(scipy.fft, name)(x, **options)  # noqa: B023
        seed, units = sample(reference(x).shape, np.iscomplexobj(reference(x))), np.eye(x.size).reshape(-1, *shape)
        slopes = [
            np.reshape([(reference(unit * part) * seed).sum().real for unit in units], shape)
            for part in (1, 1j)[: 1 + is_complex]
        ]
        given, transform = device.asarray(x), lambda x: getattr(xp.fft, name)(x, **options)  # noqa: B023
        close(
            ad.vjp(transform, given)[1](device.asarray(seed))[0],
            slopes[0] - 1j * slopes[1] if is_complex else slopes[0],
        )
        close(ad.jvp(transform, [given], [given])[1], reference(x))


def test_a_jacobian_takes_a_transform_in_several_directions():
    close(ad.jacobian(xp.fft.dct)(ka.backend("cpu").asarray(sample(5))), scipy.fft.dct(np.eye(5), axis=0))


@pytest.fixture
def with_library(device):
    if not (device.device.is_host or device.device.has_routine("gemm")) or device.device.runs_python:
        pytest.skip("it has no libraries, or would be slow")
    return device


def test_large_products_take_any_layout_and_type(with_library):
    a, b, z = sample((2, 130, 110)), sample((2, 110, 120)), sample((110, 120), True)
    for product in [
        lambda a, b, z: a @ b,
        lambda a, b, z: a[0, 1:, 2:] @ b[1, 2:, 3:],
        lambda a, b, z: b[0].T @ a[1].T,
        lambda a, b, z: a[0] @ b,
        lambda a, b, z: a[::-1, ::-1] @ b[..., ::2],
        lambda a, b, z: a[0].T @ a[0],
        lambda a, b, z: a @ z,
    ]:
        close(product(*map(with_library.asarray, (a, b, z))), product(a, b, z))
    m, v = sample((1200, 1000)), sample((1200, 2))
    for product in (
        lambda m, v: m @ v[:1000, 1],
        lambda m, v: m.T @ v[:, 0],
        lambda m, v: v[:, 0] @ m,
        lambda m, v: v[:1000, 0] @ m.T,
    ):
        close(product(*map(with_library.asarray, (m, v))), product(m, v))
    single = [each.astype(np.float32) for each in (a, b)]
    close(xp.matmul(*map(with_library.asarray, single)), np.matmul(*single), 2e-6)  # too close for TF32


def test_derivatives_of_large_products(with_library):
    a, b, seed = (sample((100, 100), True) for _ in range(3))
    given = [with_library.asarray(each) for each in (a, b, seed)]
    for found, expected in zip(ad.vjp(xp.matmul, *given[:2])[1](given[2]), (seed @ b.T, a.T @ seed)):
        close(found, expected)
    close(ad.jvp(xp.matmul, given[:2], given[1:])[1], b @ b + a @ seed)


def test_an_unused_infinity_leaves_the_gradient_of_a_large_product_finite(with_library):
    a, b = sample((100, 100)), sample((100, 100))
    b[3, 0] = np.inf
    gradient = ad.grad(lambda a: xp.sum((a @ with_library.asarray(b))[:, 1:]))(with_library.asarray(a))
    close(gradient, np.broadcast_to(b[:, 1:].sum(1), a.shape))


def test_routines_in_jit_checkpoints_graphs_and_second_derivatives(with_library):
    device, n = with_library, 100
    x, v, mixing, damping = sample((n, n)), sample((n, n)), sample((n, n)) / n, rng.uniform(size=n // 2 + 1)
    matrix = scipy.fft.dct(np.eye(n), axis=0, norm="ortho") @ mixing
    on_device, filter_ = device.asarray(mixing, copy=True), device.asarray(damping, copy=True)

    def smoothed(x):
        return np.fft.irfft(np.fft.rfft(x) * damping)

    def step(x):
        x[...] = xp.fft.irfft(xp.fft.rfft(xp.fft.dct(on_device @ x, axis=0, norm="ortho")) * filter_)

    def loss(x):
        x = x.copy()
        step(x)
        step(x)
        return xp.sum(x * x)

    def checkpointed_loss(x):
        x = x.copy()
        ad.checkpointed(lambda x, _: step(x), x, 2)
        return xp.sum(x * x)

    def gradient(x):
        return 2 * matrix.T @ matrix.T @ smoothed(smoothed(smoothed(smoothed(matrix @ matrix @ x))))

    functions = [ad.grad(loss), ka.jit(ad.grad(loss)), ad.grad(ka.jit(loss)), ka.jit(ad.grad(checkpointed_loss))]
    for function in functions if IS_LONG else functions[:2]:
        for scale in range(1, 7):
            close(function(device.asarray(scale * x)), gradient(scale * x))
    close(ad.grad(checkpointed_loss)(device.asarray(x)), gradient(x))
    close(ad.jvp(ad.grad(loss), [device.asarray(x)], [device.asarray(v)])[1], gradient(v))
    if IS_LONG:
        close(ad.grad(lambda x: xp.sum(ad.grad(loss)(x) * device.asarray(v)))(device.asarray(x)), gradient(v))

    state = device.asarray(x, copy=True)
    with device.capture() as graph:
        step(state)
    graph.launch()
    graph.launch()
    close(state, smoothed(smoothed(matrix @ matrix @ x)))


@pytest.mark.parametrize("name", ["dct", "idct", "dst", "idst"])
def test_many_short_cosine_transforms_and_their_gradients(name, quick_backend):
    if quick_backend.name == "debug" or not quick_backend.limits.has_float64:
        pytest.skip("it needs a fast backend with float64")
    device, (x, weights) = quick_backend, np.random.default_rng(0).standard_normal((2, 33, 32, 64))
    for axis, norm in (0, None), (1, "ortho"), (2, "forward"), (2, "ortho"):
        ours, theirs = (partial(getattr(each, name), axis=axis, norm=norm) for each in (xp.fft, scipy.fft))
        value, pullback = ad.vjp(ours, device.asarray(x))
        np.testing.assert_allclose(value.numpy(), theirs(x), rtol=0, atol=1e-12)
        (gradient,) = pullback(device.asarray(weights))
        np.testing.assert_allclose(np.vdot(gradient.numpy(), x), np.vdot(weights, theirs(x)), rtol=1e-11)
        np.testing.assert_allclose(ours(device.asarray(x, np.float32)).numpy(), theirs(x), rtol=0, atol=1e-4)
