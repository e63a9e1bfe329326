"""The tutorials check their own results. They run in this process, which imports Matplotlib and torch only once."""

import re
from pathlib import Path

import pytest

from docs.site.scripts import python_of, run

PAGES = sorted(Path(__file__).parents[2].glob("docs/tutorials/*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_code_gives_the_output_and_pictures_that_the_page_shows(page, tmp_path, capsys):
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    if "import torch" in python_of(page):
        pytest.importorskip("torch")
    variables = run(page, tmp_path)
    plt.close("all")
    text, printed = page.read_text("utf-8"), capsys.readouterr().out
    shown = re.findall(r"```text\n(.{40})", text)  # what follows may have paths, or digits that vary
    assert [start for start in shown if start not in printed] == []
    assert {path.name for path in tmp_path.glob("*.png")} == set(re.findall(r"\]\((\S+\.png)\)", text))
    for name, test in variables.items():
        if name.startswith("test_"):
            test("cpu")
