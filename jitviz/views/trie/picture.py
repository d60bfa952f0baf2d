"""A trie's static picture: a tree of boxes that grows to the right."""

from xml.etree.ElementTree import Element, SubElement, tostring

from jitviz.trie.folding import Chain, FoldedTrie, op_of
from jitviz.trie.watch.differences import short_name
from jitviz.views.dot import printable
from jitviz.views.graph.picture import FONT, MUTED

MARGIN, PADDING, GAP, LINE_HEIGHT, LETTER_WIDTH = 4, 7, 28, 14, 6.5
INK, FILL, BORDER = "#1f2328", "#f3f6fb", "#9aa5b4"


def of(trie: FoldedTrie) -> str:
    lines = {chain: _lines_of(chain) for chain in trie.chains}
    cells = _cells(trie.chains)
    height = LINE_HEIGHT * max(map(len, lines.values())) + 2 * PADDING
    widths: dict[int, float] = {}
    for chain, (column, _) in cells.items():
        width = LETTER_WIDTH * max(map(len, lines[chain])) + 2 * PADDING
        widths[column] = max(widths.get(column, 0), width)
    lefts = [MARGIN + sum(widths[at] + GAP for at in range(column)) for column in sorted(widths)]
    tops = {chain: MARGIN + row * (height + PADDING) for chain, (_, row) in cells.items()}

    right, bottom = lefts[-1] + widths[len(lefts) - 1], max(tops.values()) + height
    size = {"width": f"{right + MARGIN:g}", "height": str(bottom + MARGIN)}
    font = {"font-family": f"{FONT}, sans-serif", "font-size": "11", "text-anchor": "middle"}
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"} | size | font)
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


def _lines_of(chain: Chain) -> list[str]:
    first, hidden = chain.nodes[0], chain.branches - chain.shown
    lines = [printable(short_name(op_of(first).op), 40) if chain.parent else "start"]
    lines += [f"and {len(chain.nodes) - 1:,} more ops"] * (len(chain.nodes) > 1)
    lines += [f"{first.hit_counter:,} hits"] * bool(chain.parent)
    return lines + [f"{hidden:,} more branches"] * (hidden > 0)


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
