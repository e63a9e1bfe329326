"""Kernels and torch ops travel by pickle and cloudpickle."""

import pickle

import numpy as np
import pytest

MODEL = """
import dataclasses
import numpy as np, ka
from ka import ad

SECRET = "not for pickles"

@dataclasses.dataclass
class Scale:
    by: float

    def apply(self, x):
        return self.by * x

def rounded(x):
    return np.floor(x)

@ad.custom_rule(rounded)
def straight_through(x):
    return (1.0,)
"""
KERNELS = """
@ka.kernel
def step(y, x, scale, then):
    i = ka.global_id()
    y[i] = then(scale.apply(rounded(x[i]))) if isinstance(scale, Scale) else -1

def make(shift):
    @ka.kernel
    def add(y, scale):
        y[ka.global_id()] += shift if isinstance(scale, Scale) else -1
    return add

add = make(100)
bound = ka.kernel(step.function).forall(1)
"""
WORK = """
def negated(x):
    return -x

def work(by):
    x, y, dx = np.float32([2.5]), np.zeros(1, np.float32), np.zeros(1, np.float32)
    place = ka.backend(BACKEND)
    given = ad.Duplicated(y, np.ones_like(y)), ad.Duplicated(x, dx)
    ad.reverse(step, *given, Scale(by), negated, ndrange=1, backend=place)
    bound(y, x, Scale(by), negated, backend=place)
    add(y, Scale(by), ndrange=1, backend=place)
    return int(y[0]), int(dx[0])
"""
PARALLEL = """
import joblib
print(*np.ravel(joblib.Parallel(2)(joblib.delayed(work)(by) for by in (2.0, 3.0))))
"""
EXPECTED = ["96", "-2", "94", "-3"]


def test_joblib_runs_a_scripts_kernels_though_the_file_is_gone(script, ka_backend):
    pytest.importorskip("joblib")
    gone = f"import os; os.remove(__file__); BACKEND = {ka_backend.name!r}"
    assert script(MODEL, KERNELS, WORK, gone, PARALLEL) == EXPECTED


def test_joblib_runs_a_notebooks_kernels_and_sees_them_redefined(script):
    pytest.importorskip("IPython")
    pytest.importorskip("joblib")
    cells = ["BACKEND = 'cpu'", MODEL, KERNELS, WORK, PARALLEL, KERNELS.replace("rounded(x[i])", "2 * x[i]"), PARALLEL]
    source = f"""
    from IPython.core.interactiveshell import InteractiveShell
    shell = InteractiveShell.instance()
    for cell in {cells!r}:
        shell.run_cell(cell).raise_error()
    """
    assert script(source, IPYTHONDIR="ipython") == [*EXPECTED, "90", "-4", "85", "-6"]


def test_a_worker_makes_a_kernel_and_its_fault_names_the_scripts_line(script):
    pytest.importorskip("joblib")
    source = """
    import joblib, numpy as np, ka

    def work(n):
        @ka.kernel
        def fill(y):
            y[n] = 7
        try:
            fill(y := np.zeros(1), ndrange=1)
            return y[0]
        except IndexError as error:
            return error.location.file == __file__ and error.location.line

    print(*joblib.Parallel(2)(map(joblib.delayed(work), [0, 1])))
    """
    assert script(source) == ["7.0", "7"]


def test_pickle_goes_by_name_and_cloudpickle_by_value(script):
    pytest.importorskip("cloudpickle")
    source = """
    import cloudpickle, multiprocessing, pickle

    def launch(kernel):
        y = np.zeros(1)
        kernel(y, Scale(1.0), ndrange=1)
        return y[0]

    def is_the_workers_own(kernel):
        return kernel is step

    if __name__ == "__main__":
        print(all(pickle.loads(pickle.dumps(step, protocol)) is step for protocol in range(6)))
        print(pickle.loads(cloudpickle.dumps(step)) is step, SECRET.encode() in cloudpickle.dumps([step, add]))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(is_the_workers_own, [step]), pool.apply(launch, [add]))
    """
    assert script(MODEL, KERNELS, source) == ["True", "False", "False", "True", "100.0"]


def test_a_rule_that_a_script_gives_to_an_imported_helper_goes_along(script, tmp_path):
    pytest.importorskip("joblib")
    (tmp_path / "helpers.py").write_text("import numpy as np\ndef rounded(x):\n    return np.floor(x)\n")
    model = MODEL.replace("def rounded(x):\n    return np.floor(x)", "from helpers import rounded")
    assert script("BACKEND = 'cpu'", model, KERNELS, WORK, PARALLEL) == EXPECTED


def test_a_scripts_torch_ops_go_to_joblib(script):
    pytest.importorskip("joblib")
    pytest.importorskip("torch")
    source = """
    import joblib, torch, ka.torch

    @ka.torch.function
    def decorated(x):
        return ka.array.map(lambda v: 3 * rounded(v), x)

    def plain(x):
        y = x.copy()
        step(y, x, Scale(2.0), abs, ndrange=1)
        return y

    def slope(op):
        x = torch.tensor([2.5], requires_grad=True)
        return torch.autograd.grad(op(x), x)[0].item()

    print(*joblib.Parallel(2)(map(joblib.delayed(slope), [decorated, ka.torch.function(plain)])))
    """
    assert script(MODEL, KERNELS, source) == ["3.0", "2.0"]


def fill(y):
    y[0] = 7


def test_the_forms_of_older_pickles_load():
    """As they were written: `_define` of a named function, and `_define_from_pickle` of a cloudpickled one."""
    options = b"cka.signature\nOptions\n(I01\nNI00\ntR"
    named = f"c{__name__}\nfill\n".encode()
    inner = named + b"."
    for pickled in (
        b"cka.runtime.dispatch\n_define\n(" + named + options + b"tR.",
        b"cka.runtime.dispatch\n_define_from_pickle\n(C" + bytes([len(inner)]) + inner + options + b"tR.",
    ):
        pickle.loads(pickled)(y := np.zeros(1), ndrange=1)
        assert y[0] == 7
