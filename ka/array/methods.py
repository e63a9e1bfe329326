"""What `ka.Array`'s operators and methods call. `ka.memory.operations` declares it."""

from types import ModuleType

import numpy as np

import ka.array
from ka.array import elementwise, linalg
from ka.array.indexing import get as get
from ka.array.indexing import put as put
from ka.array.mapping import store as store
from ka.array.numpy_calls import call_function as call_function
from ka.array.numpy_calls import call_ufunc as call_ufunc

namespace: ModuleType = ka.array
BY_UFUNC = elementwise.BY_UFUNC | {np.matmul: linalg.matmul}
