"""Times ka beside other tools and checks every result. Run `python -m benchmarks --help`."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def python_path() -> str:
    """The PYTHONPATH with which a worker finds this checkout."""
    return os.pathsep.join([str(ROOT), str(ROOT / "backends"), *filter(None, [os.environ.get("PYTHONPATH")])])
