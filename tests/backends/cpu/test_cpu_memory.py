"""Allocation, bulk copies and constant tables."""

import numpy as np
import pytest

import ka
from ka.machine import toolchain
from ka.machine.image import Image
from ka_cpu.runtime.allocator import Allocator
from ka_cpu.runtime.scheduler import scheduler


def test_a_large_block_is_used_again_only_once_it_is_free():
    allocator = Allocator(spare_bytes=3 << 20)
    first, second = allocator.allocate(1 << 20), allocator.allocate(1 << 20)
    addresses = first.address, second.address
    assert abs(addresses[0] - addresses[1]) >= 1 << 20 and not any(address % 64 for address in addresses)
    del first
    assert allocator.allocate(1 << 20).address == addresses[0]
    blocks = [allocator.allocate(1 << 20) for _ in range(8)]
    del blocks
    assert len(allocator._spare) == 3


def test_a_view_keeps_its_block():
    cpu = ka.backend("cpu")
    view = cpu.ones(1 << 18).numpy()[::2]
    cpu.zeros(1 << 18)
    assert view.min() == 1


def test_an_allocation_that_cannot_fit_is_refused():
    with pytest.raises(ka.BackendError, match="cannot allocate"):
        ka.backend("cpu").device.allocate(1 << 60)


def test_bulk_copies_and_clears_at_odd_addresses():
    with scheduler:
        scheduler.request_threads(1.0)
    stream, n = ka.backend("cpu").device.default_stream, (3 << 20) + 3
    source, target = np.random.default_rng(0).integers(1, 255, n, np.uint8), np.full(n + 2, 255, np.uint8)
    stream.copy(None, target.ctypes.data + 1, None, source.ctypes.data, n)
    np.testing.assert_array_equal(target, np.pad(source, 1, constant_values=255))
    stream.clear(None, target.ctypes.data + 1, n)
    assert np.flatnonzero(target).tolist() == [0, n + 1]


SQUARES = tuple(n * n for n in range(100))


@ka.kernel
def look_up(out, where):
    i = ka.global_id()
    out[i] = SQUARES[where[i]]


def test_a_table_is_constant_data():
    where, out = np.arange(100)[::-1].copy(), np.zeros(100, int)
    look_up(out, where, ndrange=100, backend="cpu")
    np.testing.assert_array_equal(out, where**2)
    assert "constant [100 x" in look_up.inspect(out, where, stage="source", ndrange=100, backend="cpu")


def test_llvm_links_what_the_small_linker_cannot(monkeypatch, tmp_path):
    monkeypatch.setenv("KA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(toolchain, "link", lambda data, exports: Image(data, dict.fromkeys(exports, 0), (), False))

    @ka.kernel
    def remainder(x):
        x[ka.global_id()] = np.fmod(x[ka.global_id()], 2.5)

    x = np.arange(20.0)
    remainder(x, ndrange=20, backend="cpu")
    np.testing.assert_array_equal(x, np.arange(20.0) % 2.5)


def test_a_large_fill_keeps_the_sign_of_zero_and_its_neighbours():
    values = np.ones(600_001)
    array = ka.backend("cpu").asarray(values)
    array[1:-1] = -0.0
    assert np.signbit(values[1:-1]).all()
    array[1:-1] = 0
    assert values.tobytes() == np.pad(np.zeros(599_999), 1, constant_values=1).tobytes()
