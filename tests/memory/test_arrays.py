import copy
import pickle
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ka

pytest.importorskip("hypothesis")
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

DTYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()


def assert_same(array, expected):
    assert_array_equal(array.numpy(), expected, strict=True)


@pytest.mark.parametrize("shape", [(), 0, 5, (2, 0, 3), (2, 3)], ids=str)
def test_allocation(ka_backend, shape):
    for dtype in DTYPES:
        assert_same(ka_backend.zeros(shape, dtype), np.zeros(shape, dtype))
        assert_same(ka_backend.ones(shape, dtype), np.ones(shape, dtype))
        assert_same(ka_backend.full(shape, 3, dtype), np.full(shape, 3, dtype))
    array, like = ka_backend.empty(shape), np.empty(shape)
    assert (array.shape, array.dtype, array.ndim, array.size) == (like.shape, like.dtype, like.ndim, like.size)
    assert array.backend is ka.get_backend(array) is ka_backend


def test_large_fills_keep_the_bits(ka_backend):
    for value in (-0.0, 2.5, 1 + 2j):
        assert ka_backend.full(70_000, value).numpy().tobytes() == np.full(70_000, value).tobytes()


def test_bad_allocations_leave_the_backend_usable(ka_backend):
    with pytest.raises(ka.BackendError, match="bytes"):
        ka_backend.empty((1 << 30, 1 << 30))
    with pytest.raises(ValueError, match="negative"):
        ka_backend.zeros((2, -1))
    with pytest.raises(TypeError, match="object"):
        ka_backend.zeros(2, object)
    with pytest.raises(OverflowError):
        ka_backend.full(2, 300, np.uint8)
    assert_same(ka_backend.ones(2), np.ones(2))


def test_asarray_shares_what_is_there_and_copies_the_rest(ka_backend):
    host = np.arange(6.0)
    array = ka_backend.asarray(host)
    assert type(array) is ka.Array and ka_backend.asarray(array) is array
    host[0] = 9
    assert array[0].item() == (9 if ka_backend.device.is_host else 0)
    for values in ([[1, 2], [3, 4]], 2.5, host[::-2], host.reshape(2, 3).T, np.broadcast_to(host, (2, 6))):
        assert_same(ka_backend.asarray(values), np.asarray(values))
    assert_same(ka_backend.asarray(host.astype(">f8")), host)
    assert_same(ka_backend.asarray(host.astype(object), float), host)
    assert_same(ka_backend.asarray(host, np.int32), host.astype(np.int32))
    assert_same(ka.backend("cpu").asarray(ka_backend.asarray(host)), host)


