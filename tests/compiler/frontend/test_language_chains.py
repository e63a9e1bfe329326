"""Hundreds of tests in a row, as generated code has them, against the same functions run by Python."""

import linecache

import numpy as np
import pytest

import ka
from ka import ad

ARMS = 200


def each(line, arms=ARMS):
    return "".join(line.replace("K", str(k)) for k in range(1, arms))


def defined(body):
    text = f"def f(n, x):\n{body}"
    name, scope = f"<chain {hash(text)}>", {"ka": ka, "TABLE": (1, 0)}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), scope)
    return scope["f"]


CHAINS = {
    "assigning": " if n == 0: y = x\n" + each(" elif n == K: y = K * x + 1\n") + " else: y = -x\n return y",
    "first of several": " y = 3 * x\n if n < 0: y = x\n" + each(" elif n < K: y = K * x\n") + " return y",
    "returning": " if n == 0: return x\n" + each(" elif n == K: return K * x\n") + " return -x",
    "expression": " return " + each("K * x if n == K else ") + "-x",
    "match": " match n:\n"
    + each("  case K if n % 3: return K * x\n")
    + "  case 3 | 6: return x / 2\n  case other: return other * x / 4",
    "leaving a loop": " y = x\n for m in range(n, n + 3):\n  if m == 0: continue\n"
    + each("  elif m == K: y += K * x\n", 40)
    + "  elif m == 41: break\n  y *= 2\n return y",
    "constant tests": " if n == 0: y = x\n"
    + each(" elif K % 2 and n == K: y = K * x\n", 40)
    + " elif TABLE[0]: y = -x\n elif missing: y = missing\n return y",
    "a later test would fault": " if n < 0 or n > 1: y = x\n"
    + each(" elif TABLE[n] == K: y = 2 * x\n", 40)
    + " else: y = -x\n return y",
    "a test binds a name": " if n == 0: y = x\n"
    + each(" elif n == K: y = K * x\n", 40)
    + " elif (m := n - 40) == 0: y = -x\n"
    + each(" elif m == K: y = m * x / 2\n", 40)
    + " else: y = m * x\n return y",
}


@ka.kernel
def apply(y, x, f):
    i = ka.global_id()
    y[i] = f(i - 2, x[i])


@pytest.mark.parametrize("chain", CHAINS)
def test_values_and_slopes(ka_backend, chain):
    f, count = defined(CHAINS[chain]), ARMS + 4
    x, y, dx = np.arange(count, dtype=np.float32), np.zeros(count, np.float32), np.zeros(count, np.float32)
    apply(y, x, f, ndrange=count, backend=ka_backend)
    assert y.tolist() == [f(i - 2, float(i)) for i in range(count)]
    ad.reverse(apply, ad.Duplicated(y, np.ones_like(y)), ad.Duplicated(x, dx), f, ndrange=count, backend=ka_backend)
    assert dx.tolist() == [f(i - 2, 1.0) - f(i - 2, 0.0) for i in range(count)]  # each is linear in x


def test_a_chain_that_the_group_takes_together_may_hold_group_operations(ka_backend):
    f = defined(" if n == 0: y = x\n" + each(" elif n == K: y = K * x\n", 40) + " else: y = ka.group_sum(x)\n return y")

    @ka.kernel
    def by_group(y):
        y[ka.global_id()] = f(39 * ka.group_id(), ka.local_id())

    by_group(y := np.zeros(12, np.float32), ndrange=12, workgroup=4, backend=ka_backend)
    assert y.tolist() == [0, 1, 2, 3, 0, 39, 78, 117, 6, 6, 6, 6]


def test_a_long_chain_whose_tests_all_bind_names_is_refused_with_the_remedy():
    f = defined(" if n == 0: return x\n" + each(" elif (m := n) == K: return m\n", 400) + " return x")
    with pytest.raises(ka.CompileError, match="bind no names"):
        apply(np.zeros(1), np.zeros(1), f, ndrange=1)
