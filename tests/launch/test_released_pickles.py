"""Pickles that the released commit a6096ea wrote must keep loading."""

import linecache
import pickle
import sys

import numpy as np
import pytest
from pickled_kernels import CELL, FOLDER, Line, double

import ka


@pytest.fixture(params=["protocol2", "protocol5"])
def loaded(request):
    return pickle.loads((FOLDER / f"{request.param}.pickle").read_bytes())


def test_values(loaded):
    assert loaded["backend"] is loaded["array"].backend is ka.backend("cpu")
    assert loaded["array"].tolist() == [[2, 1, 0], [5, 4, 3]] and loaded["array"].dtype == np.int16
    assert loaded["offset"].origin == (-1,) and loaded["offset"].array.tolist() == [0, 1, 2]
    assert type(loaded["static"]) is ka.Static and loaded["static"].value == (1, "a")


def test_plain_and_bound_kernels(loaded):
    y = np.ones(4)
    loaded["unnamed"](y, ndrange=2)
    loaded["bound"](y)
    assert y.tolist() == [3, 6, 2, 1]
    assert loaded["kernel"] is double and loaded["unnamed"].options.fastmath


def test_a_specialised_kernel_keeps_its_types(loaded):
    y, line = np.zeros(3), Line(3.0, np.arange(3.0))
    loaded["specialised"](y, line, ka.Static(7))
    assert y.tolist() == [7, 10, 13]
    for wrong in ((y.astype(np.float32), line, ka.Static(7)), (y, line, ka.Static(8))):
        with pytest.raises(ka.LaunchError, match="specialised"):
            loaded["specialised"](*wrong)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the pickle holds Python 3.11's bytecode")
def test_a_lambda(monkeypatch):
    monkeypatch.setitem(linecache.cache, "<cell>", CELL)
    pytest.importorskip("cloudpickle")
    y = np.ones(2)
    pickle.loads((FOLDER / "lambda.pickle").read_bytes())(y, ndrange=2)
    assert y.tolist() == [6, 6]
