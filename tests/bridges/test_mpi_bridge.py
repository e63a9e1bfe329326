import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import ka

pytest.importorskip("mpi4py")
ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(not MPIEXEC, reason="no mpiexec: pip install mpich")


def mpiexec(ranks, *args):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [MPIEXEC, "-n", str(ranks), sys.executable, *map(str, args)]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)  # noqa: C408
    with subprocess.Popen(command, cwd=ROOT, env=env, text=True, **pipes) as job:
        try:
            output = job.communicate(timeout=400)[0]
        finally:
            job.terminate()  # unlike a kill, this lets mpiexec end its ranks
    return job.returncode, output


def test_halos_reductions_and_derivatives_on_one_to_four_ranks():
    names = dict.fromkeys(backend.name.partition(":")[0] for backend in ka.backends())
    status, output = mpiexec(4, Path(__file__).with_name("mpi_checks.py"), *names)
    assert status == 0, output
    assert all(f"check_agreement passed on {name}" in output for name in names)
    assert "check_tracer passed on cpu" in output


def test_the_example_prints_the_known_values():
    status, output = mpiexec(4, "examples/tracer_mpi.py", "--piston", 0.1)
    assert status == 0, output
    cost, *by_kappa, _, reverse, forward, _ = map(float, re.findall(r"-?\d+\.\d{12}", output))
    want = [11.368095796974, *[-0.142500198112] * 2, *[22.736063953664] * 2]
    np.testing.assert_allclose([cost, *by_kappa, reverse, forward], want, rtol=0, atol=2e-12)


FAILING = """
import sys
import ka
from ka import ad

block = ka.mpi.Decomposition(9, 1, True, backend="cpu")
field = block.zeros()

@ka.kernel
def poke(field):
    field[99] = 1

def exchange(rate=1.0):
    block.exchange(field)
    return rate

if block.rank == 1:
    {}
exchange()
block.all_reduce(1.0)
"""


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("with block.start_exchange(field): poke(field, ndrange=1)", "rank 1 raised KernelIndexError.*99"),
        ("sys.exit('no input file')", "no input file"),
        ("from mpi4py import MPI; MPI.Finalize()", "rank 1 (has )?ended"),
        ("ad.grad(exchange)(1.0)", "is doing something else"),
        ("field = block.zeros('float32')", "is doing something else"),
    ],
)
def test_a_mistake_on_one_rank_ends_the_job(mistake, message, tmp_path):
    (tmp_path / "job.py").write_text(FAILING.format(mistake))
    status, output = mpiexec(3, tmp_path / "job.py")
    assert status != 0 and re.search(message, output), output


def test_only_some_ranks_need_finalize_mpi_themselves():
    program = "import ka; from mpi4py import MPI; print(ka.mpi.all_reduce(7)); MPI.COMM_WORLD.rank and MPI.Finalize()"
    status, output = mpiexec(3, "-c", program)
    assert status == 0 and output.count("21") == 3, output


def test_the_weak_scaling_benchmark_checks_itself():
    status, output = mpiexec(2, "-m", "benchmarks.programs.scaling", "--tiny")
    assert status == 0 and len(re.findall(r"(?m)^ +[12] ", output)) == 2, output


def test_torch_is_told_that_an_exchange_writes_a_tensor():
    pytest.importorskip("torch")
    script = """
import ka, torch
field = torch.ones(3, requires_grad=True).exp()
ka.mpi.Decomposition(1, halo=1, periodic=True, backend="cpu").exchange(field.detach())
field.sum().backward()
"""
    status, output = mpiexec(1, "-c", script)
    assert status and "modified by an inplace operation" in output, output
