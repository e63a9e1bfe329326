import pytest

import ka


@pytest.fixture(scope="session", params=["cuda", "opencl"])
def gpu(request):
    """Each backend that prints C, whatever its device."""
    chosen = [name.partition(":")[0] for name in request.config.getoption("ka_backend")]
    if chosen and request.param not in chosen:
        pytest.skip(f"--ka-backend leaves out {request.param}")
    try:
        return ka.backend(request.param)
    except ka.BackendError as error:
        pytest.skip(f"no {request.param} backend: {error}")


@pytest.fixture(scope="session")
def nvrtc():
    """The CUDA compiler, which needs no GPU."""
    try:
        from ka_cuda import compiler

        compiler.version()
    except ka.BackendError as error:
        pytest.skip(f"no NVRTC: {error}")
    return compiler
