import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs.site.scripts import python_of

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = [page for page in PAGES if page.parent.name != "tutorials" and python_of(page).strip()]


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


@pytest.mark.parametrize("page", GUIDES, ids=name_of)
def test_the_python_blocks_run(page, tmp_path):
    for package in re.findall(r"(?m)^(?:import|from) (torch|jax|mpi4py)\b", python_of(page)):
        if not importlib.util.find_spec(package):
            pytest.skip(f"could not import '{package}'")
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page), encoding="utf-8")
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    paths = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [path for path in paths if not (page.parent / path).exists()] == []
