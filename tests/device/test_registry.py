import pickle

import numpy as np
import pytest

import ka


def test_there_is_one_object_for_each_device(ka_backend):
    name = ka_backend.name
    assert ka.backend(name) is ka.backend(ka_backend) is pickle.loads(pickle.dumps(ka_backend)) is ka_backend
    assert ka.backend("cpu:0") is ka.backend("cpu") is ka.get_backend(np.zeros(1))
    assert (ka_backend in ka.backends()) == (name != "debug")


@pytest.mark.parametrize(
    ("name", "message"), [("cdua", "Did you mean 'cuda'"), ("cpu:7", "1 device "), ("cpu:x", "not a"), (3, "name")]
)
def test_bad_names(name, message):
    with pytest.raises(ka.BackendError, match=message):
        ka.backend(name)


def test_the_default(monkeypatch):
    monkeypatch.setenv("KA_BACKEND", "debug")
    assert ka.backend().name == "debug"
    monkeypatch.delenv("KA_BACKEND")
    assert ka.backend() is next((b for b in ka.backends() if b.device.is_gpu), ka.backend("cpu"))


def test_third_parties_are_found_and_their_failures_explained(python, tmp_path):
    info = tmp_path / "extra-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: extra\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ka.backends]\nextra = ka_debug\nbroken = no_such_driver\n")
    listing = python(["-m", "ka"]).stdout
    assert "\nextra: the Python interpreter" in listing and "\ncpu: " in listing and "local memory" in listing
    assert "broken: not available" in listing and "no_such_driver" in listing


def test_importing_ka_imports_nothing_heavy(python):
    heavy = "numba llvmlite pyopencl cuda ka.ir ka.compiler.frontend ka.ad ka.testing ka_cpu importlib.metadata".split()
    source = f"""
        import sys, numpy
        before = set(sys.modules)
        import ka
        print(sorted((set(sys.modules) - before) & set({heavy})), ka.testing.__name__, ka.random_bits.__name__)
    """
    assert python(source).stdout == "[] ka.testing random_bits\n"
