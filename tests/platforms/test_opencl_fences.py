"""Locks across workgroups on the OpenCL GPUs of other makers, for which a CPU device stands in."""

import numpy as np
import pytest

import ka
from ka.memory.backends import Backend


@pytest.fixture
def other_gpu(monkeypatch, tmp_path):
    try:
        ka.backend("opencl")
    except ka.BackendError as error:
        pytest.skip(f"no opencl backend: {error}")
    from ka_opencl import driver
    from ka_opencl.device import OpenCLDevice

    backend = Backend("opencl", OpenCLDevice(0))
    if backend.device.is_nvidia:
        pytest.skip("NVIDIA's driver has a fence of its own")
    monkeypatch.setenv("KA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "is_gpu", lambda device: True)
    return backend


def last_group_sums(total, parts, arrived):
    parts[ka.global_id()] = ka.global_id()
    if ka.atomic_add(arrived, 0, 1) == len(parts) - 1:
        for n in range(len(parts)):
            total[0] += parts[n]


def count(bins, y):
    ka.atomic_add(bins, 0, 1)
    y[ka.global_id()] += 1


def test_the_fence_spans_the_device(other_gpu):
    from ka_opencl import driver

    if not driver.scoped_fence_standard(other_gpu.device.handle):
        pytest.skip("this device has only OpenCL C 1.2")
    kernel, arrays = ka.kernel(last_group_sums), [other_gpu.zeros(n, np.int32) for n in (1, 100, 1)]
    kernel(*arrays, ndrange=100, workgroup=4)
    assert arrays[0].numpy()[0] == sum(range(100))
    assert "memory_scope_device" in kernel.inspect(*arrays, ndrange=100, workgroup=4, stage="source")


def test_without_such_a_fence_only_kernels_that_need_it_are_refused(other_gpu, monkeypatch):
    monkeypatch.setattr("ka_opencl.driver.scoped_fence_standard", lambda device: None)
    total, parts, arrived = (other_gpu.zeros(n, np.int32) for n in (1, 100, 1))
    with pytest.raises(ka.CompileError, match=r"(?s)between workgroups.*ka.atomic_add\(arrived"):
        ka.kernel(last_group_sums)(total, parts, arrived, ndrange=100)
    ka.kernel(count)(total, parts, ndrange=100)
    assert total.numpy()[0] == parts.numpy().sum() == 100
