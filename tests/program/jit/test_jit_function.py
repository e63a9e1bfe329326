"""What `ka.jit` takes and gives, and where that may be called."""

import copy
import functools
import inspect
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from jit_support import Model, axpy, counted, described, ramp

import ka
from ka import ad


class Stepper(Model):
    step = ka.jit(Model.step)

    def __call__(self, dt):
        Model.step(self, dt)

    @classmethod
    @ka.jit
    def name(cls):
        return cls.__name__


@ka.jit
def add(y, x, a=1.0):
    """Adds."""
    axpy(y, x, a, ndrange=8)


FORMS = {
    "method": lambda model: model.step,
    "bound": lambda model: ka.jit(Model.step.__get__(model)),
    "partial": lambda model: ka.jit(functools.partial(Model.step, model)),
    "object": ka.jit,
    "nested": lambda model: ka.jit(lambda dt: model.step(dt)),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_callable(form):
    model, expected = Stepper(), Stepper()
    step = FORMS[form](model)
    for dt in (0.5, 0.25, 1.0, 2.0):
        step(dt)
        expected(dt)
        assert described(model) == described(expected)


def test_it_looks_like_its_function():
    assert (add.__name__, add.__doc__, str(inspect.signature(add))) == ("add", "Adds.", "(y, x, a=1.0)")
    assert (Stepper.name(), Stepper().step.__name__) == ("Stepper", "step")
    with pytest.raises(TypeError, match="take a function"):
        ka.jit(3)


def test_it_pickles():
    assert pickle.loads(pickle.dumps(add)) is add is copy.deepcopy(add)
    assert pickle.loads(pickle.dumps(ka.jit(lambda x: x + 1)))(1) == 2
    step = pickle.loads(pickle.dumps(Stepper().step))
    step(0.5)
    assert step.__self__.time == 0.5


def test_a_gradient():
    def cost(x, scale):
        axpy(y := x.copy(), x, scale, ndrange=8)
        return ka.array.sum(y)

    jitted, count = counted(ad.value_and_grad(cost, argnums=(0, 1)))
    for n in range(4):
        value, (dx, dscale) = jitted(ramp(n), n + 0.5)
        assert (float(value), dx.tolist(), dscale) == ((28 + 8 * n) * (n + 1.5), [n + 1.5] * 8, 28 + 8 * n)
    assert count() == 2


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("KA_JIT", "0")
    jitted, count = counted(lambda x: float(x[1]))
    assert [jitted(ramp(n)) for n in range(4)] == [1, 2, 3, 4] and count() == 4


def test_inspect_lists_the_launches_and_changes_nothing():
    model = Stepper()
    for _ in range(4):
        before, u = described(model), model.u
        assert "axpy" in model.step.inspect(0.5)
        assert described(model) == before and model.u is u
        model.step(0.5)


def test_recursion():
    @ka.jit
    def repeat(y, x, times):
        if times:
            add(y, x)
            repeat(y, x, times - 1)

    y = ramp()
    for times in (3, 3, 3, 2):
        repeat(y, np.ones(8), times)
    assert float(y[0]) == 11


def test_inside_a_capture():
    y, x = ramp(), ramp(1)
    for _ in range(3):
        add(y, x)
    with y.backend.capture() as graph:
        add(y, x)
    assert float(y[0]) == 3
    graph.launch()
    assert float(y[0]) == 4


def test_threads_may_share_arguments():
    shared, barrier = {"x": np.ones(8), "a": 2.0}, threading.Barrier(4)
    jitted, count = counted(lambda y, shared: axpy(y, shared["x"], shared["a"], ndrange=8))

    def work(n):
        y = ramp(n)
        barrier.wait()
        for _ in range(20):
            jitted(y, shared)
        return float(y[0])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [40, 41, 42, 43]
    assert [type(value) for value in shared.values()] == [np.ndarray, float] and count() == 2


def test_tensors():
    torch = pytest.importorskip("torch")

    def step(y, x):
        add(y[:], x)
        y += x
        return y

    jitted, count = counted(step)
    for n in range(4):
        y = torch.zeros(8, dtype=torch.float64)
        assert jitted(y, torch.full_like(y, n)) is y and y[3] == 2 * n and (n < 2 or y._version)
    assert count() == 2
    for unseen in (torch.sin, lambda y: y * 2, lambda y: y.mul_(2), lambda y: y[1:]):
        with pytest.raises(ka.LaunchError, match=r"ka\.eager"):
            ka.jit(lambda y: unseen(y))(y)  # noqa: B023
