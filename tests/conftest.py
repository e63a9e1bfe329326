import gc
import os
import subprocess
import sys
import tempfile
import textwrap
import zlib
from importlib.metadata import entry_points

import pytest

import ka

# Tests never touch the user's cache. Worker processes inherit the folder.
if "KA_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="ka-tests-")
    os.environ["KA_CACHE_DIR"] = _cache.name

os.environ.setdefault("KA_VERIFY_IR", "1")

# An installed ka brings its plug-in through an entry point; a bare checkout does not.
_PLUGIN = "ka.testing.plugin"
_autoloaded = not os.environ.get("PYTEST_DISABLE_PLUGIN_AUTOLOAD") and any(
    point.value == _PLUGIN for point in entry_points(group="pytest11")
)
pytest_plugins = [] if _autoloaded else [_PLUGIN]

# These test what all backends share. OpenCL on a CPU takes half a second to compile a kernel, so it runs a sample.
_SHARED_FOLDERS = "ad array compiler launch libraries program project random textbook".split()
_NEVER_SAMPLED = "test_values_and_slopes"  # whose kernels take the longest there
_SLOW_TO_COMPILE = "OpenCL on a CPU compiles slowly: --ka-backend=opencl runs this too"


def _compiles_slowly(name, config):
    return str(name).startswith("opencl") and not (config.getoption("ka_backend") or ka.backend(name).device.is_gpu)


def pytest_collection_finish():
    """Each full collection of garbage would otherwise walk all of torch and JAX."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    name = item.callspec.params.get("ka_backend") if hasattr(item, "callspec") else None
    is_shared = any(item.nodeid.startswith(f"tests/{folder}/") for folder in _SHARED_FOLDERS)
    is_left_out = item.name.startswith(_NEVER_SAMPLED) or (is_shared and zlib.crc32(item.nodeid.encode()) % 4)
    if is_left_out and not item.get_closest_marker("skip") and _compiles_slowly(name, item.config):
        pytest.skip(_SLOW_TO_COMPILE)


@pytest.fixture(scope="session")
def interpreter():
    """A backend that interprets the lowered IR of plain launches too, so it tests the front end and the passes."""
    from ka.memory.backends import Backend
    from ka_debug.device import InterpreterDevice

    return Backend("interpreter", InterpreterDevice())


@pytest.fixture(scope="session")
def gathering_interpreter(interpreter):
    """One that passes for a GPU, so that it runs the adjoints that GPUs get, and finds their races."""
    device = type(interpreter.device)()
    device.is_host, device.is_gpu = False, True
    return type(interpreter)("gathering interpreter", device)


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


@pytest.fixture
def quick_backend(ka_backend, pytestconfig):
    """`ka_backend`, for a test that compiles many kernels."""
    if _compiles_slowly(ka_backend.name, pytestconfig):
        pytest.skip(_SLOW_TO_COMPILE)
    return ka_backend
