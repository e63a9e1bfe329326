"""The suite on the interpreter of lowered IR. Each kernel is also compiled for CUDA, which needs NVRTC but no GPU."""

import pytest

import ka
from ka.memory.backends import Backend
from ka.testing.suite import *  # noqa: F403
from ka_debug.device import InterpreterDevice


def why_no_nvrtc():
    try:
        from ka_cuda.compiler import version

        version()
    except ka.BackendError as error:
        return str(error)
    return None


class AlsoForCuda(InterpreterDevice):
    def cache_key(self):
        return "interpreter and NVRTC"

    def compile(self, kernel):
        from ka_cuda.compiler import compile_for

        compiled = compile_for(kernel, 90)
        assert compiled.fast.startswith(b"\x7fELF") and compiled.general.startswith(b"\x7fELF")
        return super().compile(kernel)


pytestmark = pytest.mark.parametrize(
    "ka_backend",
    [Backend("interpreter", InterpreterDevice() if why_no_nvrtc() else AlsoForCuda())],
    ids=lambda backend: "interpreter+nvrtc" if isinstance(backend.device, AlsoForCuda) else "interpreter",
)


class TestCuda:
    def test_the_suite_is_compiled_with_nvrtc(self, ka_backend):
        if reason := why_no_nvrtc():
            pytest.skip(f"the suite was not compiled for CUDA: {reason}")
        assert isinstance(ka_backend.device, AlsoForCuda)
