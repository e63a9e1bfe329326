import os
import subprocess
import sys

import pytest

import ka

TEST = "def test_name(ka_backend):\n    print('RAN', ka_backend.name)\n"


@pytest.fixture
def run(tmp_path):
    def run(*options, test=TEST):
        (tmp_path / "test_user.py").write_text(test)
        env = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": ""}
        command = [sys.executable, "-m", "pytest", "-p", "ka.testing.plugin", "-qsrs", *options]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | env, capture_output=True, text=True, timeout=120)
        ran = [line.split()[-1] for line in done.stdout.splitlines() if "RAN" in line]
        return done.returncode, ran, done.stdout + done.stderr

    return run


def test_every_working_backend_runs_and_the_others_are_named(run):
    working = [backend.name for backend in ka.backends()]
    status, ran, output = run()
    assert (status, ran) == (0, working)
    for name in {"cuda", "opencl"} - set(working):
        assert f"no {name} backend: " in output


def test_the_option_picks_backends(run):
    assert run("--ka-backend=debug", "--ka-backend=cpu")[:2] == (0, ["debug", "cpu"])


def test_a_missing_backend_fails_the_run(run):
    status, ran, output = run("--ka-backend=abacus")
    assert status != 0 and not ran and "there is no backend 'abacus'" in output


def test_other_tests_pay_for_no_backend(run):
    heavy = "{'numba', 'llvmlite', 'pyopencl', 'ka_cpu', 'ka.ad', 'ka.compiler.passes'}"
    status, _, output = run(test=f"import sys\ndef test_light():\n    assert not {heavy} & set(sys.modules)\n")
    assert status == 0, output
