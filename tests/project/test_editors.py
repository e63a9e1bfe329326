"""What static type checkers make of a user's file. `make lint` installs them, and warms mypy's cache."""

import importlib.util
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FILE = Path(__file__).with_name("users_file.py")
MISTAKES = {n for n, line in enumerate(FILE.read_text("utf-8").splitlines(), 1) if line.endswith("# refused")}


def output_of(checker, *args):
    if not importlib.util.find_spec(checker):
        pytest.skip(f"could not import '{checker}'")
    done = subprocess.run([sys.executable, "-m", checker, *args], cwd=ROOT, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_mypy_refuses_only_the_mistakes():
    output = output_of("mypy", FILE)
    assert set(map(int, re.findall(r"users_file\.py:(\d+): error", output))) == MISTAKES, output


def test_pyright_refuses_only_the_mistakes(tmp_path):
    config = tmp_path / "pyrightconfig.json"
    config.write_text(json.dumps({"typeCheckingMode": "standard", "extraPaths": [str(ROOT)]}))
    output = output_of("basedpyright", "--project", config, "--pythonpath", sys.executable, FILE)
    assert set(map(int, re.findall(r"users_file\.py:(\d+):\d+ - (?:error|warning)", output))) == MISTAKES, output
