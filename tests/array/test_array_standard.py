"""What the Array API asks besides NumPy's results."""

import inspect

import numpy as np
import pytest

import ka
from ka import array as xp
from ka.memory.interop import dlpack


def test_the_namespace_describes_each_device(ka_backend):
    info = xp.__array_namespace_info__()
    with ka_backend:
        assert info.default_device() is ka_backend and ka_backend in info.devices()
        defaults = info.default_dtypes()
        assert defaults["integral"] == defaults["indexing"] == xp.asarray(1).dtype
    assert info.capabilities() == {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}
    assert list(info.dtypes(device=ka_backend, kind=("bool", "unsigned integer"))) == [
        "bool", "uint8", "uint16", "uint32", "uint64",
    ]  # fmt: skip
    assert defaults["real floating"] in info.dtypes(device=ka_backend, kind="real floating").values()
    with pytest.raises(ValueError, match="kind"):
        info.dtypes(kind="whole")


def test_dlpack_names_its_arguments():
    assert list(inspect.signature(ka.Array.__dlpack__).parameters) == [
        "self",
        "stream",
        "max_version",
        "dl_device",
        "copy",
    ]


def test_every_backend_exports_through_dlpack(ka_backend):
    x = ka_backend.asarray(np.arange(6, dtype="f4"))[2::2]
    layout = dlpack.read(x.__dlpack__(max_version=(1, 0)))
    assert (layout.shape, layout.strides, layout.dtype) == ((2,), (8,), np.float32)
    assert x.__dlpack_device__()[0] == {"cuda": 2, "opencl": 4}.get(ka_backend.name.partition(":")[0], 1)
    if ka_backend.name.startswith("opencl"):
        assert layout.address == x.to_pyopencl().base_data.int_ptr + 8
    assert xp.from_dlpack(x, device="cpu").tolist() == [2, 4]
