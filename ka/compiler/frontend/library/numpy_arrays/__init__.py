"""NumPy's functions and methods of small arrays, one family a file."""

from ka.compiler.frontend.library.numpy_arrays import (  # noqa: F401
    creation,
    joining,
    products,
    reductions,
    ufuncs,
    views,
)  # fmt: skip
