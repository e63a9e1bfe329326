"""Draws the pictures of the tutorials and the README again, by running their code. `make pictures` runs this."""

import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

from docs.site.scripts import run

DOCS = Path(__file__).resolve().parents[1]


def draw_wave(readme, path):
    wave, gradient = readme["simulate"](readme["speed"]).numpy(), readme["sensitivity"].numpy()
    figure, axes = plt.subplots(1, 2, figsize=(7, 2.5), layout="constrained")
    for axis, field, title in zip(axes, (wave, gradient), ("the wave", "how the speed affects the reading at ▼")):
        limit = 0.45 * abs(field).max()
        axis.imshow(field, cmap="RdBu_r", vmin=-limit, vmax=limit)
        axis.plot(*readme["sensor"][::-1], "kv")
        axis.set(title=title, xticks=[], yticks=[])
    figure.savefig(path)


def main(pages):
    plt.switch_backend("agg")
    for page in pages or [DOCS.parent / "README.md", *sorted(DOCS.glob("tutorials/*.md"))]:
        is_readme = page.name == "README.md"
        with tempfile.TemporaryDirectory() as name:
            variables = run(page, Path(name))
            if is_readme:
                draw_wave(variables, Path(name, "wave.png"))
            for picture in Path(name).glob("*.png"):
                with Image.open(picture) as image:  # a palette makes the file a third of the size
                    small = image.convert("RGB").quantize()
                small.save((DOCS if is_readme else page.parent) / picture.name, optimize=True)


if __name__ == "__main__":
    main([Path(page) for page in sys.argv[1:]])
