"""The functions and methods that a kernel may call. Importing a module enters its own in `registry`."""

from ka.compiler.frontend.library import (  # noqa: F401
    complex_functions,
    custom_rules,
    group_functions,
    groups,
    inherited,
    intrinsics,
    iteration,
    mathematics,
    methods,
    numba_calls,
    numpy_arrays,
    objects,
    python_numbers,
    real_functions,
    sequence_functions,
    strings,
    structured_functions,
)  # fmt: skip
