"""The static picture: what was measured along the running order, or else the lowered graph."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from jitviz.lowering.core.findings import Accuracy
from jitviz.lowering.core.handles import HandleTable, NamedKernel
from jitviz.views.dot import printable
from jitviz.views.graph.overview import short_name
from jitviz.views.graph.picture import FONT, MUTED
from jitviz.views.lowered.structure import kernel_graph
from jitviz.views.trace.feed import GraphFeed

WIDTH, MARGIN, ROW_HEIGHT = 720, 16, 18
PLOT_TOP, PLOT_HEIGHT = 36, 70
LISTED_KERNELS = 5
DECADES = 5  # below an error of 1
INK, BAR, INFINITE = "#1f2328", "#f2662f", "#e5484d"


class _Chart(NamedTuple):
    title: str
    amounts: list[float]  # by kernel
    heights: list[float]  # from 0 to 1
    unit: str = ""


def of(table: HandleTable, samples: Mapping[str, str] | None = None) -> str | None:
    """Of several methods it shows the least accurate. `samples` words each one's samples."""
    findings = table.findings
    for method in sorted(table.graphs, key=lambda name: -(findings.of(name).output_error or 0)):
        kernels = table.kernels_of(method)
        errors = _errors(findings.of(method), kernels, (samples or {}).get(method, ""))
        if chart := errors or _times(table, kernels):
            name = f"{table.type_name}.{method}" if len(table.graphs) > 1 else table.type_name
            return _draw(table, name, kernels, chart)
    first = next(iter(table.graphs), None)
    return GraphFeed(kernel_graph(table, first)).picture() if first else None


def _errors(found: Accuracy, kernels: Sequence[NamedKernel], samples: str) -> _Chart | None:
    rows = {h: row for h, row in found.rows.copy().items() if not math.isnan(row.own_error)}
    output = found.output_error
    measured = [[rows[h].own_error for h in kernel.handles if h in rows] for kernel in kernels]
    if not any(measured):
        return None
    errors = [max(own, default=0.0) for own in measured]
    heights = [min(max(1 + math.log10(e) / DECADES, 0), 1) if e else 0 for e in errors]
    verdict = "" if output is None else f". The output is off by {output:#.2g}{samples}"
    return _Chart(f"each kernel's own error, on a log scale{verdict}", errors, heights)


def _times(table: HandleTable, kernels: Sequence[NamedKernel]) -> _Chart | None:
    times = [table.findings.times.get(kernel.name, 0.0) for kernel in kernels]
    if not (longest := max(times, default=0)):
        return None
    title = f"each kernel's time, {sum(times):,.0f} µs in all"
    return _Chart(title, times, [time / longest for time in times], " µs")


def _draw(table: HandleTable, name: str, kernels: Sequence[NamedKernel], chart: _Chart) -> str:
    worst = sorted(range(len(kernels)), key=lambda at: -chart.amounts[at])[:LISTED_KERNELS]
    floor = PLOT_TOP + PLOT_HEIGHT
    height = floor + ROW_HEIGHT * len(worst) + MARGIN + 4
    size = {"width": str(WIDTH), "height": str(height)}
    font = {"font-family": f"{FONT}, sans-serif", "font-size": "11"}
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg"} | size | font)
    SubElement(root, "rect", size, fill="white")

    def write(text: str, x: int, y: int, longest: int, colour: str = INK) -> None:
        SubElement(root, "text", x=str(x), y=str(y), fill=colour).text = printable(text, longest)

    write(f"{name}: {chart.title}", MARGIN, 22, 120)
    for colour, path in _bars(chart, floor).items():
        SubElement(root, "path", d=path, fill=colour)
    SubElement(root, "path", d=f"M{MARGIN} {floor}H{WIDTH - MARGIN}", stroke=MUTED)
    for row, at in enumerate(worst, start=1):
        node, y = table.leading_node(kernels[at].handles), floor + 4 + ROW_HEIGHT * row
        site = f"{node.site.source.title.rpartition('/')[2]}:{node.site.line}" if node.site else ""
        write(f"{float(f'{chart.amounts[at]:.3g}'):,g}{chart.unit}", MARGIN, y, 12)
        write(short_name(node), 96, y, 22)
        write(node.scope.path, 236, y, 52, MUTED)
        write(site, 550, y, 28, MUTED)
    return tostring(root, encoding="unicode")


def _bars(chart: _Chart, floor: int) -> dict[str, str]:
    """Paths by colour. Kernels that would share a pixel share the bar of the tallest."""
    count = len(chart.amounts)
    bars = min(count, WIDTH // 2)
    pitch = (WIDTH - 2 * MARGIN) / bars
    paths = {BAR: "", INFINITE: ""}
    for bar in range(bars):
        sharing = range(bar * count // bars, (bar + 1) * count // bars)
        at = max(sharing, key=chart.amounts.__getitem__)
        x, rise = MARGIN + bar * pitch, chart.heights[at] * PLOT_HEIGHT
        colour = BAR if math.isfinite(chart.amounts[at]) else INFINITE
        paths[colour] += f"M{x:.1f} {floor}v-{rise:.1f}h{pitch * 0.8:.1f}V{floor}Z"
    return paths
