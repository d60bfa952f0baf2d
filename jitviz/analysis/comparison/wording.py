"""What a comparison found, in plain sentences."""

import math

from jitviz.analysis.comparison.divergence import Cause, Divergence
from jitviz.analysis.comparison.run import Run
from jitviz.ir import Value

SIDES = ("first", "second")
_MOST_NAMED = 5
_MANY_SUSPECTS = 60


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def result_path(path: str) -> str:
    return f"result{path}" if path[:1] in ("", "[") else path


def result_name(run: Run, name: str) -> str:
    return result_path(name) if name in run.returned else name


def _described(run: Run, value: Value) -> str:
    node = run.nodes[value.node]
    name = node.label if run.is_source(value) and node.label else run.known_op(node.id)
    scope = f" in {node.scope.path}" if node.scope.path and not run.is_source(value) else ""
    return f"{name}{scope} ({run.number_of(node.id)})"


def _lines(run: Run, node_ids: tuple[int, ...]) -> str:
    """Or the ops, for a file that tells no lines."""
    nodes = [run.nodes[node_id] for node_id in node_ids]
    places = [f"{site.source.title}:{site.line}" for node in nodes if (site := node.site)]
    ops = [f"{run.known_op(at)} (node {run.known_id(at)})" for at in node_ids]
    return listed(list(dict.fromkeys(places or ops)))


def sentences(found: Divergence, run: Run, other_run: Run) -> list[str]:
    said = _finding(found, run, other_run)
    suspects = found.suspects, found.other_suspects
    for side, node_ids, whose in zip((run, other_run), suspects, SIDES, strict=True):
        if escape := side.escape_before(node_ids):
            said.append(
                f"The {whose} run's data left the trace at {_lines(side, (escape.id,))}, and may "
                "have come back as a constant, so the cause may be in code that was not traced."
            )
    return said


def _finding(found: Divergence, run: Run, other_run: Run) -> list[str]:
    pair, origin = found.pair, found.origin
    first, second = _described(run, origin.value), _described(other_run, origin.other)
    both = f"the two runs' {first}" if first == second else f"{first} and {second}"
    error = f"{origin.error:.2g}"
    if origin.severity > origin.error:
        error = f"{origin.severity:.2g} in one of the joined parts ({error} over all)"
    shapes = f"{list(run.shapes[origin.value])} and {list(other_run.shapes[origin.other])}"
    by = f"differ by {error}"
    if math.isinf(origin.error):
        by = "differ in their NaN or infinity" if origin.axes else f"have the shapes {shapes}"
    match found.kind:
        case Cause.INPUTS | Cause.WEIGHTS:
            return [f"The {found.kind} differ: {both} {by}."]
        case Cause.ROUNDING:
            return [
                "The runs drift apart by rounding: the error builds up, and no step is at fault.",
                f"It first passes the tolerance at {both}, which {by}.",
            ]
        case Cause.RANDOM:
            said = [f"The runs part where random numbers are drawn: {both} {by}."]
        case Cause.FAULT | Cause.SHAPE if math.isinf(origin.error):
            said = [f"The runs part at {both}, which {by}."]
        case _:
            jump = f"the error jumps from {found.error_before:.2g} to {error}"
            said = [f"The runs part at one place: {jump} at {both}."]
    if pair is not origin:
        said.append(f"It passes the tolerance only at {_described(run, pair.value)}.")
    if min(len(found.suspects), len(found.other_suspects)) > _MANY_SUSPECTS:
        said.append("No value of the long stretch before that has a match, so the place is rough.")
    lines = _lines(run, found.suspects), _lines(other_run, found.other_suspects)
    if lines[0] == lines[1]:
        return [*said, f"Look at {lines[0]}."]
    return [*said, f"Look at {lines[0]} in the first run, and at {lines[1]} in the second."]
