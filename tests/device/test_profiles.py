import numpy as np
import pytest
import stream_support
from stream_support import add, churn, slowly_set_ones, steps_for

import ka
from ka import ad


def test_a_profile_counts_every_kind_of_launch(backend):
    @ka.kernel
    def cube(x):
        x[ka.global_id()] = x[ka.global_id()] ** 3

    x, dx = backend.ones(8), backend.ones(8)
    for _ in range(6):  # so that it would take the native path
        add(x, 0.0, ndrange=8)
    with backend.capture() as graph:
        add(x, 0.0, ndrange=8)
    with ka.profile() as outer:
        for _ in range(10):
            add(x, 0.0, ndrange=8)
        graph.launch()
        with ka.profile() as inner:
            cube(x, ndrange=8, stream=backend.stream())
        ad.reverse(cube, ad.Duplicated(x, dx), ndrange=8)
    add(x, 0.0, ndrange=8)
    rows = {row.kernel: row for row in outer.rows}
    assert {name: row.launches for name, row in rows.items()} == {"add": 11, "cube": 1, "cube.adjoint": 1}
    assert all(row.backend == backend.name and row.device_seconds > 0 for row in rows.values())
    assert rows["add"].compile_seconds == 0 < min(rows["cube"].compile_seconds, rows["cube.adjoint"].compile_seconds)
    assert [row.kernel for row in inner.rows] == ["cube"]
    header, *lines = str(outer).splitlines()
    assert header.startswith("kernel") and {line.split()[0] for line in lines} == set(rows)


def test_device_time_is_not_the_time_to_queue(device):
    x, stream = device.zeros(8), device.default_stream
    start = stream.record()
    with ka.profile() as profile:
        churn(x, steps_for(device, 0.2), ndrange=8)
    whole = stream.record().seconds_since(start)
    assert 0.02 < profile.rows[0].device_seconds <= whole * 1.001


def test_a_profiled_launch_keeps_its_order_and_its_fault(backend):
    x = backend.zeros(8)
    slowly_set_ones(x)
    with ka.profile():
        add(x, 1.0, ndrange=8)
        assert x.tolist() == [2] * 8
        with pytest.raises(ka.KernelIndexError):
            add(x, 1.0, ndrange=9)
            backend.synchronize()


@ka.kernel
def flip(x):
    tile = ka.local_array(64, np.float64)
    tile[ka.local_id()] = x[ka.global_id()]
    ka.barrier()
    x[ka.global_id()] = tile[63 - ka.local_id()]


def test_a_specialised_kernel_reports_its_resources(backend):
    x = backend.zeros(64)
    found = flip.specialize(x, ndrange=64, workgroup=64).resources()
    assert found == flip.resources(x, ndrange=64, workgroup=64)
    assert found.workgroup == (64,) and 512 <= found.local_bytes < 2048
    if backend.name.startswith("cuda"):
        assert 0 < found.registers < 256 and 0 < found.occupancy <= 1
    with pytest.raises((ka.LaunchError, TypeError), match="x"):
        flip.resources()


# Fixtures
backend, device = stream_support.backend, stream_support.device
