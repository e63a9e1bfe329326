"""`ka.Array`s of records, against NumPy."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ka

FIELDS = [("id", "u1"), ("x", "f4", 3), ("tag", "S3"), ("inner", [("m", "f8")])]


def particles(align, n=6):
    made = np.zeros(n, np.dtype(FIELDS, align=align))
    made["id"], made["x"], made["tag"] = np.arange(n), np.arange(3 * n).reshape(n, 3), b"ab"
    made["inner"]["m"] = np.arange(n) / 2
    return made


def edit(a):
    a["x"][1:, 0] *= 2
    a["inner"]["m"] = a["x"][:, 2]
    a[1:] = a[:-1]
    a[0] = (9, (1, 2, 3), b"xyz", (4.0,))
    a[2]["id"] = 77
    a[[5, 3]] = a[[0, 2]]


@pytest.mark.parametrize("align", [True, False])
def test_views_and_assignments(quick_backend, align):
    expected = particles(align)
    a = quick_backend.asarray(expected, copy=True)
    assert (a.dtype, a.strides, a["x"].strides) == (expected.dtype, expected.strides, expected["x"].strides)
    edit(a)
    edit(expected)
    for copy in (a, a.copy(), pickle.loads(pickle.dumps(a)), ka.adapt(quick_backend, {"p": expected})["p"]):
        assert isinstance(copy, ka.Array) and copy.backend is quick_backend
        assert_array_equal(copy.numpy(), expected)
    assert_array_equal(a[::-2].copy().numpy(), expected[::-2])
    assert_array_equal(ka.array.concat([a, a[:2]]).numpy(), np.concatenate([expected, expected[:2]]))
    assert_array_equal(a["x"].numpy(), expected["x"])
    assert a[2]["inner"].item() == expected[2]["inner"].item()
    assert_array_equal(quick_backend.zeros((2, 3), a.dtype).numpy(), np.zeros((2, 3), a.dtype))


def test_conversions_pair_fields_by_position(quick_backend):
    given = np.array([(1, 2.5), (3, 4.5)], [("a", ">i2"), ("b", ">f4")])
    wanted = np.dtype([("u", "f4"), ("v", "f4", 2)])
    assert_array_equal(quick_backend.asarray(given).astype(wanted).numpy(), given.astype(wanted))
    assert_array_equal(quick_backend.full(3, 2, wanted).numpy(), np.full(3, 2, wanted))


def test_a_view_of_some_fields_leaves_the_others():
    whole = particles(True)
    expected, cpu = whole.copy(), ka.backend("cpu")
    cpu.asarray(whole[["id", "inner"]])[...] = cpu.zeros(6, whole[["id", "inner"]].dtype)
    expected["id"] = expected["inner"] = 0
    assert_array_equal(whole, expected)


def test_refusals():
    a = ka.backend("cpu").asarray(particles(True))
    with pytest.raises(TypeError, match="records without objects"):
        ka.backend("cpu").zeros(2, [("thing", "O")])
    with pytest.raises(TypeError, match=r"\.numpy\(\)\['tag'\]"):
        a["tag"]
    with pytest.raises(ValueError, match="no field 'y'"):
        a["y"]
    with pytest.raises(TypeError, match="Choose one of their fields"):
        a["id"] = a
