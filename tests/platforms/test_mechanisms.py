"""Each thing that differs between systems and Pythons, once. tools/platforms.py runs these on all of them."""

import gc
import math
import os
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from typing import TYPE_CHECKING

import llvmlite.binding as llvm
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ka
from ka import ad
from ka.device import openblas
from ka.launch.native import sites
from ka.machine import objects, system, toolchain
from ka.machine.image import LoadedImage
from ka_cpu.runtime import numba_pool
from ka_cpu.runtime.scheduler import scheduler

if TYPE_CHECKING:
    from numpy.typing import NDArray

CALLER = "declare i64 @{0}(i64)\ndefine i64 @f(i64 %x) {{\n%y = call i64 @{0}(i64 %x)\nret i64 %y\n}}"


@pytest.fixture
def cpu():
    return ka.backend("cpu")


def test_launches_are_warm_wherever_there_is_a_gil():
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert "global interpreter lock" in sites.why_off()
    else:
        assert sites.why_off() is None


def test_the_variable_chooses_the_loader():
    is_own = (sys.platform, system.ARCHITECTURE, os.environ.get("KA_LLVM_LOADER")) == ("linux", "x86_64", None)
    assert toolchain.build(CALLER.format("llabs"), ["f"]).is_linked == is_own


def test_code_in_reference_cycles_is_freed_while_other_threads_load():
    import ctypes

    image = toolchain.build(CALLER.format("llabs"), ["f"])

    def load_and_drop(number):
        cycle = [LoadedImage(image)]
        cycle.append(cycle)
        if number % 5 == 0:
            gc.collect(1)
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(cycle[0].addresses["f"])(-number)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load_and_drop, range(40))) == list(range(40))
    gc.collect()


def test_a_missing_function_is_refused():
    with pytest.raises(ka.BackendError, match="ka_absent"):
        LoadedImage(toolchain.build(CALLER.format("ka_absent"), ["f"]))


def test_the_imports_of_an_object_for_macos_include_those_that_llvm_adds():
    toolchain.build(CALLER.format("llabs"), ["f"])  # which starts LLVM
    text = CALLER.format("llabs") + "\ndefine double @g(double %x) {\n%y = frem double 1.5, %x\nret double %y\n}"
    machine = llvm.Target.from_triple(f"{system.ARCHITECTURE}-apple-darwin").create_target_machine(codemodel="default")
    assert sorted(objects.undefined_symbols(machine.emit_object(llvm.parse_assembly(text)))) == ["fmod", "llabs"]


UNARY = (math.gamma, math.lgamma, math.erf, math.erfc, math.tan, math.asinh, math.cbrt, math.exp, math.log, math.sin)
BINARY = (math.hypot, math.fmod, math.atan2, math.pow)


def test_functions_of_the_c_library(cpu):
    @ka.kernel
    def evaluate(cases):
        i = ka.global_id()
        for out, x in cases:
            for n, function in enumerate(UNARY):
                out[n, i] = function(x[i])
            for n, function in enumerate(BINARY):
                out[len(UNARY) + n, i] = function(x[i], x[0])

    x = np.linspace(2.25, 6.75, 19)
    cases = tuple((np.zeros((len(UNARY) + len(BINARY), len(x)), t), x.astype(t)) for t in (np.float64, np.float32))
    evaluate(cases, ndrange=len(x), backend=cpu)
    expected = [[f(a) for a in x] for f in UNARY] + [[f(a, x[0]) for a in x] for f in BINARY]
    for out, _ in cases:
        assert_allclose(out, expected, rtol=16 * np.finfo(out.dtype).eps, atol=np.finfo(out.dtype).tiny)


@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_constant_slices_and_rows_that_move_by_shuffles(backend):
    @ka.kernel
    def turn(out, halves, m, v):
        i = ka.global_id()
        out[i] = m[i][:, 0] * v[i][::-1] + m[i, 1:, :].sum()
        halves[i] = v[i, 1]

    m, v = np.random.default_rng(0).integers(-9, 9, (37, 3, 3)).astype(np.float32), np.arange(111, dtype=np.float32)
    out, halves, v = np.zeros((37, 3), np.float32), np.zeros(37, np.float16), v.reshape(37, 3)
    turn(out, halves, m, v, ndrange=37, backend=backend)
    assert_array_equal(out, m[:, :, 0] * v[:, ::-1] + m[:, 1:].sum((1, 2))[:, None])
    assert_array_equal(halves, v[:, 1])


