"""Fail unless a JUnit report shows that the tests of each optional package ran. None needs a GPU."""

import re
import sys
from xml.etree import ElementTree

REQUIRED = {  # what the names of its tests contain, and what a skip says when it is missing
    "OpenCL": (r"\[opencl", r"no opencl|pyopencl"),
    "NVRTC": (r"nvrtc", r"nvrtc|cuda\.bindings"),
    "PyTorch": (r"test_torch_bridge", r"import 'torch'"),
    "JAX": (r"test_jax_bridge", r"import 'jax'"),
    "MPI": (r"test_mpi_bridge", r"import 'mpi4py'|no mpiexec"),
}


def main(report):
    cases = list(ElementTree.parse(report).iter("testcase"))
    ran = [f"{case.get('classname')}.{case.get('name')}" for case in cases if case.find("skipped") is None]
    skips = {f"{skip.get('message')} {skip.text}" for case in cases for skip in case.iter("skipped")}
    for platform, (name, missing) in REQUIRED.items():
        count = sum(bool(re.search(name, test, re.IGNORECASE)) for test in ran)
        reasons = [skip for skip in skips if re.search(missing, skip, re.IGNORECASE) and "no cuda backend" not in skip]
        if reasons or not count:
            sys.exit("\n".join([f"The {platform} tests were skipped.", *reasons]))
        print(f"{count} {platform} tests ran.")
    # CI installs every package that a test imports, but for CuPy, which needs a GPU.
    if reasons := [skip for skip in skips if re.search(r"could not import '(?!cupy')", skip)]:
        sys.exit("\n".join(["Tests were skipped for want of a package.", *reasons]))


if __name__ == "__main__":
    main(sys.argv[1])
