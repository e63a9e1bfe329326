"""Random index arithmetic under random guards and loops: the launch test must never excuse a bad access.

Set KA_GPU_SEEDS to try more kernels.
"""

import importlib.util
import os
import random

import numpy as np
import pytest

import ka

FORMS = """{a} + {b}; {a} - {b}; {a} + 1; {a} - 1; 2 * {a}; {a} * {b}; {a} // 2; {a} // 3; {a} % 3; {a} % len(x);
min({a}, {b}); max({a}, 0); min({a}, len(x) - 1); {a} & 3; {a} >> 1; -{a}; len(x) - 1 - {a}; {a} // (abs({b}) + 1);
{a} if {a} < {b} else {b}; max({a}, 0) % 5; max({a}, 0) // max({b}, 1)""".replace("\n", " ").split("; ")
GUARDS = ["{a} < {b}", "{a} >= {b}", "{a} == {b}", "{a} != {b}", "0 <= {a} < len(x)", "{a} > 0 or {b} > 0"]


def random_source(rng):
    def expression(names, depth=2):
        if depth == 0 or rng.random() < 0.35:
            return rng.choice(names)
        return f"({rng.choice(FORMS).format(a=expression(names, depth - 1), b=expression(names, depth - 1))})"

    def statements(names, depth):
        a, b, counter = expression(names), expression(names, 1), f"k{depth}"
        kind = rng.choice(["read", "if", "if", "for", "while"]) if depth else "read"
        if kind == "read":
            return [f"total += x[{a}] + {b} % 7"]
        inner = [f"    {line}" for line in statements(names + [counter] * 3 * (kind != "if"), depth - 1)]
        if kind == "if":
            return [f"if {rng.choice(GUARDS).format(a=a, b=b)}:", *inner]
        if kind == "for":
            return [f"for {counter} in range(max({b}, -3), min({a}, 9), {rng.choice([1, 1, 2])}):", *inner]
        return [f"{counter} = max({b}, -3)", f"while {counter} < m:", *inner, f"    {counter} += 2"]

    body = [line for _ in range(2) for line in statements(["i", "i", "j", "n", "m"], 2)]
    return "\n    ".join(["def body(x, j, i, n, m):", "total = 0", *body, "return total\n"])


class Strict(list):
    def __getitem__(self, index):
        if index < 0:
            raise IndexError
        return super().__getitem__(index)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KA_GPU_SEEDS", "4"))))
def test_faults_and_results_match_python(gpu, seed, tmp_path):
    rng = random.Random(seed)
    path = tmp_path / "random_body.py"
    path.write_text(source := random_source(rng))
    spec = importlib.util.spec_from_file_location("random_body", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    @ka.kernel
    def kernel(out, x, first, n, m):
        j, i = ka.global_id()
        out[j, i - first] = module.body(x, j, i, n, m)

    for _ in range(80):
        first, m = rng.choice([0, 0, 1, 3, -1, (1 << 31) - 3]), rng.randrange(6)
        n = rng.choice([0, 1, 2, 5, -2, 1 << 15])
        rows, columns = range(rng.randint(1, 5)), range(first, first + rng.randint(1, 7))
        x, out = np.arange(rng.choice([1, 3, 6, 8, 12, 40, 200])) * 10, np.zeros((len(rows), len(columns)), np.int64)
        if first > 3 and " * " in source:
            continue  # Python's products would not wrap
        try:
            expected = [[module.body(Strict(x.tolist()), j, i, n, m) for i in columns] for j in rows]
        except IndexError:
            with pytest.raises(ka.KernelIndexError):
                kernel(out, x, first, n, m, ndrange=(rows, columns), backend=gpu)
        else:
            kernel(out, x, first, n, m, ndrange=(rows, columns), backend=gpu)
            assert out.tolist() == expected, source