@pytest.mark.skipif(not hasattr(math, "fma"), reason="math.fma is new in Python 3.13")
@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_fma_rounds_once_and_has_derivatives(backend):
    @ka.kernel
    def residual(out, x, y):
        i = ka.global_id()
        out[i] = math.fma(x[i], x[i], -y[i])

    x = np.linspace(1.1, 2.3, 19)
    out, dx, dy = np.zeros((3, 19))
    residual(out, x, x * x, ndrange=19, backend=backend)
    assert out.any() and out.tolist() == [float(Fraction(a) ** 2 - Fraction(a * a)) for a in x]
    pairs = (out, np.ones(19)), (x, dx), (x * x, dy)
    ad.reverse(residual, *[ad.Duplicated(*pair) for pair in pairs], ndrange=19, backend=backend)
    assert_array_equal([dx, dy], [2 * x, -np.ones(19)])


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
@pytest.mark.parametrize("backend", ["cpu", "debug"])
def test_annotations_may_name_what_only_type_checkers_import(backend):
    @ka.kernel
    def double(x: NDArray):
        def twice(a: NDArray) -> NDArray:
            return 2 * a

        x[ka.global_id()] = twice(x[ka.global_id()])

    double(x := np.arange(3.0), ndrange=3, backend=backend)
    assert x.tolist() == [0, 2, 4]


@pytest.mark.parametrize("find", [openblas.find, lambda: None], ids=["this BLAS", "another BLAS"])
def test_products_by_whichever_blas_numpy_has(cpu, monkeypatch, find):
    monkeypatch.setattr(openblas, "find", find)
    rows = 150 + (find() is None)  # so that the other case's routine is not used again
    a, b = np.random.default_rng(0).integers(-9, 9, (2, rows, 140)).astype(float)
    product = ka.jit(lambda a, b: a @ b.T)
    for _ in range(4):
        assert_array_equal(product(cpu.asarray(a), cpu.asarray(b)).numpy(), np.einsum("ik,jk", a, b))


@ka.kernel
def square_shifted(y, x):
    i = ka.global_id()
    y[i] = x[(i + 1) % len(x)] ** 2


def test_a_numba_with_another_pool_is_done_without(cpu, monkeypatch):
    monkeypatch.setattr(numba_pool, "_MODULE", "math")  # which has none of the pool's members
    monkeypatch.setattr(numba_pool, "thread_count", lambda: 3)
    with scheduler:
        scheduler.forget_threads()
        assert scheduler.request_threads(1.0)
    try:
        x, y = np.arange(1e6), np.zeros(10**6)
        square_shifted(y, x, ndrange=len(x), backend=cpu)
        assert_array_equal(y, np.roll(x, -1) ** 2)
    finally:
        scheduler.forget_threads()


def test_threads_that_start_together_share_kernels_gradients_and_jitted_functions(cpu):
    def loss(x):
        y = cpu.empty(x.shape, x.dtype)
        square_shifted(y, x, ndrange=len(x))
        return y.sum()

    gradient, together = ad.grad(loss), threading.Barrier(6)
    jitted = ka.jit(gradient)

    def work(number):
        together.wait()
        for trip in range(int(os.environ.get("KA_THREAD_TRIPS", 8))):
            x = np.arange(40.0 if number % 3 else 40_000.0) + number * trip
            square_shifted(y := np.zeros_like(x), x, ndrange=len(x), backend=cpu)
            assert_array_equal(y, np.roll(x, -1) ** 2)
            for function in (gradient, jitted):
                assert_array_equal(function(cpu.asarray(x)).numpy(), 2 * x)
            with pytest.raises(ka.KernelIndexError):
                square_shifted(y[:number], x, ndrange=number + 1, backend=cpu)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled()


def test_dlpack_with_any_numpy(cpu):
    class Consumer:
        def __init__(self, **request):
            self.request = request

        def __dlpack__(self, **_):
            return array.__dlpack__(max_version=(1, 0), **self.request)

    array = cpu.asarray(np.arange(4.0))
    shared, copied = np.from_dlpack(Consumer()), np.from_dlpack(Consumer(copy=True))
    array[0] = 7
    assert (shared[0], copied[0]) == (7, 0)
