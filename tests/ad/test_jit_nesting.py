"""ka.jit inside and outside derivatives. NumPy and finite differences give the expected values."""

import itertools
import math

import numpy as np
import pytest

import ka
from ka import ad
from ka import array as xp

N = 8
cpu = ka.backend("cpu")


@ka.kernel
def wave(y, x, a):
    i = ka.global_id()
    y[i] = a * math.sin(x[i]) * x[(i + 1) % len(x)]


def numpy_wave(x, a):
    return a * np.sin(x) * np.roll(x, -1)


def cost(x, a):
    y = xp.empty_like(x)
    wave(y, x, a * a, ndrange=N)
    wave(x, y, 0.5, ndrange=N)
    return xp.sum(x) * a


def numpy_cost(x, a):
    return numpy_wave(numpy_wave(x, a * a), 0.5).sum() * a


def counted(function):
    counter, reads = itertools.count(), itertools.count()

    def counting(*args):
        next(counter)
        return function(*args)

    return ka.jit(counting), lambda: next(counter) - next(reads)


def points(count=4):
    rng = np.random.default_rng(0)
    return [(rng.uniform(0.5, 1.5, N), float(rng.uniform(0.5, 1.5))) for _ in range(count)]


def slopes(f, x, h=1e-6):
    return np.array([(f(x + h * e) - f(x - h * e)) / (2 * h) for e in np.eye(len(x))])


def slope(f, a, h=1e-6):
    return (f(a + h) - f(a - h)) / (2 * h)


def check(found, expected, tolerance=1e-6):
    np.testing.assert_allclose(np.array(found), expected, rtol=tolerance, atol=tolerance / 10)


def nested(transform, function, is_inside):
    jitted, runs = counted(function if is_inside else transform(function))
    return transform(jitted) if is_inside else jitted, runs


either_order = pytest.mark.parametrize("is_inside", [False, True], ids=["jit(grad)", "grad(jit)"])


@either_order
@pytest.mark.parametrize("form", ["ka", "numpy"])
def test_value_and_gradients(quick_backend, is_inside, form):
    both, runs = nested(lambda f: ad.value_and_grad(f, (0, 1)), cost, is_inside)
    for x, a in points():
        value, (dx, da) = both(quick_backend.asarray(x, copy=True) if form == "ka" else x.copy(), a)
        assert type(dx) is (ka.Array if form == "ka" else np.ndarray) and type(da) is float
        check(value, numpy_cost(x, a))
        check(dx, slopes(lambda x, a=a: numpy_cost(x, a), x))
        check(da, slope(lambda a, x=x: numpy_cost(x, a), a))
    assert runs() == 2 or quick_backend.name == "debug"


@either_order
def test_forward_mode(is_inside):
    push, runs = nested(lambda f: lambda *args: ad.jvp(f, args[:2], args[2:])[1], cost, is_inside)
    for x, a in points():
        found = push(cpu.asarray(x, copy=True), a, cpu.asarray(x * x, copy=True), a + 1)
        check(found, slope(lambda t, x=x, a=a: numpy_cost(x + t * x * x, a + t * (a + 1)), 0.0))
    assert runs() == 2


@pytest.mark.parametrize("level", [0, 1, 2])
def test_second_order_with_the_jit_at_each_level(level):
    counts = []

    def at(n, function):
        if n == level:
            function, runs = counted(function)
            counts.append(runs)
        return function

    gradient = at(1, ad.grad(at(0, cost)))
    product = at(2, lambda x, v, a: ad.jvp(lambda x: gradient(x, a), (x,), (v,))[1])
    for x, a in points():
        expected = slope(lambda t, x=x, a=a: slopes(lambda x: numpy_cost(x, a), x + t / x, 1e-4), 0.0, 1e-4)
        check(product(cpu.asarray(x, copy=True), cpu.asarray(1 / x, copy=True), a), expected, 1e-4)
    assert counts[0]() == 2


@either_order
def test_a_pullback_serves_several_cotangents(is_inside):
    def twice(f):
        def pulled(x, a):
            pull = ad.vjp(f, x, a)[1]
            return pull(1.0)[0], pull(a)[0]

        return pulled

    pulled, runs = nested(twice, cost, is_inside)
    for x, a in points():
        check(pulled(cpu.asarray(x, copy=True), a), np.outer([1, a], slopes(lambda x, a=a: numpy_cost(x, a), x)))
    assert runs() == 2


class Model:
    def __init__(self, u, rate):
        self.u, self.new, self.rate, self.time = u, xp.zeros_like(u), rate, 0.0

    def step(self, dt):
        wave(self.new, self.u, self.rate * (1 + self.time), ndrange=N)
        self.new[0] = 1.0
        self.new[1:] += dt * self.u[:-1]
        self.u, self.new = self.new, self.u
        self.time += dt


