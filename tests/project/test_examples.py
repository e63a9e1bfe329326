import functools
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

import ka
from benchmarks.references import weno5
from ka import ad

EXAMPLES = Path(__file__).parents[2] / "examples"
LARGE = "tracer", "invert", "convection", "elastic", "molecular", "gaussian"
SMALL = sorted(path.name for path in EXAMPLES.glob("*.py") if not path.name.startswith(LARGE))
TABLE = {  # piston: cost, d/dkappa, d/damplitude
    0.0: (11.368031584606, -0.142500201373, 22.736063163823),
    0.1: (11.368095796974, -0.142500198112, 22.736063953664),
}


def run_script(name, monkeypatch, *args):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("name", SMALL)
def test_example_checks_itself(name, ka_backend, monkeypatch, capsys):
    run_script(name, monkeypatch, "--backend", ka_backend.name)
    assert f"on {ka_backend.name}" in capsys.readouterr().out


def numpy_cost(amplitude, kappa, piston, shape=(8, 64, 64), steps=10):
    """The tracer model on whole arrays. It accepts complex numbers, for exact derivatives by complex step."""
    dz, dy, dx = np.array([1, 2 * np.pi, 2 * np.pi]) / shape
    z, y, x = np.ix_(*(d * (np.arange(n) + 0.5 - n / 2) for d, n in zip((dz, dy, dx), shape)))
    u = -np.cos(x - dx / 2 + np.pi / 4) * np.sin(y) * (z + np.pi)
    v = np.sin(x + np.pi / 4) * np.cos(y - dy / 2) * (z + np.pi)

    def outflow(c, velocity, axis):
        q = [np.roll(c, -offset, axis) for offset in range(-3, 3)]
        flux = velocity * np.where(velocity > 0, weno5(*q[:5]), weno5(*q[:0:-1]))
        return np.roll(flux, -1, axis) - flux

    c = amplitude * np.exp(-(z**2) / 0.02 - (x**2 + y**2) / 0.05)
    for _ in range(steps):
        upward = np.concatenate([0 * c[:1], -kappa * np.diff(c, axis=0) / dz, -piston * (1 - c[-1:])])
        c = c - dz**2 / 1000 * (outflow(c, u, 2) / dx + outflow(c, v, 1) / dy + np.diff(upward, axis=0) / dz)
    return np.sum(c**2)


@functools.cache
def exact(*setting):
    by_kappa, by_amplitude = numpy_cost(1, 1 + 1e-30j, *setting), numpy_cost(1 + 1e-30j, 1, *setting)
    return by_kappa.real, by_kappa.imag * 1e30, by_amplitude.imag * 1e30


@pytest.mark.parametrize("piston", TABLE)
def test_the_numpy_model_gives_the_known_values(piston):
    np.testing.assert_allclose(exact(piston), TABLE[piston], rtol=0, atol=1e-11)


