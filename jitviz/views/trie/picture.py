"""A trie's static picture: its summary, over a tree of boxes that grows to the right."""

from collections.abc import Callable
from textwrap import wrap
from xml.etree.ElementTree import Element, SubElement, tostring

from jitviz.trie.folding import Chain, FoldedTrie, op_of
from jitviz.trie.op import TrieOp
from jitviz.trie.watch.differences import short_name
from jitviz.views.dot import printable
from jitviz.views.graph.picture import FONT, MUTED

MARGIN, PADDING, GAP, LINE_HEIGHT, LETTER_WIDTH = 10, 7, 28, 14, 6.5
INK, FILL, BORDER = "#1f2328", "#f3f6fb", "#9aa5b4"
_LETTERS_IN_A_LINE, _MOST_CAPTION_LINES, _LONGEST_NAME = 110, 12, 40

# The rows of what a hit must match, each with its name.
KeyOf = Callable[[TrieOp], list[tuple[str, str]]]


def of(trie: FoldedTrie, summary: str, key_of: KeyOf) -> str:
    """A notebook shows a picture in place of the text, so the picture has to say that too."""
    caption = _wrapped(summary)
    lines = {chain: _lines_of(chain, _distinction(chain, trie, key_of)) for chain in trie.chains}
    cells = _cells(trie.chains)
    height = LINE_HEIGHT * max(map(len, lines.values())) + 2 * PADDING
    widths: dict[int, float] = {}
    for chain, (column, _) in cells.items():
        width = LETTER_WIDTH * max(map(len, lines[chain])) + 2 * PADDING
        widths[column] = max(widths.get(column, 0), width)
    lefts = [MARGIN + sum(widths[at] + GAP for at in range(column)) for column in sorted(widths)]
    top = MARGIN + LINE_HEIGHT * len(caption) + MARGIN
    tops = {chain: top + row * (height + PADDING) for chain, (_, row) in cells.items()}

    right, bottom = lefts[-1] + widths[len(lefts) - 1], max(tops.values()) + height
    if not trie.chains[0].branches:  # as in a watch of JAX, which counts no ops
        cells, bottom = {}, top - MARGIN
    right = max(right, MARGIN + (LETTER_WIDTH - 0.5) * max(map(len, caption)))
    size = {"width": f"{right + MARGIN:g}", "height": str(bottom + MARGIN)}
    font = {"font-family": f"{FONT}, sans-serif", "font-size": "11", "text-anchor": "middle"}
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"} | size | font)
    # The text needs a ground of its own in a dark theme.
    SubElement(root, "rect", size, rx="6", fill="#ffffff")
    for row, line in enumerate(caption):
        indent = LETTER_WIDTH * (len(line) - len(line.lstrip()))
        place = {"x": f"{MARGIN + indent:g}", "y": str(MARGIN + LINE_HEIGHT * (row + 1) - 3)}
        SubElement(root, "text", place | {"text-anchor": "start"}, fill=INK).text = line.lstrip()
    for chain, (column, _) in cells.items():
        x, y, width = lefts[column], tops[chain], widths[column]
        if chain.parent:
            start, end = tops[chain.parent] + height // 2, y + height // 2
            wire = f"M{x - GAP:g} {start}h{GAP // 2}V{end}H{x:g}"
            SubElement(root, "path", d=wire, fill="none", stroke=BORDER)
        box = {"x": f"{x:g}", "y": str(y), "width": f"{width:g}", "height": str(height), "rx": "6"}
        SubElement(root, "rect", box, fill=FILL, stroke=BORDER)
        first = y + (height - LINE_HEIGHT * len(lines[chain])) // 2 + LINE_HEIGHT - 3
        for row, line in enumerate(lines[chain]):
            place = {"x": f"{x + width / 2:g}", "y": str(first + LINE_HEIGHT * row)}
            SubElement(root, "text", place, fill=MUTED if row else INK).text = line
    return tostring(root, encoding="unicode")


def _wrapped(summary: str) -> list[str]:
    lines = [
        printable(part, 2 * _LETTERS_IN_A_LINE)
        for line in summary.splitlines()
        for part in wrap(line, _LETTERS_IN_A_LINE, subsequent_indent="    " * line.startswith(" "))
    ]
    return lines if len(lines) <= _MOST_CAPTION_LINES else [*lines[: _MOST_CAPTION_LINES - 1], "…"]


def _distinction(chain: Chain, trie: FoldedTrie, key_of: KeyOf) -> str:
    """What tells it from the branches beside it that start with the same op, such as a shape."""
    if chain.parent is None:
        return ""
    own = op_of(chain.nodes[0])
    beside = (op_of(other.nodes[0]) for other in trie.chains if other.parent is chain.parent)
    keys = [dict(key_of(op)) for op in beside if op.op == own.op]
    differing = (text for name, text in key_of(own) if any(key.get(name) != text for key in keys))
    return printable(next(differing, ""), _LONGEST_NAME)


def _counted(count: int, one: str, several: str) -> str:
    return f"{count:,} {one if count == 1 else several}"


def _lines_of(chain: Chain, distinction: str) -> list[str]:
    first, hidden, more = chain.nodes[0], chain.branches - chain.shown, len(chain.nodes) - 1
    name = printable(short_name(op_of(first).op), _LONGEST_NAME) if chain.parent else "start"
    lines = [f"{name} {distinction}".rstrip()]
    lines += [f"and {_counted(more, 'more op', 'more ops')}"] * (more > 0)
    lines += [_counted(first.hit_counter, "hit", "hits")] * bool(chain.parent)
    return lines + [f"{_counted(hidden, 'branch', 'branches')} not drawn"] * (hidden > 0)


def _cells(chains: list[Chain]) -> dict[Chain, tuple[int, int]]:
    """Each chain's column and row. A first branch stays in its parent's row."""
    cells, row, pending = {}, 0, [(chains[0], 0)]
    while pending:
        chain, column = pending.pop()
        cells[chain] = column, row
        branches = [(other, column + 1) for other in reversed(chains) if other.parent is chain]
        pending += branches
        row += not branches
    return cells
