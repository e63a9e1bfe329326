import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import checks, references, report, runner, targets, workloads
from benchmarks.peers import with_cuda_c

ROOT = Path(__file__).parents[2]


def benchmarks(*args):
    command = [sys.executable, "-m", "benchmarks", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_every_task_of_ka_is_right_at_tiny_sizes(tmp_path):
    saved = tmp_path / "run.json"
    done = benchmarks("--tiny", "--peers", "ka", "memory", "--json", saved)
    assert done.returncode == 0, done.stderr
    results = json.loads(saved.read_text())["results"]
    assert {row.split()[0] for row in results if "ka" in results[row]} == set(runner.CPU_PEERS["ka"].tasks)
    assert "forward:weno, ka" in benchmarks("--compare", saved, saved).stdout


def test_a_run_beside_a_peer_gives_a_ratio_and_a_chart(tmp_path):
    done = benchmarks("--tiny", "--peers", "ka", "numba", "--tasks", "forward:triad", "--chart", tmp_path / "chart.png")
    assert done.returncode == 0 and "triad / fastest peer" in done.stdout, done.stderr
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_every_way_in_gives_the_right_result(capsys, monkeypatch):
    pytest.importorskip("torch")
    from benchmarks import overheads

    overheads.main(["--calls", "2", "--rounds", "1"])  # too few for its verdicts on time to mean anything
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) == 13 and "WRONG" not in printed
    monkeypatch.setattr(overheads, "FACTOR", 0.8)
    assert overheads.main(["--calls", "2", "--rounds", "1"])
    assert capsys.readouterr().out.count("WRONG") == 9  # not x + y or the chain


def test_the_layer_norm_agrees_with_torchs(capsys):
    pytest.importorskip("torch")
    from benchmarks import layer_norm

    assert not layer_norm.main(["--shape", "5", "300", "--calls", "1"])
    assert capsys.readouterr().out.count("ka.torch") == 2


def test_a_misspelt_task_lists_the_real_ones():
    done = benchmarks("--tasks", "wenno")
    assert done.returncode == 2 and "forward:weno" in done.stderr


@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.parametrize("name", [*workloads.CORE, *workloads.FURTHER, "dg"])
def test_checks_pass_the_reference_and_catch_a_wrong_last_row(name, sampled):
    case = workloads.make(name, "tiny", times=1 if name == "matmul" else 8)
    arrays = [a.astype(float) if a.dtype == np.float32 else a for a in case.arrays]
    exact = getattr(references, name)(*arrays, *(s.item() for s in case.scalars))
    got = [values.astype(output.dtype) for values, output in zip(exact, case.outputs)]
    expected = checks.expected_outputs(case, sampled)
    assert checks.output_error(case, got, expected) <= checks.TOLERANCE[name]
    got[-1][-1] += 1
    if name == "mandelbrot":
        got[-1][-8:] += 1  # a few pixels may differ
    assert checks.output_error(case, got, expected) > checks.TOLERANCE[name]


@pytest.mark.parametrize("sampled", [False, True])
def test_gradient_checks_pass_the_transposed_stencil_and_catch_a_wrong_corner(sampled):
    case = workloads.make("heat3d", "tiny", times=12)
    seeds = workloads.cotangents(case)
    (gradient,) = references.heat3d(np.pad(seeds[0], 2), 0.1)  # the stencil is symmetric
    expected = checks.expected_slopes(case, seeds, sampled)
    assert checks.gradient_error(case, [gradient], expected) < 1e-13
    gradient[-1, -1, -1] += 1e-3
    assert checks.gradient_error(case, [gradient], expected) > checks.GRADIENT_TOLERANCE["heat3d"]


def test_a_wrong_result_meets_no_target_and_sets_no_bar():
    def run(**peers):
        row = {peer: [{"ms": ms, "ok": ok}] for peer, (ms, ok) in peers.items()}
        return {"gpu": False, "results": {"forward:triad": row}, "missing": [], "versions": {}}

    triad = targets.evaluate(run(ka=(3, True), c=(1, False), numba=(4, True)))[0]
    assert (triad.value, triad.is_met) == (0.75, True)
    wrong = run(ka=(3, False), numba=(4, True))
    assert not targets.evaluate(wrong)[0].is_met and "3 WRONG" in report.summary(wrong)


@pytest.mark.parametrize("name", with_cuda_c.SOURCES)
def test_nvrtc_compiles_the_cuda_c_peer(name):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    source, _, _ = with_cuda_c.program(name, workloads.GRIDS[name.split(".")[0]][-1])
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"peer.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=sm_90"])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])  # NVRTC writes to it, and Python shares short bytes
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