def numpy_model(u, rate):
    for n in range(5):
        new = numpy_wave(u, rate * (1 + 0.1 * n))
        u = np.r_[1.0, new[1:] + 0.1 * u[:-1]]
    return u.sum()


@pytest.mark.parametrize("argnums", [(0,), (0, 1)])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_a_jitted_step_in_a_loop(quick_backend, argnums, is_checkpointed):
    step, runs = counted(Model.step)

    def simulate(u, rate):
        model = Model(u, rate)
        if is_checkpointed:
            ad.checkpointed(lambda model, n: step(model, 0.1), model, 5)
        for _ in range(0 if is_checkpointed else 5):
            step(model, 0.1)
        return xp.sum(model.u)

    for x, a in points(2):
        found = ad.grad(simulate, argnums)(quick_backend.asarray(x, copy=True), a)
        check(found[0], slopes(lambda x, a=a: numpy_model(x, a), x))
        check(found[1:], [slope(lambda a, x=x: numpy_model(x, a), a)][: len(argnums) - 1])
    assert runs() == 2 or quick_backend.name == "debug"


def test_a_jitted_call_is_one_entry(monkeypatch):
    from ka.ad.tracing import transformations

    lengths, run_backward = [], transformations.run_backward
    monkeypatch.setattr(transformations, "run_backward", lambda *a: lengths.append(len(a[0])) or run_backward(*a))
    gradient = ad.grad(ka.jit(cost))
    for _ in range(3):
        gradient(cpu.ones(N), 0.5)
    assert lengths[1:] == [1, 1]


@pytest.mark.parametrize("size", [N, 1000], ids=["on its tape", "when it is overwritten"])
def test_what_a_jitted_call_read_is_saved_before_it_changes(size):
    scaled = ka.jit(lambda x, w: xp.sum(x * w[::-1]))

    def f(x, w):
        total = 0.0
        for _ in range(3):
            total = total + scaled(x, w)
            w += 1
        return total

    w = np.arange(float(size))
    check(ad.grad(f)(cpu.ones(size), cpu.asarray(w, copy=True)), 3 * w[::-1] + 3)


@either_order
def test_stop_gradient_keeps_its_meaning(is_inside):
    def f(x, a):
        return xp.sum(x * ad.stop_gradient(x[::-1])) * a * ad.stop_gradient(a)

    gradient, runs = nested(lambda f: ad.grad(f, (0, 1)), f, is_inside)
    for x, a in points():
        dx, da = gradient(cpu.asarray(x, copy=True), a)
        check(dx, x[::-1] * a * a)
        check(da, x @ x[::-1] * a)
    assert runs() == 2


def doubled(x):
    return 2 * x


ad.custom_rule(doubled)(lambda x: (7.0,))


@either_order
def test_a_rule_keeps_its_meaning(is_inside):
    gradient, runs = nested(lambda f: ad.grad(f, (0, 1)), lambda x, a: xp.sum(doubled(x * x)) + doubled(a), is_inside)
    for x, a in points():
        dx, da = gradient(cpu.asarray(x, copy=True), a)
        check(dx, 14 * x)
        check(da, 7)
    assert runs() == 2


def test_losing_a_derivative_is_refused_as_without_jit():
    gradient = ad.grad(ka.jit(lambda a: xp.sum(cpu.ones(N) * math.sin(a))))
    for _ in range(3):
        with pytest.raises(ka.DifferentiationError, match="np.exp, not math.exp"):
            gradient(0.5)


def test_an_eager_function_under_a_derivative_runs_once_a_call():
    seen = []

    @ka.eager
    def squared(x):
        seen.append(x.shape)
        return x * x

    def f(x):
        x *= 2
        return xp.sum(squared(x))

    gradient = ad.grad(ka.jit(f))
    for x, _ in points():
        check(gradient(cpu.asarray(x, copy=True)), 8 * x)
    assert len(seen) == 4
    with pytest.raises(ka.DifferentiationError, match="ad.stop_gradient"):
        ka.jit(ad.grad(f))(cpu.ones(N))


def test_a_generator_under_a_derivative_draws_as_without_jit():
    jitted, plain = (xp.random.default_rng(1, backend=cpu) for _ in range(2))
    gradient = ad.grad(ka.jit(lambda x: xp.sum(x * jitted.random(N))))
    for _ in range(3):
        check(gradient(cpu.ones(N)), plain.random(N).numpy())


def test_many_recordings_under_a_derivative_warn():
    scaled = ka.jit(lambda x, t: xp.sum(x) * math.sin(t))
    with pytest.warns(UserWarning, match="32 times"):
        found = ad.grad(lambda x: sum(scaled(x, float(t)) for t in range(32)))(cpu.ones(N))
    check(found, np.full(N, np.sin(np.arange(32)).sum()))


