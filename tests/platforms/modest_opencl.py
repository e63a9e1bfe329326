"""A pytest plug-in that hides float64 and 64-bit atomics from OpenCL devices, and fails any code that uses them."""

import re

from ka_opencl import driver
from ka_opencl.device import OpenCLDevice

_extensions, _build, _cache_key = driver.extensions, OpenCLDevice.build, OpenCLDevice.cache_key


def _checked_build(device, program, variant, binary=None):
    used = re.search(r".*(\bdouble\b|\batom_\w+\().*", variant.source)
    assert not used, f"the device could not compile: {used[0]}"
    return _build(device, program, variant, binary)


driver.extensions = lambda device: [name for name in _extensions(device) if not re.search("fp64|int64", name)]
OpenCLDevice.build = _checked_build
OpenCLDevice.cache_key = lambda device: _cache_key(device) + " modest"
