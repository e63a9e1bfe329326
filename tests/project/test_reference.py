"""docs/reference.md lists the public names, and their docstrings are the reference."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

DOCS = Path(__file__).parents[2] / "docs"
SECTIONS = dict(re.findall(r"(?ms)^## \[([\w.]+)\](.*?)(?=^## |\Z)", (DOCS / "reference.md").read_text("utf-8")))
NEEDS = {"ka.torch": "torch", "ka.jax": "jax", "ka.mpi": "mpi4py"}
MADE_BY_KA = {"Array", "Backend", "Event", "Exchange", "Generator", "Graph", "Kernel", "Profile", "Stream", "Tape"}
NUMPY_S_NAMES = {name for owner in (np, np.fft, np.linalg, np.random.Generator) for name in dir(owner)}
SCIPY_S_NAMES = {"dct", "dst", "idct", "idst"}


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


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).partition(".")[0] in ("ka", "ndrange")


def with_members(module):
    for name, thing in public(module).items():
        if callable(thing) and is_ours(thing):
            yield name, thing
            for base in filter(is_ours, getattr(thing, "__mro__", ())):
                for key, member in vars(base).items():
                    if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
                        yield key, member


def unexplained(name, thing):
    if not callable(thing) or name in MADE_BY_KA or name.endswith("Error") or "with the same options" in thing.__doc__:
        return set()
    explained = re.findall(r"(?m)^    \**(\w+): ", inspect.getdoc(thing).partition("Args:")[2])
    return set(inspect.signature(thing).parameters) - {"self", *explained}


def test_docstrings_explain_every_parameter_that_numpy_does_not(module):
    things = list(with_members(module))
    assert things and [name for name, thing in things if not thing.__doc__] == []
    mirrored = NUMPY_S_NAMES | SCIPY_S_NAMES if module.__name__.startswith("ka.array") else ()
    missing = {name: unexplained(name, thing) for name, thing in things if name not in mirrored}
    assert {name: parameters for name, parameters in missing.items() if parameters} == {}
