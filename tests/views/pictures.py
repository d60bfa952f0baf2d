"""Reads back what `to_svg` drew: the view's own folding and layout, with no browser."""

import re
from itertools import combinations
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np


class Box(NamedTuple):
    text: str
    left: float
    top: float
    right: float
    bottom: float

    def holds(self, x, y, margin=0.0):
        across = self.left - margin <= x <= self.right + margin
        return across and self.top - margin <= y <= self.bottom + margin

    def encloses(self, other):
        return self.holds(other.left, other.top) and self.holds(other.right, other.bottom)

    def overlaps(self, other):
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom


def _boxes(root, kind):
    for group in root.iterfind(f".//{{*}}g[@class='{kind}']"):
        outline = group.find("{*}rect[@class='outline']")
        x, y, width, height = (float(outline.get(name)) for name in ("x", "y", "width", "height"))
        text = " ".join(text.text for text in group.iterfind("{*}text"))
        yield Box(text, x, y, x + width, y + height)


def _points(path):
    """Points along a wire, without its arrowhead."""
    points, t = [], np.linspace(0, 1, 12)[1:, None]
    for command, text in re.findall(r"([MVHqC])([^MVHqC]+)", path.partition("m")[0]):
        given = np.array(text.split(), float)
        if command == "M":
            points.append(given)
            continue
        last = points[-1]
        if command == "C":
            a, b, end = given.reshape(3, 2)
            s = 1 - t
            points += list(s**3 * last + 3 * s**2 * t * a + 3 * s * t**2 * b + t**3 * end)
        else:
            ends = {"V": [last[0], given[0]], "H": [given[0], last[1]], "q": last + given[-2:]}
            steps = np.linspace(0, 1, 60)[1:, None]
            points += list(last + steps * (np.array(ends[command]) - last))
    return np.array(points)


class Picture:
    def __init__(self, svg):
        root = ElementTree.fromstring(svg)
        self.boxes, self.frames = list(_boxes(root, "box")), list(_boxes(root, "frame"))
        self.texts = [box.text for box in self.boxes]
        self.wires = [_points(path.get("d")) for path in root.iterfind("{*}g[@class='wires']/*")]
        self.labels = [
            (text.text, float(text.get("x")), float(text.get("y")))
            for text in root.iterfind("{*}g[@class='labels']/*")
        ]
        x, y, width, height = map(float, root.get("viewBox").split())
        self.page = Box("", x, y, x + width, y + height)

    def box(self, start):
        (box,) = [box for box in self.boxes if f"{box.text} ".startswith(f"{start} ")]
        return box

    def links(self):
        """The boxes at the two ends of each wire."""
        return [
            tuple(next(box for box in self.boxes if box.holds(*end, 1)) for end in wire[[0, -1]])
            for wire in self.wires
        ]

    def check_geometry(self):
        assert self.boxes
        for a, b in combinations(self.boxes + self.frames, 2):
            assert not a.overlaps(b) or (b in self.frames and (b.encloses(a) or a.encloses(b)))
        for box in self.boxes + self.frames:
            assert self.page.encloses(box)
        x, y = np.concatenate(self.wires).T
        assert self.page.encloses(Box("", x.min(), y.min(), x.max(), y.max()))
        for box in self.boxes:
            across = (box.left + 1 < x) & (x < box.right - 1)
            assert not (across & (box.top + 1 < y) & (y < box.bottom - 1)).any(), box
            assert not [text for text, *place in self.labels if box.holds(*place)], box
        assert len(self.links()) == len(self.wires)
