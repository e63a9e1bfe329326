"""Runs functions of small arrays in a kernel, and in NumPy, which is what they must mean."""

import warnings

import numpy as np

import ka

DTYPES = tuple(np.dtype(code) for code in "?bhilBHILefdFD")


def results_of(value):
    return tuple(x for member in value for x in results_of(member)) if isinstance(value, (tuple, list)) else (value,)


@ka.kernel
def evaluate(values, forms, functions, columns):
    i = ka.global_id()
    place = row = 0
    for n, function in enumerate(functions):
        for result in results_of(function(*[column[n, i] for column in columns])):
            result = np.asarray(result)
            forms[i, row, 0] = sum(code for code, dtype in enumerate(DTYPES) if result.dtype == dtype)
            for axis, extent in enumerate(np.shape(result)):
                forms[i, row, 1 + axis] = extent
            for value in ka.unroll(np.ravel(np.array(result))):
                values[i, place] = value
                place += 1
            row += 1


def agree(backend, functions, *columns, tolerance=1e-12):
    """Each function gets a view of its own copy of one row of each column. What it does to them is compared too."""
    count = len(columns[0])
    given, wanted = ([np.stack([column] * len(functions)) for column in columns] for _ in range(2))
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected = [
            [
                (f"result {m} of line {function.__code__.co_firstlineno}, item {i}", np.array(result))
                for n, function in enumerate(functions)
                for m, result in enumerate(results_of(function(*[column[n, i] for column in wanted])))
            ]
            for i in range(count)
        ]
    is_complex = any(result.dtype.kind == "c" for _, result in expected[0])
    values = np.zeros((count, sum(result.size for _, result in expected[0])), complex if is_complex else float)
    forms = np.full((count, len(expected[0]), 6), -1)
    evaluate(values, forms, tuple(functions), tuple(given), ndrange=count, backend=backend)
    for i, results in enumerate(expected):
        place = 0
        for (where, want), (code, *shape) in zip(results, forms[i]):
            assert (DTYPES[code], tuple(n for n in shape if n >= 0)) == (want.dtype, want.shape), where
            slack = max(tolerance, 20 * np.finfo(want.dtype).eps) if want.dtype.kind in "fc" else 0
            np.testing.assert_allclose(values[i, place : place + want.size], want.ravel(), slack, slack, err_msg=where)
            place += want.size
    for got, want in zip(given, wanted):
        slack = max(tolerance, 20 * np.finfo(want.dtype).eps) if want.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, want, slack, slack)
