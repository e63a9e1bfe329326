import os
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def script(tmp_path):
    """Runs the texts as one script in a new process, and gives the words that it prints."""

    def run(*texts, **environment):
        (tmp_path / "script.py").write_text("".join(map(textwrap.dedent, texts)))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
        done = subprocess.run(
            [sys.executable, "script.py"], capture_output=True, timeout=200, env=environment, text=True, cwd=tmp_path
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    return run
