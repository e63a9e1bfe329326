import json

import pytest

from benchmarks.jit.__main__ import main, targets


def test_ka_agrees_with_jax_at_tiny_sizes(tmp_path):
    pytest.importorskip("jax")
    assert main(["--tiny", "--only", "wave_large", "--json", str(tmp_path / "run.json")]) == 0
    assert json.loads((tmp_path / "run.json").read_text())["wave_large"]["error"] < 1e-4


def test_a_wrong_result_meets_no_target():
    row = {"value": 1, "gradient": 1, "bytes": 1, "peer_value": 2, "peer_gradient": 4, "peer_bytes": 1}
    assert [measured for _, measured, _ in targets({"wave": row | {"is_right": True}})] == [0.25, 0.25, 0.5, 0.5, 1]
    assert not list(targets({"wave": row | {"is_right": False}, "chain": None}))
