"""Launches whose annotated arguments are ordinary objects."""

import threading
from functools import cached_property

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
