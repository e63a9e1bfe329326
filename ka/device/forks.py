"""A GPU driver does not survive `fork`: a child that calls into it fails obscurely, or hangs."""

from __future__ import annotations

import os

from ka.errors import BackendError


class ForkGuard:
    def __init__(self, platform: str) -> None:
        self.forked = False  # this process inherited a started driver, and must not even free anything
        self._platform = platform
        self._started = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._in_child)

    def _in_child(self) -> None:
        self.forked = self._started

    def start(self) -> None:
        self.check()
        self._started = True

    def check(self) -> None:
        if self.forked:
            raise BackendError(
                f"{self._platform} cannot be used in a process that was forked after it started. Start workers with "
                'multiprocessing.get_context("spawn"), or use backend="cpu" in them.'
            )
