import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.testing import assert_array_equal

import ka
from ka.memory import overlap, staging
from ka.memory.interop.foreign import as_array

pytest.importorskip("hypothesis")
from hypothesis import given, settings
from hypothesis import strategies as st


@ka.kernel
def double(out, x):
    i = ka.global_id()
    out[i] = 2 * x[i]


@ka.kernel
def write_then_read(a, b, seen):
    i = ka.global_id()
    a[i] = 5
    seen[i] = b[i]


def unaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    array[:] = values
    return array


def field(values):
    records = np.zeros(len(values), [("tag", "u1"), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


FORMS = {
    "contiguous": np.copy,
    "reversed": lambda values: values[::-1].copy()[::-1],
    "column": lambda values: np.stack([values] * 3, 1)[:, 1],
    "unaligned": unaligned,
    "field": field,
    "swapped": lambda values: values.astype(values.dtype.newbyteorder()),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_numpy_arrays_of_any_layout(ka_backend, form):
    out, x = form(np.zeros(7)), form(np.arange(7.0))
    double(out, x, ndrange=7, backend=ka_backend)
    assert_array_equal(out, 2 * np.arange(7.0))
    seen = np.zeros(6)
    write_then_read(x[1:], x[1:][:6], seen, ndrange=6, backend=ka_backend)
    assert seen.tolist() == [5] * 6 and x.tolist() == [0] + [5] * 6
    write_then_read(out[:4], out, seen, ndrange=4, backend=ka_backend)
    assert out.tolist() == [5, 5, 5, 5, 8, 10, 12]


def test_broadcast_arrays_are_read_but_never_written(ka_backend):
    out, repeated = np.zeros(4), np.broadcast_to(3.0, 1 << 40)
    double(out, repeated, ndrange=4, backend=ka_backend)
    assert out.tolist() == [6] * 4
    with pytest.raises(ka.LaunchError, match="writes out, which is read-only"):
        double(repeated, out, ndrange=4, backend=ka_backend)
    with pytest.raises(ka.LaunchError, match=r"(?s)overlap each other.*out\[i\] = 2"):
        double(as_strided(out, (4,), (0,)), np.ones(4), ndrange=4, backend=ka_backend)
    assert out.tolist() == [6] * 4


def test_only_written_views_come_back(device):
    host = np.arange(10.0)
    arrays = [as_array(host[::2]), as_array(host)]
    staged = staging.Staged(arrays, device, device.device.default_stream)
    staged.arrays[1].fill(-1)
    host[1::2] = 7  # as another thread might, meanwhile
    staged.write_back([0])
    assert host.tolist() == [-1, 7] * 5


@st.composite
def views(draw, raw):
    dtype = np.dtype(draw(st.sampled_from(["u2", "u4"])))
    shape = draw(st.lists(st.integers(0, 3), max_size=2))
    strides = [dtype.itemsize * draw(st.integers(-4, 4)) for _ in shape]
    return np.ndarray(shape, dtype, raw, 64 + dtype.itemsize * draw(st.integers(0, 8)), strides)


def byte_list(array):
    starts = [array._address + int(np.dot(index, array.strides)) for index in np.ndindex(array.shape)]
    return [start + byte for start in starts for byte in range(array.itemsize)]


@settings(deadline=None)
@given(st.lists(views(np.arange(256, dtype=np.uint8)), min_size=2, max_size=2))
def test_overlap_is_exact_and_stand_ins_keep_it(ka_backend, pair):
    a, b = arrays = [as_array(view) for view in pair]
    shared = len(set(byte_list(a)) & set(byte_list(b)))
    assert overlap.find(arrays, [1]) == (((0, 1),) if shared else ()) and overlap.find(arrays, []) == ()
    assert overlap.overlaps_itself(a) == (len(set(byte_list(a))) < a.nbytes)
    stream = ka_backend.device.default_stream
    staged, mirrored = staging.Staged(arrays, ka_backend, stream).arrays, staging.mirror(arrays, ka_backend, stream)
    for stand_ins in (staged, mirrored):
        assert len(set(byte_list(stand_ins[0])) & set(byte_list(stand_ins[1]))) == shared
        assert len(set(byte_list(stand_ins[0]))) == len(set(byte_list(a)))
    for view, copied, zeroed in zip(pair, staged, mirrored):
        assert_array_equal(copied.numpy(), view, strict=True)
        assert_array_equal(zeroed.numpy(), np.zeros_like(view), strict=True)


def test_sliding_windows_are_not_expanded(device):
    windows = sliding_window_view(np.arange(2000.0), 1000)
    (staged,) = staging.Staged([as_array(windows)], device, device.device.default_stream).arrays
    assert staged._allocation.nbytes < 20_000
    assert_array_equal(staged[-1].numpy(), windows[-1])


def test_arrays_of_other_devices_are_refused(device):
    there, here = device.zeros(4), np.zeros(4)
    for backend in (None, "cpu", "debug"):
        with pytest.raises(ka.LaunchError, match=f"out is on {device.name}"):
            double(there, here, ndrange=4, backend=backend)
    with pytest.raises(ka.LaunchError, match="x is on cpu"):
        double(there, ka.backend("cpu").zeros(4), ndrange=4, backend=device)
    double(there, here + 1, ndrange=4, stream=device.default_stream)
    assert there.tolist() == [2] * 4
    with pytest.raises(ka.LaunchError, match="stream"):
        double(here, here, ndrange=4, backend="cpu", stream=device.default_stream)
