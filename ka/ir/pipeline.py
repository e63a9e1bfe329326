"""Runs passes. After each, `KA_VERIFY_IR=1` verifies the IR and `KA_DUMP_IR` prints it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from ka.ir.nodes import Kernel
from ka.ir.ops import Stage
from ka.ir.printer import show
from ka.ir.verifier import verify

_Options = ParamSpec("_Options")
_Result = TypeVar("_Result")


class Pipeline:
    """A kernel on its way through the passes of one stage."""

    def __init__(self, kernel: Kernel, stage: Stage) -> None:
        self.kernel = kernel
        self.stage = stage
        self._verifies = os.environ.get("KA_VERIFY_IR", "") not in ("", "0")
        self._dumped = set(os.environ.get("KA_DUMP_IR", "").split(",")) - {"", "0"}

    def run(
        self, step: Callable[Concatenate[Kernel, _Options], _Result], *args: _Options.args, **kwargs: _Options.kwargs
    ) -> _Result:
        """Call a pass on `self.kernel`, and return what it does.

        A pass returns the next kernel, alone or first in a tuple; or else it works in place. One that changed
        nothing says so by returning the very kernel that it was given, or False.
        """
        given = self.kernel
        result = step(given, *args, **kwargs)
        made = result[0] if isinstance(result, tuple) else result
        if isinstance(made, Kernel):
            self.kernel = made
        if made is not given and made is not False:
            self.log(step.__name__, self.kernel)
        return result

    def log(self, name: str, kernel: Kernel) -> None:
        """Go on with a kernel that the step of this name made."""
        self.kernel = kernel
        if not self._dumped.isdisjoint(("1", name, self.stage, kernel.name)):
            print(f"# {self.stage} IR after {name}\n{show(kernel)}", file=sys.stderr)
        if self._verifies:
            verify(kernel, self.stage, name)

    def verified(self) -> Kernel:
        """The kernel, verified whatever the environment says: bad IR must not reach differentiation or a backend."""
        return verify(self.kernel, self.stage)
