from ka.testing.suite import *  # noqa: F403
