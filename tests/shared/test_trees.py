"""`ka.adapt` and `ad.make_zero` on ordinary objects."""

import logging
import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import ka
from ka import ad, trees

attrs = pytest.importorskip("attrs")


class Plain:
    def __init__(self, u, dt):
        self.u, self.dt = u, dt


class Slotted:
    __slots__ = ("dt", "u", "unset")
    __init__ = Plain.__init__


@attrs.frozen
class Frozen:
    u: object
    dt: float


class AttrDict(dict):
    def __init__(self, u, dt):
        super().__init__(u=u, dt=dt)
        self.__dict__ = self


class Tagged(list):
    __init__ = Plain.__init__


@dataclass
class Pair:
    u: object
    dt: float


@pytest.mark.parametrize("cls", [Plain, Slotted, Frozen, AttrDict, Tagged, SimpleNamespace])
def test_adapt_and_make_zero_copy_objects(ka_backend, cls):
    given = cls(u=np.arange(3.0), dt=0.5)
    moved = ka.adapt(ka_backend, [given])[0]
    zero = ad.make_zero(moved)
    assert type(moved) is type(zero) is cls and type(given.u) is np.ndarray
    assert (moved.u.numpy().tolist(), moved.dt) == ([0, 1, 2], 0.5)
    assert (zero.u.numpy().tolist(), zero.dt) == ([0, 0, 0], 0)


def test_cycles_and_shared_members_keep_their_shape_and_the_rest_is_left(ka_backend):
    grid = Pair(np.ones(2), 1.0)
    model = Plain([grid, grid], 2.0)
    model.loop = (model, {"again": model})
    others = threading.Lock(), logging.getLogger(), np.array([None]), np.ma.ones(2), Plain("a", 1)
    model.others = others
    for copy in (ka.adapt(ka_backend, model), ad.make_zero(model)):
        assert copy is not model and copy.loop[0] is copy and copy.loop[1]["again"] is copy
        assert copy.u[0] is copy.u[1] is not grid
        assert copy.others is others
    with pytest.raises(ka.LaunchError, match="dtype object"):
        ka.adapt(ka_backend, (np.array([None]),))


def test_containers_outside_objects_count_each_time_that_they_appear():
    pair = Pair(1.0, 2.0)
    assert trees.leaves([pair, pair]) == [1, 2, 1, 2]
    assert list(trees.named_leaves("m", Plain([pair, pair], 3.0))) == [("m.u[0].u", 1), ("m.u[0].dt", 2), ("m.dt", 3)]


def test_a_long_chain_needs_no_recursion():
    chain = None
    for _ in range(5000):
        chain = Plain(chain, 1.0)
    assert trees.leaves(ad.make_zero(chain)) == [None] + [0] * 5000


def test_library_dicts_keep_their_behaviour():
    ordered, counts = OrderedDict(a=1.0, b=2.0), defaultdict(list, a=1.0)
    ordered.move_to_end("a")
    ordered, counts = trees.map_leaves(lambda x: 2 * x, (ordered, counts))
    assert list(ordered.items()) == [("b", 4), ("a", 2)] and (counts["a"], counts["z"]) == (2, [])
