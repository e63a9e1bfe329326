import functools
import time

import numpy as np
import pytest

import ka


@ka.kernel
def churn(out, steps):
    """Takes as long as it is told to, then stores ones."""
    value = np.uint32(ka.global_id() + 1)
    for _ in range(steps):
        value ^= value << 13
        value ^= value >> 17
        value ^= value << 5
    out[ka.global_id()] = value != 0  # xorshift never reaches zero


@ka.kernel
def double(y, x):
    y[ka.global_id()] = 2 * x[ka.global_id()]


@ka.kernel
def add(y, a):
    y[ka.global_id()] += a


@functools.cache
def _steps_a_second(backend):
    out, steps = backend.zeros(8), 1_000_000
    times = []
    for _ in range(4):
        began = time.perf_counter()
        churn(out, steps, ndrange=8)
        backend.synchronize()
        times.append(time.perf_counter() - began)
    return steps / min(times)


def steps_for(backend, seconds):
    return 10 if backend.device.is_host else int(seconds * _steps_a_second(backend))


def slowly_set_ones(out, **options):
    """Long enough for work that failed to wait for it to run first."""
    churn(out, steps_for(out.backend, 0.05), ndrange=out.size, **options)


@pytest.fixture
def backend(ka_backend):
    steps_for(ka_backend, 1)  # measuring the device waits for it, so it must not happen within a test
    yield ka_backend
    ka_backend.synchronize()


@pytest.fixture
def device(backend):
    return pytest.skip("its work has ended when the call returns") if backend.device.is_host else backend


def _named(request, name):
    chosen = [each.partition(":")[0] for each in request.config.getoption("ka_backend")]
    if chosen and name not in chosen:
        pytest.skip(f"--ka-backend leaves out {name}")
    try:
        found = ka.backend(name)
    except ka.BackendError as error:
        pytest.skip(f"no {name} backend: {error}")
    steps_for(found, 1)
    return found


@pytest.fixture
def cuda(request):
    return _named(request, "cuda")


@pytest.fixture
def opencl(request):
    return _named(request, "opencl")
