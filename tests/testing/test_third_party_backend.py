import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs" / "backends.md"


def test_the_documented_backend_is_found_by_its_entry_point_and_passes_the_suite(tmp_path):
    (tmp_path / "ka_counting.py").write_text(re.search(r"```python\n(.*?)```", DOCS.read_text(), re.S)[1])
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
