"""A third party's dialect of C, written with the names that `ka.codegen` had when it was released."""

import ctypes
import importlib
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest
from gpu_support import lowered, zeros

import ka
from ka.codegen.dialect import Dialect
from ka.codegen.generate import generate
from ka.codegen.launch_test import LaunchTest
from ka.codegen.plan import Plan, make_plan
from ka.codegen.printer import Printer
from ka.codegen.program import Launches, Program, pieces
from ka.ir import Scope

RELEASED = {
    "dialect": "C_TYPES STORED_TYPES Dialect Header Pointer unsigned",
    "forks": "ForkGuard",
    "generate": "generate readable",
    "program": "MAX_CHOSEN_ITEMS MAX_GRID_YZ MAX_REPEATS PIECE ArrayUse Launches Piece Program Triple Variant "
    "coarse_axis default_workgroup pieces shape_workgroup",
    "ptx": "ACTIVE_LANES ALL_LANES LANE WIDEN_HALF add_float extreme round_to_half saturate shuffle",
    "scalars": "OPERATORS Scalars",
}


class PlainC(Dialect):
    """The caller loops over the grid."""

    device, function, table, long_suffix, barrier, fence = "gcc", "static", "static const", "LL", "", ""
    preamble = "#include <stdint.h>\n#include <stdbool.h>\n" + "".join(
        f"typedef int{n}_t i{n}; typedef uint{n}_t u{n};" for n in (8, 16, 32, 64)
    )
    spaces = {Scope.GLOBAL: "", Scope.LOCAL: ""}
    thread_ids, group_ids = ("ids[0]", "0", "0"), ("ids[1]", "0", "0")
    local_bytes = static_local_bytes = 0
    local_array = math = popcount = reinterpret = widen_half = round_to_half = None

    def passing(self, words, arrays):
        return False, False

    def opening(self, header):
        return [
            f"void {header.entry}(i64 *block, i64 *piece, i64 *ids, i64 *reports) {{",
            "i64 first_x = piece[0], first_y = piece[1], first_z = piece[2]; int repeats = piece[3];",
            *(f"{element} *{name} = ({element} *)block[{word}];" for name, word, element, _ in header.pointers),
        ]

    def word(self, number, spilled):
        return f"block[{number}]"

    def atomic(self, kind, type, scope, used):
        return "return __sync_val_compare_and_swap(p, a, b);" if kind == "cas" else None


def differences(out, x):
    i = ka.global_id()
    out[i] = x[i + 1] - x[i]


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_are_there(module):
    assert set(RELEASED[module].split()) <= set(vars(importlib.import_module(f"ka.codegen.{module}")))


def test_the_printer_takes_a_plan():
    kernel = lowered(differences, zeros(), zeros())
    plans = [make_plan(kernel, test, False) for test in (LaunchTest(kernel), None)]
    codes = ["".join(Printer(plan, PlainC(), False).statements()[1]) for plan in plans]
    assert isinstance(plans[0], Plan) and ["ka_fault" in code for code in codes] == [False, True]


@pytest.mark.skipif(not shutil.which("gcc"), reason="no gcc")
def test_its_code_runs(tmp_path):
    out, x = np.zeros(37), np.arange(38.0) ** 2
    program = generate(lowered(differences, out, x), PlainC())
    block = np.array([0, 37, 0, 1, 8, 5, out.ctypes.data, 37, 1, x.ctypes.data, 38, 1]).tobytes()
    assert isinstance(program, Program) and Launches(program).is_fast(block)
    for variant in (program.fast, program.general):
        path, out[:] = tmp_path / f"{variant.entry}.so", 0
        subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=variant.source.encode(), check=True)
        (piece,) = pieces(program, variant, (5,), (8,), 1)
        for ids in product(range(piece.threads[0]), range(piece.grid[0])):
            ctypes.CDLL(str(path))[variant.entry](block, piece.arguments, np.array(ids).tobytes(), None)
        assert out.tolist() == np.diff(x).tolist()
