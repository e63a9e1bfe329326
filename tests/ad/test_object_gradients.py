"""Launches whose annotated arguments are ordinary objects."""

import threading
import weakref
from collections import deque
from functools import cached_property, partial

import numpy as np
import pytest

import ka
from ka import ad


class Model:
    gravity = 10.0

    def __init__(self):
        self.x, self.y = np.array([1.0, 2.0]), np.zeros(2)
        self.a = self.b = self.unread = 3.0
        self.parts, self.count = [{"c": 0.5}], 2
        self.me, self.lock, self.names = self, threading.Lock(), np.array([None])

    @property
    def product(self):
        return self.a * self.me.b**2

    @cached_property
    def twice(self):
        return 2 * self.a

    @property
    def guarded(self):
        with self.lock:
            return self.b

    @property
    def computed(self):
        with self.lock:
            return 2 * self.b

    @ka.kernel
    def step(self):
        i = ka.global_id()
        self.y[i] = self.product * self.me.x[i] + self.parts[0]["c"] * self.gravity + self.twice + self.guarded

    def __call__(self, x):
        return self.a * x


def test_reverse_mode_gives_an_object_of_the_same_class(ka_backend):
    model = ka.adapt(ka_backend, Model())
    shadow = ad.make_zero(model)
    shadow.y.fill(1)
    (g,) = ad.reverse(Model.step, ad.Duplicated(model, shadow), ndrange=2)
    assert model.y.tolist() == [41, 68] and shadow.x.tolist() == [27, 27]
    assert type(g) is Model and g.me is g
    assert (g.a, g.b, g.parts, g.unread) == (9 * 3 + 4, 18 * 3 + 2, [{"c": 20}], 0)
    assert (g.x, g.count, g.lock, g.names) == (None,) * 4


def test_forward_mode_reads_tangents_from_the_shadow(ka_backend):
    model = ka.adapt(ka_backend, Model())
    shadow = ad.make_zero(model)
    shadow.b = 1.0
    ad.forward(Model.step, ad.Duplicated(model, shadow), ndrange=2)
    assert shadow.y.tolist() == [19, 37]
    del shadow.a
    with pytest.raises(ka.DifferentiationError, match="shadow of self has the members"):
        ad.forward(Model.step, ad.Duplicated(model, shadow), ndrange=2)


@pytest.mark.parametrize("bind", [lambda model: model, lambda model: model.__call__])
def test_active_callables(ka_backend, bind):
    @ka.kernel
    def apply(y, f):
        y[0] = f(5.0)

    _, g = ad.reverse(
        apply, ad.Duplicated(ka_backend.zeros(1), ka_backend.ones(1)), ad.Active(bind(Model())), ndrange=1
    )
    assert getattr(g, "__self__", g).a == 5


def test_a_value_that_python_computed_is_refused():
    @ka.kernel
    def copy(y, model):
        y[0] = model.computed

    y = ad.Duplicated(np.zeros(1), np.ones(1))
    with pytest.raises(ka.DifferentiationError, match=r"model\.computed is computed by Python"):
        ad.reverse(copy, y, ad.Active(Model()), ndrange=1)
    ad.reverse(copy, y, Model(), ndrange=1)
    assert y.value[0] == 6


class Flux:
    """Each of `ways` gives `speed * x`, by way of something that refers back to this object."""

    def __init__(self):
        self.speed, self.count = 2.0, 3
        proxy, ref = weakref.proxy(self), weakref.ref(self)
        self.ways = {
            "closure": lambda x: self.speed * x,
            "default": lambda x, *, owner=self: owner.speed * x,
            "partial": partial(Flux.flux, self),
            "partial of a method": partial(self.flux),
            "proxy": partial(Flux.flux, proxy),
            "ref": lambda x: ref().speed * x,
        }
        self.counted = lambda x: self.count * x
        self.method = self.flux

    def flux(self, x, factor=1.0):
        return factor * self.speed * x


