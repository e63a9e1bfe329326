import pytest


@pytest.fixture(autouse=True)
def numpy_goes_to_the_cpu(request, monkeypatch):
    """Tests that name no backend mix NumPy's arrays with the CPU's."""
    if "ka_backend" not in request.fixturenames:
        monkeypatch.setenv("KA_BACKEND", "cpu")
