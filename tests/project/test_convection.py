import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import ka
from ka import ad

SCRIPT = str(Path(__file__).parents[2] / "examples" / "convection.py")
SHAPE, STEPS = (4, 6, 6), 2


@pytest.fixture(scope="module")
def example():
    for package in "matplotlib", "scipy", "tqdm":
        pytest.importorskip(package)
    return runpy.run_path(SCRIPT)


@pytest.fixture
def device(quick_backend):
    return pytest.skip("the debug backend is too slow") if quick_backend.name == "debug" else quick_backend


@pytest.fixture(scope="module")
def by_jax(example):
    """A heat flux, with the misfit and the gradient of the JAX version."""
    jax = pytest.importorskip("jax")
    from benchmarks.jit.convection import convection

    case = convection(ka.backend("cpu"), np.random.default_rng(0), SHAPE, STEPS)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(jax.value_and_grad(case.peer)).lower(*case.inputs)
        return *case.inputs, *map(np.array, lowered.compile({"xla_backend_optimization_level": 0})(*case.inputs))


@pytest.mark.parametrize("solver", ["fft", "cg"])
def test_the_gradient_is_that_of_the_jax_version(example, device, by_jax, solver):
    heat_flux, misfit, gradient = by_jax
    differentiated = ka.jit(ad.value_and_grad(example["Experiment"](device, SHAPE, STEPS, solver).misfit))
    for scale in 0.5, 2, 1:  # the third call replays
        found = differentiated(device.asarray(scale * heat_flux))
    np.testing.assert_allclose(float(found[0]), misfit, rtol=1e-9)
    np.testing.assert_allclose(found[1].numpy(), gradient, rtol=0, atol=1e-9 * np.abs(gradient).max())


@pytest.mark.parametrize("solver", ["fft", "cg"])
def test_the_flow_has_no_divergence_and_heat_is_conserved(example, device, solver):
    experiment = example["Experiment"](device, (5, 7, 9), STEPS, solver)
    (dz, dy, dx), (w, v, u) = experiment.grid.spacing, (each.interior.numpy() for each in experiment.truth.velocity)
    divergence = np.diff(w, axis=0, append=0) / dz + (np.roll(v, -1, 1) - v) / dy + (np.roll(u, -1, 2) - u) / dx
    assert not w[0].any() and np.abs(divergence).max() < 1e-10 * np.abs(w).max() / dz
    cooling = example["STRATIFICATION"] * experiment.grid.centres()[0] - experiment.observed.numpy()
    lost = example["true_heat_flux"](experiment.grid).sum() * STEPS * experiment.dt
    np.testing.assert_allclose(example["HEAT_CAPACITY"] * dz * cooling.sum(), lost, rtol=1e-10)


def test_the_heat_flux_is_recovered(example, monkeypatch, capsys, tmp_path):
    small = f"--levels 4 --width 6 --steps 2 --picture {tmp_path / 'flux.png'}"
    monkeypatch.setattr(sys, "argv", [SCRIPT, *small.split()])
    example["main"]()
    printed = capsys.readouterr()
    before, after = map(float, re.findall(r"\d\.\de[+-]\d+", printed.out))
    assert before > 500 and after < 0.01 and "100%" in printed.err
    assert (tmp_path / "flux.png").read_bytes().startswith(b"\x89PNG")
