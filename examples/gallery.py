"""Draws the pictures of docs/gallery.md. Run it as `python -m examples.gallery [folder]`."""

import sys
from pathlib import Path

import torch

from examples.architectures import TRACES

FOLDER = Path(__file__).parents[1] / "docs" / "images" / "gallery"
EXPAND = {"graph_network": "rounds.0"}


def draw_all(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, make_trace in TRACES.items():
        torch.manual_seed(0)
        make_trace().to_svg(folder / f"{name}.svg", expand=EXPAND.get(name, ()))


if __name__ == "__main__":
    draw_all(*map(Path, sys.argv[1:]))
