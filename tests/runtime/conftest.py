import os
import subprocess
import sys
import textwrap

import pytest

import ka


@pytest.fixture
def python(tmp_path):
    """Runs a script, or `-m` arguments, in a new process with a cache of this test's own."""

    def run(source, *, wait=True, **environment):
        if isinstance(source, str):
            script, text = tmp_path / "script.py", textwrap.dedent(source)
            if not script.exists() or script.read_text() != text:
                script.write_text(text)
            source = [script]
        paths = os.pathsep.join([str(tmp_path), *sys.path])
        usual = {"PYTHONPATH": paths, "KA_CACHE_DIR": str(tmp_path / "cache"), "KA_BACKEND": ""}
        options = {"env": os.environ | usual | environment, "text": True, "cwd": tmp_path}
        if not wait:
            return subprocess.Popen([sys.executable, *source], stdout=subprocess.PIPE, **options)
        done = subprocess.run([sys.executable, *source], capture_output=True, timeout=120, **options)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def device():
    """A backend with memory of its own."""
    found = [backend for backend in ka.backends() if not backend.device.is_host]
    return found[0] if found else pytest.skip("no backend with memory of its own")
