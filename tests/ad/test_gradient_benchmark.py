import json

import pytest

from benchmarks.gradients.__main__ import main, targets


def test_ka_agrees_with_jax_at_tiny_sizes(tmp_path):
    pytest.importorskip("jax")
    assert main(["--tiny", "--only", "lookup", "--json", str(tmp_path / "run.json")]) == 0
    assert json.loads((tmp_path / "run.json").read_text())["lookup"]["error"] < 1e-5


def test_a_wrong_result_meets_no_target():
    row = {"value": 1, "gradient": 3, "compile": 1, "peer_value": 2, "peer_gradient": 12, "peer_compile": 1}
    measured = [ratio for _, ratio, _ in targets({"conv": row | {"is_right": True}})]
    assert measured == pytest.approx([0.25, 0.25, 0.5, 1, 3])
    assert not list(targets({"conv": row | {"is_right": False}, "ba": None}))
