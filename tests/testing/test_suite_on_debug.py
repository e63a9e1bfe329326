import pytest

from ka.testing.suite import *  # noqa: F403

pytestmark = pytest.mark.parametrize("ka_backend", ["debug"], indirect=True)