@settings(deadline=None, max_examples=150)
@given(st.data())
def test_views_are_numpys(data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
    parent = expected = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    array = ka.backend("cpu").asarray(parent)
    key = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    array, expected = array[key], np.asarray(expected[key])
    order = data.draw(st.permutations(range(expected.ndim)))
    array, expected = array.transpose(order), expected.transpose(order)
    assert_same(array, expected)
    factors = [n for n in range(1, expected.size + 1) if expected.size % n == 0] or [1]
    first = data.draw(st.sampled_from(factors))
    wanted = data.draw(st.sampled_from([(first, -1), (-1, first), (1, first, 1, -1), (-1,)]))
    assert_same(array.reshape(wanted), expected.reshape(wanted))
    assert np.shares_memory(array.reshape(wanted), parent) == np.shares_memory(expected.reshape(wanted), parent)


def test_changing_a_view_changes_the_parent(ka_backend):
    expected = np.arange(24.0).reshape(4, 6)
    array = ka_backend.asarray(expected.copy())
    for a in (array, expected):
        a[:, 2].fill(-1)
        a.T[1].fill(-2)
        a[::-1][0].fill(-3)
        a[1:, ::2] = [10, 20, 30]
        a[0, 0] = 7
        a[..., 5] = a[..., 0]
        a[1:] = a[:-1]
        a[:] = a[::-1, ::-1]
        a[:, :4] = a[:, :4].T
        a[None, 0] = np.ones((1, 1, 6), np.int32)
        assert a.strides == (48, 8)
    assert_same(array, expected)
    assert_same(array[::-1, 1::2], expected[::-1, 1::2])
    assert_same(array.T.copy(), expected.T)
    assert_same(array.T.ravel(), expected.T.ravel())
    assert_same(array.astype(np.float32), expected.astype(np.float32))


def test_a_copy_of_more_axes_than_a_range_has(ka_backend):
    expected = np.arange(512.0).reshape((2,) * 9)
    assert_same(ka_backend.asarray(expected).T.copy(), expected.T)


def test_one_element(ka_backend):
    array = ka_backend.asarray(np.array([1.5, 2.5, 0.0]))
    array[0], array[1] = array[1], array[0]
    assert [float(element) for element in array] == array.tolist() == [2.5, 1.5, 0.0]
    assert (int(array[0]), bool(array[-1]), complex(array[1:2]), array.item(1), len(array)) == (2, False, 1.5, 1.5, 3)
    assert f"{array[0]:.2f}" == "2.50" and [0, 1, 2][ka_backend.full((), 2)] == 2
    assert "2.5" in repr(array) and ka_backend.name in repr(array)


def test_bad_use_is_refused(ka_backend):
    array = ka_backend.zeros((2, 3))
    for key in (2, (0, -4), (0, 0, 0), 1.0, (..., ...)):
        with pytest.raises(IndexError):
            array[key]
    for action in (array.item, lambda: array.reshape(4), lambda: array.transpose(0, 0), lambda: array.fill([1, 2, 3])):
        with pytest.raises(ValueError):
            action()
    for source in (np.zeros(2), ka_backend.zeros((2, 2, 3))):
        with pytest.raises(ValueError, match="broadcast"):
            array[...] = source
    with pytest.raises(ValueError, match="read-only"):
        ka.backend("cpu").asarray(np.broadcast_to(1.0, 3)).fill(0)


def test_copies_and_pickles(ka_backend):
    array = ka_backend.asarray(np.arange(4))
    others = [pickle.loads(pickle.dumps(array, protocol)) for protocol in (2, 5)] + [copy.deepcopy(array)]
    array.fill(0)
    for other in others:
        assert other.backend is ka_backend
        other[0] = 9
        assert_same(other, np.array([9, 1, 2, 3]))


class ByInterface:
    def __init__(self, array):
        self.array, self.__array_interface__ = array, array.__array_interface__


class ByDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("exported", [ByInterface, ByDLPack])
def test_host_memory_is_shared_both_ways(exported):
    host = np.arange(6.0)[::2]
    array = ka.backend("cpu").asarray(exported(host))
    views = np.from_dlpack(array), np.asarray(array)
    array[1] = 7
    assert [view.tolist() for view in (host, *views)] == [[0, 7, 4]] * 3
    assert not np.shares_memory(np.array(array), host)


def test_dlpack_imports_are_writable_unless_the_producer_says_not():
    class Unversioned(ByDLPack):
        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    host, cpu = np.zeros(2), ka.backend("cpu")
    cpu.asarray(Unversioned(host)).fill(1)
    assert host.tolist() == [1, 1]
    immutable = type("Array", (Unversioned,), {"__module__": "jaxlib._jax"})
    with pytest.raises(ValueError, match="read-only"):
        cpu.asarray(immutable(host)).fill(2)
    with pytest.raises((ValueError, ka.LaunchError), match="read-?only"):
        cpu.asarray(ByDLPack(np.broadcast_to(host, 2))).fill(2)


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True, slots=True)
class Grid:
    cells: object
    spacing: float


def test_adapt_keeps_structure_and_overlap(ka_backend):
    host = np.arange(6.0)
    tree = {"grid": Grid(ka.offset(host, -1), 0.5), "pair": Pair(host[2:], None), "list": [host, len]}
    moved = ka.adapt(ka_backend.name, tree)
    assert (moved["grid"].spacing, moved["grid"].cells.origin, moved["list"][1]) == (0.5, (-1,), len)
    assert type(moved["pair"]) is Pair and moved["pair"].left.backend is ka_backend
    moved["pair"].left.fill(0)
    assert_same(moved["grid"].cells.array, np.array([0.0, 1, 0, 0, 0, 0]))
    assert_same(ka.adapt("cpu", moved)["list"][0], np.array([0.0, 1, 0, 0, 0, 0]))
    assert tree["grid"].cells.array is host