@pytest.mark.parametrize("way", Flux().ways)
def test_a_function_that_refers_back_to_its_holder_follows_the_copy(way):
    model = Flux()
    gradient = ad.grad(lambda m: m.speed * m.ways[way](5.0))(model)
    assert gradient.speed == 20 and gradient.ways[way] is None
    assert model.ways[way](5.0) == 10


@pytest.mark.parametrize("way", [way for way in Flux().ways if way != "ref"])
def test_a_kernel_does_not_lose_a_derivative_through_a_reference_back(ka_backend, way):
    @ka.kernel
    def apply(y, m):
        y[0] = m.ways[way](m.speed)

    def cost(m):
        apply(y := ka_backend.zeros(1), m, ndrange=1)
        return y[0]

    with pytest.raises(ka.DifferentiationError, match="speed"):
        ad.grad(cost)(Flux())
    with pytest.raises(ka.DifferentiationError, match="'speed' in m"):
        ad.reverse(apply, ad.Duplicated(np.zeros(1), np.ones(1)), ad.Active(Flux()), ndrange=1)


def test_a_reference_back_may_read_what_has_no_derivative():
    @ka.kernel
    def apply(y, m):
        y[0] = m.counted(m.speed) + m.method(4.0)

    assert ad.reverse(apply, ad.Duplicated(np.zeros(1), np.ones(1)), ad.Active(Flux()), ndrange=1)[1].speed == 7


class Grid:
    def __init__(self):
        self.length, self.n, self.lock = 2.0, 3, threading.Lock()

    @property
    def even(self):
        return np.linspace(0, self.length, self.n)

    @property
    def x(self):
        return np.geomspace(1, self.length, self.n)  # which kernels lack

    cached = cached_property(x.fget)

    @property
    def scale(self):
        with self.lock:
            length = self.length
        return lambda x: length * x


def test_an_array_that_a_property_makes_is_differentiated():
    @ka.kernel
    def apply(y, grid):
        y[0] = grid.even[1]

    assert ad.reverse(apply, ad.Duplicated(np.zeros(1), np.ones(1)), ad.Active(Grid()), ndrange=1)[1].length == 0.5


@pytest.mark.parametrize("read", [lambda g: g.x[1], lambda g: g.cached[1], lambda g: g.scale(1.0)])
def test_what_python_computes_from_active_floats_is_refused(read):
    @ka.kernel
    def apply(y, grid):
        y[0] = read(grid)

    with pytest.raises(ka.DifferentiationError, match="computed by Python"):
        ad.reverse(apply, ad.Duplicated(np.zeros(1), np.ones(1)), ad.Active(Grid()), ndrange=1)


@pytest.mark.parametrize("collect", [set, frozenset, deque, dict.fromkeys, np.array])
def test_an_object_is_one_variable_in_whatever_collection_holds_it_too(collect):
    model = Grid()
    model.part = Grid()
    model.parts = collect([model.part])
    gradient = ad.grad(lambda m: sum(part.length**2 for part in m.parts) + m.part.length)(model)
    assert gradient.part.length == 5 and list(model.parts) == [model.part]
    model.part.table = np.ones(2)
    moved = ka.adapt(ka.backend("cpu"), model)
    assert list(moved.parts) == [moved.part] != [model.part]


def test_a_deque_of_time_levels_is_differentiated_and_left_as_it_was():
    def cost(m):
        m.levels.append(m.length * m.levels[-1])
        return sum(m.levels)

    model = Grid()
    model.levels = deque([1.0, 3.0], maxlen=2)
    gradient = ad.grad(cost)(model)
    assert (gradient.length, list(gradient.levels), list(model.levels)) == (3, [0, 3], [1, 3])


def test_a_bound_kernel_is_refused_with_the_way_to_write_it():
    with pytest.raises(ka.DifferentiationError, match=r"ad.reverse\(Model.step, ad.Duplicated"):
        ad.reverse(Model().step, ndrange=2)
