import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs" / "backends.md"

# Makes the documented backend use only the paths and names of the first release, with a stream and marks of its own.
RELEASED = """
from ka.runtime import block, reports, waiting
from ka.runtime.contract import Mark


class Waited(Mark):
    def wait(self):
        waiting.wait(self.is_done, lambda: None, 0)


class ReleasedDevice(CountingDevice):
    def __init__(self):
        super().__init__()
        self.default_stream.mark = lambda timed=False: Waited()

    def compile(self, kernel):
        assert block.layout(kernel).words > block.TAG_WORD and reports.REPORT_WORDS
        return super().compile(kernel)


def open_device(index):
    return ReleasedDevice()
"""


@pytest.mark.parametrize(
    ("released", "current", "names"),
    [
        ("runtime.contract", "abi.contract", "Allocation Device Executable Limits Resources Stream Timeline LAUNCHED"),
        ("runtime.block", "abi.block", "layout TAG_WORD"),
        ("runtime.reports", "abi.reports", "decode Reports FAULT_CLAIM FAULT_RECORD PRINT_USED PRINT_WORDS"),
        ("runtime.waiting", "abi.waiting", "wait"),
        ("passes.pipeline", "compiler.passes.pipeline", "lower prepare"),
        ("passes.retire_on_fault", "compiler.passes.retire_on_fault", "retire_on_fault"),
    ],
)
def test_released_paths_give_the_same_objects(released, current, names):
    for name in names.split():
        assert getattr(import_module(f"ka.{released}"), name) is getattr(import_module(f"ka.{current}"), name)


@pytest.mark.parametrize("paths", ["documented", "released"])
def test_the_documented_backend_is_found_by_its_entry_point_and_passes_the_suite(tmp_path, paths):
    source = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.S)[1]
    if paths == "released":
        source = source.replace("ka.abi.", "ka.runtime.") + RELEASED
    (tmp_path / "ka_counting.py").write_text(source)
    metadata = tmp_path / "ka_counting-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: ka-counting\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[ka.backends]\ncounting = ka_counting\n")
    (tmp_path / "conftest.py").write_text(
        "import ka\n"
        "def pytest_terminal_summary():\n"
        "    print('launches:', ka.backend('counting').device.launches, ka.backend('counting') in ka.backends())\n"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
    options = ["-p", "ka.testing.plugin", "-p", "no:cacheprovider", "--ka-backend=counting", "-k", "Faults or Prints"]
    command = [sys.executable, "-m", "pytest", "-q", "--pyargs", "ka.testing.suite", *options]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"launches: [1-9]\d+ True", done.stdout)