def test_a_caught_fault_leaves_no_gradient():
    @ka.kernel
    def gather(y, x, index):
        y[ka.global_id()] = x[index[ka.global_id()]]

    step = ka.jit(lambda y, x, index: gather(y, x, index, ndrange=N))

    def f(x):
        y = xp.zeros_like(x)
        for shift in (0, 0, 1):
            try:
                step(y, x, xp.arange(shift, N + shift, backend=cpu))
            except IndexError:
                pass
        return xp.sum(y)

    with pytest.raises(ka.DifferentiationError, match="failed"):
        ad.grad(f)(cpu.ones(N))


@ka.kernel
def halve(y, x):
    i = ka.global_id()
    value = x[i]
    while value > 1:
        value = value * 0.5 + 0.01 * math.sin(value)
    y[i] = value


def numpy_halve(x):
    while (x > 1).any():
        x = np.where(x > 1, x * 0.5 + 0.01 * np.sin(x), x)
    return x.sum()


@either_order
def test_tapes_that_the_data_sizes(is_inside):
    def f(x):
        y = xp.empty_like(x)
        halve(y, x, ndrange=N)
        return xp.sum(y)

    gradient, runs = nested(ad.grad, f, is_inside)
    for n, (x, _) in enumerate(points()):
        check(gradient(cpu.asarray(x * 3**n, copy=True)), slopes(numpy_halve, x * 3**n))
    assert runs() == 2


def test_single_launches_inside_a_jitted_function():
    def f(x, a):
        y, dx, tangent = xp.empty_like(x), xp.zeros_like(x), xp.zeros_like(x)
        da = ad.reverse(wave, ad.Duplicated(y, xp.ones_like(x)), ad.Duplicated(x, dx), ad.Active(a), ndrange=N)[2]
        ad.forward(wave, ad.Duplicated(y, tangent), x, ad.Duplicated(a, 2 * a), ndrange=N)
        ad.augmented_forward(wave, ad.Duplicated(y, xp.ones_like(x)), ad.Duplicated(x, dx), a, ndrange=N).reverse()
        return dx, da, tangent

    jitted, runs = counted(f)
    for x, a in points():
        dx, da, tangent = jitted(cpu.asarray(x, copy=True), a)
        check(dx, 2 * slopes(lambda x, a=a: numpy_wave(x, a).sum(), x))
        check(da, numpy_wave(x, 1.0).sum())
        check(tangent, numpy_wave(x, 2 * a))
    assert runs() == 2


@either_order
def test_an_index_that_changes_needs_no_new_recording(is_inside):
    @ka.kernel
    def row(y, table, n):
        y[ka.global_id()] = table[n, ka.global_id()] ** 2

    def f(table, n):
        y = cpu.empty(N, np.float32)
        row(y, table, n, ndrange=N)
        return xp.sum(y)

    gradient, runs = nested(ad.grad, f, is_inside)
    for n in range(4):
        check(gradient(cpu.ones((4, N), np.float32), n), np.outer(np.arange(4) == n, np.full(N, 2)))
    assert runs() == 2


def test_the_torch_bridge():
    torch = pytest.importorskip("torch")
    jitted, runs = counted(cost)
    operation = ka.torch.function(jitted)
    for x, a in points():
        leaf = torch.tensor(x, requires_grad=True)
        operation(leaf, a).backward()
        check(leaf.grad.numpy(), slopes(lambda x, a=a: numpy_cost(x, a), x))
    assert runs() == 2
    for x, a in points():
        check(operation(torch.tensor(x), a).item(), numpy_cost(x, a))


def test_a_bridge_inside_a_jitted_function_is_refused():
    torch = pytest.importorskip("torch")
    operation = ka.torch.function(cost)
    with pytest.raises(ka.LaunchError, match="Put ka.jit inside"):
        ka.jit(lambda x: operation(x, 0.5))(torch.ones(N))


def test_jits_at_every_level_of_a_gradient_of_a_gradient():
    gradient = ka.jit(ad.grad(ka.jit(ka.jit(cost))))
    second = ad.grad(ka.jit(lambda x, a: xp.sum(gradient(x, a))))
    for both in second, ka.jit(second):
        for x, a in points(3):
            expected = slope(lambda t, x=x, a=a: slopes(lambda x: numpy_cost(x, a), x + t, 1e-4), 0.0, 1e-4)
            check(both(cpu.asarray(x, copy=True), a), expected, 1e-4)


def test_the_jax_bridge():
    jax = pytest.importorskip("jax")
    jitted, runs = counted(cost)
    operation = ka.jax.function(jitted, ())
    with jax.enable_x64():
        for x, _ in points(3):
            value, dx = jax.value_and_grad(operation)(jax.numpy.asarray(x), 0.7)
            check(value, numpy_cost(x, 0.7))
            check(dx, slopes(lambda x: numpy_cost(x, 0.7), x))
    assert runs() == 2
