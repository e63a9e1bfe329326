"""docs/reference.md lists the public names, and their docstrings are the reference."""

import inspect
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = dict(re.findall(r"(?ms)^## \[([\w.]+)\](.*?)(?=^## |\Z)", (DOCS / "reference.md").read_text("utf-8")))
NEEDS = {"ka.torch": "torch", "ka.jax": "jax", "ka.mpi": "mpi4py"}


@pytest.fixture(params=SECTIONS)
def module(request):
    pytest.importorskip(NEEDS.get(request.param, "ka"))
    return __import__(request.param, fromlist=["__all__"])


def public(module):
    things = {name: getattr(module, name) for name in module.__all__}
    return {name: thing for name, thing in things.items() if not inspect.ismodule(thing)}


def test_the_listed_names_are_the_public_ones(module):
    rows = [line for line in SECTIONS[module.__name__].splitlines() if line.startswith("|")]
    assert sorted(re.findall(r"`(\w+)`", "".join(rows))) == sorted(public(module))


def test_every_public_module_is_listed_and_on_the_site():
    import ka

    expected = {"ka", "ndrange", *(f"ka.{name}" for name in set(dir(ka)) - {*ka.__all__, "__version__"})}
    expected |= {f"ka.array.{name}" for name in set(ka.array.__all__) - set(public(ka.array))}
    shown = {name for page in DOCS.glob("api/*.md") for name in re.findall(r"(?m)^::: (\S+)", page.read_text("utf-8"))}
    assert set(SECTIONS) == shown == expected
