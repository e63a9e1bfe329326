"""MkDocs hooks that lay the site out as the repository is, so that one relative link works in both."""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
COPIED = ("README.md", "benchmarks/README.md", "docs/**/*.md", "docs/**/*.png", "docs/site/*.css")
SOURCE_LINK = re.compile(r"\]\(([\w./-]+\.py|[./]*LICENSE)\)")


def on_files(files, config):
    """Replace what MkDocs found in docs/, and add a page for each source file that a page links to."""
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = sorted(path.relative_to(ROOT).as_posix() for pattern in COPIED for path in ROOT.glob(pattern))
    ours = Files(File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths)
    sources = {
        posixpath.normpath(posixpath.join(posixpath.dirname(page.src_uri), link))
        for page in ours.documentation_pages()
        for link in SOURCE_LINK.findall(page.content_string)
    }
    return Files([*theme, *ours, *(listing(path, config) for path in sorted(sources) if (ROOT / path).exists())])


def listing(path, config):
    language = "python" if path.endswith(".py") else "text"
    content = f"# {path}\n\n````{language}\n{(ROOT / path).read_text(encoding='utf-8')}\n````\n"
    return File.generated(config, f"{path}.md", content=content, inclusion=InclusionLevel.NOT_IN_NAV)


def on_page_markdown(markdown, **_):
    return SOURCE_LINK.sub(r"](\1.md)", markdown)
