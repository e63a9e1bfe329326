"""Errors and interrupts in the middle of a differentiated function."""

import gc
import sys

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp
from ka.device import recording


@pytest.fixture
def backend(ka_backend, monkeypatch):
    monkeypatch.setenv("KA_BACKEND", ka_backend.name)
    return ka_backend


@ka.kernel
def shifted_squares(y, x, shift):
    i = ka.global_id()
    y[i] = x[i + shift] ** 2


def attempt(y, x, shift):
    try:
        shifted_squares(y, x, shift, ndrange=len(y))
        y.backend.synchronize()
    except ka.KernelIndexError:
        return False
    return True


def falls_back(x):
    y = x.backend.zeros(3)
    assert not attempt(y, x, 1) and attempt(y, x, 0)
    return xp.sum(y)


def gives_up(x):
    y = x.backend.zeros(3)
    shifted_squares(y, x, 0, ndrange=3)
    assert not attempt(x.backend.zeros(3), x, 2)
    return xp.sum(y)


@pytest.mark.parametrize("f", [falls_back, gives_up])
def test_a_fault_that_the_function_caught_stays_caught(backend, f):
    x = np.array([1.0, 2, 3])
    assert ad.grad(f)(x).tolist() == [2, 4, 6]
    assert float(ad.jvp(f, (x,), (x,))[1]) == 28
    assert ad.hvp(f, (x,), (x,))[0].tolist() == [2, 4, 6]
    assert ad.grad(lambda x: xp.sum(ad.grad(f)(x)))(x).tolist() == [2, 2, 2]
    backend.synchronize()


def test_what_a_failed_launch_wrote_has_no_gradient(backend):
    def f(x):
        y = backend.zeros(3)
        attempt(y, x, 1)
        return xp.sum(y)

    with pytest.raises(ka.DifferentiationError, match="shifted_squares wrote in a launch that failed") as caught:
        ad.grad(f)(np.ones(3))
    assert "x[i + shift]" in caught.value.location.text


def test_ctrl_c_at_any_moment_closes_every_tracer():
    def identity(v):
        return v

    ad.custom_rule(identity)(lambda v: (1.0,))
    code, cpu = identity.__code__, ka.backend("cpu")

    def second_derivative():
        return ad.grad(ad.grad(lambda a: cpu.full((), identity(a) ** 3)))(2.0)

    def interrupt_after(count):
        def trace(frame, event, argument):
            nonlocal count
            if not frame.f_code.co_filename.endswith(("tracer.py", "custom_rules.py", "recording.py")):
                return None
            # A signal is handled at a call, or just after one.
            if event in ("call", "return") and (count := count - 1) < 0:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            second_derivative()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    assert second_derivative() == 12
    moment = 0
    while interrupt_after(moment):
        moment += 1
        gc.collect(0)
        assert (recording.watching, recording.thread.recorder) == ([], None), moment
        assert not recording.opened and identity.__code__ is code, moment
    assert moment > 100 and second_derivative() == 12
