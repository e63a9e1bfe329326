"""A page's Python blocks as a script, for the tests and for the pictures."""

import contextlib
import runpy


def python_of(page):
    """The page's Python blocks as one script, in which each line keeps its number."""
    script, indent = [], None
    for line in page.read_text(encoding="utf-8").splitlines():
        is_fence = line.lstrip().startswith("```")
        script.append("" if is_fence or indent is None else line[indent:])
        if is_fence:
            indent = line.index("`") if line.strip() == "```python" else None
    return "\n".join(script)


def run(page, folder):
    """Run the page in this process, with `folder` for its files, and return its variables."""
    script = folder / f"{page.stem}.py"
    script.write_text(python_of(page), encoding="utf-8")
    with contextlib.chdir(folder):
        return runpy.run_path(str(script))