def test_the_tracer_demo_prints_the_known_values(ka_backend, monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    if ka_backend.name == "debug":
        pytest.skip("the debug backend is too slow for the full grid, and runs a small one instead")
    run_script("tracer.py", monkeypatch, "--backend", ka_backend.name, "--picture", tmp_path / "tracer.png")
    printed = np.array(re.findall(r"-?\d+\.\d{12}", capsys.readouterr().out), float).reshape(2, 7)
    for (cost, *kappa, reverse, forward, _), want in zip(printed, TABLE.values()):
        np.testing.assert_allclose([[cost, kappa[0], reverse], [cost, kappa[1], forward]], [want] * 2, 0, 1e-9)
    assert (tmp_path / "tracer.png").read_bytes().startswith(b"\x89PNG")


def test_the_tracer_on_a_grid_of_partial_groups(ka_backend):
    setting = 0.1, (3, 5, 7), 3
    gradient = runpy.run_path(str(EXAMPLES / "tracer.py"))["Model"](ka_backend, *setting).gradient(1.0, 1.0)
    np.testing.assert_allclose(gradient[:3], exact(*setting), rtol=1e-10)
    np.testing.assert_allclose(np.sum(gradient.tracer**2), gradient.cost, rtol=1e-12)


def test_the_tracers_kernels_by_explicit_tapes(ka_backend):
    tracer, setting = runpy.run_path(str(EXAMPLES / "tracer.py")), (0.1, (3, 20, 7), 3)
    model = tracer["Model"](ka_backend, *setting)
    c, after = (ad.Duplicated(model.field(), model.field()) for _ in range(2))
    first = ad.augmented_forward(tracer["release"], c, ad.Active(1.0), model.grid, **model.everywhere)
    tapes = []
    for _ in range(model.steps):
        tapes.append(ad.augmented_forward(tracer["step"], after, c, ad.Active(1.0), *model.fixed, **model.everywhere))
        c, after = after, c
    assert tapes[0].groups == (3, 2, 1)
    c.shadow[...] = 2 * c.value
    by_kappa = sum(tape.reverse()[2] for tape in reversed(tapes))
    sensitivity = after.shadow.numpy().copy()
    got = float(ka.array.sum(c.value * c.value)), by_kappa, first.reverse()[1]
    np.testing.assert_allclose(got, exact(*setting), rtol=1e-10)
    np.testing.assert_allclose(model.gradient(1.0, 1.0).sensitivity, sensitivity, rtol=0, atol=1e-12)


def test_the_inversion_recovers_the_profile(monkeypatch, capsys, tmp_path):
    for package in "matplotlib", "scipy", "tqdm":
        pytest.importorskip(package)
    small = "--levels", 6, "--width", 8, "--steps", 2
    run_script("invert_diffusivity.py", monkeypatch, *small, "--picture", tmp_path / "profile.png")
    printed = capsys.readouterr()
    before, after = map(float, re.findall(r"\d\.\de[+-]\d+", printed.out))
    assert before > 1 and after < 1e-4 and "100%" in printed.err
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")


def test_the_ring_hits_its_target(monkeypatch, capsys, tmp_path):
    for package in "matplotlib", "scipy":
        pytest.importorskip(package)
    small = "--radius", 1.5, "--steps", 12, "--target", 4, 5.5
    example = run_script("elastic_body.py", monkeypatch, *small, "--picture", tmp_path / "ring.png")
    before, after = map(float, re.findall(r"\d\.\de[+-]\d+", capsys.readouterr().out)[:2])
    assert before > 0.3 and after < 1e-3
    assert (tmp_path / "ring.png").read_bytes().startswith(b"\x89PNG")
    cpu, velocity, nudge = ka.backend("cpu"), np.array([0.5, -0.6]), np.array([1e-7, 2e-7])
    bounce = cpu.asarray(example["ring"](1.5)), cpu.zeros(2), 30
    ahead, behind = (float(example["miss"](cpu.asarray(velocity + sign * nudge), *bounce)) for sign in (1, -1))
    gradient = ad.grad(example["miss"])(cpu.asarray(velocity), *bounce).numpy()
    assert 2 * gradient @ nudge == pytest.approx(ahead - behind, 1e-5)


def test_the_atoms_keep_their_energy(monkeypatch, capsys, tmp_path):
    pytest.importorskip("matplotlib")
    small = "--width", 6, "--steps", 20
    fluid = run_script("molecular_dynamics.py", monkeypatch, *small, "--picture", tmp_path / "atoms.png")
    potential, total = map(float, re.findall(r"\d\.\de[+-]\d+", capsys.readouterr().out))
    assert potential > 1 and total < 0.01
    assert (tmp_path / "atoms.png").read_bytes().startswith(b"\x89PNG")
    atoms = fluid["Fluid"](ka.backend("cpu"), 6, 3.0)
    found, x, side = atoms.step().numpy()[0], atoms.x.numpy(), atoms.cells.side
    squares = np.sum(((x[:, None] - x + side / 2) % side - side / 2) ** 2, -1)[np.triu_indices(len(x), 1)]
    near = squares[squares < 2.5**2]  # of all pairs, with no cell list
    assert found == pytest.approx(np.sum(4 * (near**-6 - near**-3) * (1 - (near / 2.5**2) ** 4) ** 2) / len(x), 1e-12)


def test_the_splats_fit_the_image(monkeypatch, capsys, tmp_path):
    torch, *_ = map(pytest.importorskip, ("torch", "matplotlib", "tqdm"))
    small = "--size", 20, "--splats", 24, "--steps", 80, "--device", "cuda" if torch.cuda.is_available() else "cpu"
    run_script("gaussian_splats.py", monkeypatch, *small, "--picture", tmp_path / "splats.png")
    printed = capsys.readouterr()
    before, after = map(float, re.findall(r"(\d+\.\d) dB", printed.out))
    assert before < 15 and after > 22 and "100%" in printed.err
    assert (tmp_path / "splats.png").read_bytes().startswith(b"\x89PNG")
