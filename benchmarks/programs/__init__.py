"""The gradient of a whole simulation: the model of examples/tracer.py."""

import sys

from benchmarks import ROOT

PISTON = 0.1

sys.path.append(str(ROOT / "examples"))
