"""Runs functions of scalars in a kernel, and as plain Python on NumPy scalars, which is what they must mean."""

import warnings

import numpy as np

import ka

TYPES = (bool, int, float, complex, *(np.dtype(code).type for code in "?bhilBHILefdFD"))


def flat(value):
    return tuple(x for member in value for x in flat(member)) if isinstance(value, (tuple, list)) else (value,)


@ka.kernel
def evaluate(inexact, exact, types, functions, columns, weak):
    i = ka.global_id()
    args = [column[i].item() if is_weak else column[i] for column, is_weak in zip(columns, weak.mask)]
    for n, function in enumerate(functions):
        for m, value in enumerate(flat(function(*args))):
            types[i, n, m] = sum(code for code, cls in enumerate(TYPES) if type(value) is cls)
            if isinstance(value, (int, np.integer, np.bool_)):
                exact[i, n, m] = np.int64(value)
            else:
                inexact[i, n, m] = value


class Weakness:
    def __init__(self, mask):
        self.mask = mask


def agree(backend, functions, *columns, ulps=0, check_types=True, width=12):
    """Each function gets one value from each column: a Python number from a list, a NumPy scalar from an array."""
    mask = tuple(isinstance(column, list) for column in columns)
    shape = (len(columns[0]), len(functions), width)
    inexact, exact, types = np.zeros(shape, complex), np.zeros(shape, int), np.full(shape, -1)
    arrays = tuple(np.array(column) for column in columns)
    evaluate(
        inexact, exact, types, tuple(functions), arrays, ka.Static(Weakness(mask)), ndrange=shape[0], backend=backend
    )
    for i, args in enumerate(zip(*columns)):
        for n, function in enumerate(functions):
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = flat(function(*args))
            assert (types[i, n] >= 0).sum() == len(expected)
            for m, want in enumerate(expected):
                cls = TYPES[types[i, n, m]]
                got = (exact if issubclass(cls, (int, np.integer, np.bool_)) else inexact)[i, n, m]
                where = f"result {m} of {function.__name__} (line {function.__code__.co_firstlineno}) on {args}"
                assert cls is type(want) or not check_types, f"{where}: {cls}, not {type(want)}"
                assert _close(got, want, cls, ulps), f"{where}: {got}, not {want}"


def _close(got, want, cls, ulps):
    if isinstance(got, np.integer):
        return int(got) % 2**64 == int(want) % 2**64 and want == int(want)
    want = complex(want)
    slack = ulps * float(np.finfo(cls).eps) * abs(want) if np.isfinite(want) else 0
    return all(
        a == b or abs(a - b) <= slack or (a != a and b != b) for a, b in [(got.real, want.real), (got.imag, want.imag)]
    )


def grid(*columns):
    """Every combination of the columns' values, each column keeping its kind."""
    picks = np.meshgrid(*[np.arange(len(column)) for column in columns], indexing="ij")
    return [[c[n] for n in p.ravel()] if isinstance(c, list) else c[p.ravel()] for c, p in zip(columns, picks)]
