"""`np.linalg`, `ka.polar` and `ka.matrix_function` on small arrays.

`calls` checks the arguments. The other files are in the kernel language, so they are compiled and never run.
"""

from ka.compiler.frontend.library.linalg import calls  # noqa: F401
