"""Python source and argument types to typed IR, by running the kernel's syntax tree on abstract values.

Values known at compile time are plain Python objects; the rest are in `values`. Calls are inlined, and tuples and
records are split into scalars. `tracing` is the place to start reading.

There are three layers, which .importlinter lists: operations on values, the evaluator of syntax, and `library`.
The lower ones reach the higher only through `Trace.call`, `Trace.inline` and `registry`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ka.compiler.frontend.guards import Guards
from ka.compiler.frontend.static_keys import static_key

if TYPE_CHECKING:
    from ka.ir import Kernel
    from ka.reads import Reader
    from ka.signature import Options, Space, Spec

__all__ = ["Guards", "Traced", "static_key", "trace"]


class Traced(NamedTuple):
    kernel: Kernel
    guards: Guards


def trace(
    function: Callable[..., Any],
    arguments: dict[str, Spec],
    space: Space,
    options: Options,
    reader: Reader | None = None,
) -> Traced:
    """The IR of `function`. `arguments` has one entry for each of its parameters, in order.

    If they hold objects, `reader` has those, and gains what the kernel reads from them.
    """
    from ka.compiler.frontend import library, tracing  # noqa: F401 (not before the first launch: `import ka` stays quick)

    return Traced(*tracing.trace_kernel(function, arguments, space, options, reader))
