"""The pytest plug-in: the `ka_backend` fixture and the `--ka-backend` option."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ka.memory.backends import Backend

_USUAL = ("cpu", "cuda", "opencl")  # named in a skip when they are missing
_CASES = pytest.StashKey["list[object]"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("ka").addoption(
        "--ka-backend",
        action="append",
        default=[],
        metavar="NAME",
        help="run tests that take ka_backend on this backend, and fail if it is missing (repeatable)",
    )


def pytest_sessionstart(session: pytest.Session) -> None:
    for name in session.config.getoption("ka_backend"):
        if reason := _why_missing(name):
            raise pytest.UsageError(f"--ka-backend={name}: {reason}")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "ka_backend" in metafunc.fixturenames and not _is_parametrized(metafunc):
        stash = metafunc.config.stash
        if _CASES not in stash:
            stash[_CASES] = _cases(metafunc.config.getoption("ka_backend"))
        metafunc.parametrize("ka_backend", stash[_CASES], indirect=True, scope="session")


@pytest.fixture(scope="session")
def ka_backend(request: pytest.FixtureRequest) -> Backend:
    """Each backend that works on this machine, or those that --ka-backend names."""
    import ka

    return ka.backend(request.param)


def _is_parametrized(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        if "ka_backend" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def _cases(chosen: list[str]) -> list[object]:
    import ka

    if chosen:
        return list(dict.fromkeys(chosen))
    working = [backend.name for backend in ka.backends()]
    platforms = {name.partition(":")[0] for name in working}
    skips = [
        pytest.param(name, marks=pytest.mark.skip(reason=f"no {name} backend: {_why_missing(name)}"))
        for name in _USUAL
        if name not in platforms
    ]
    return [*working, *skips]


def _why_missing(name: str) -> str | None:
    import ka

    try:
        ka.backend(name)
    except ka.Error as error:
        return str(error)
    return None
