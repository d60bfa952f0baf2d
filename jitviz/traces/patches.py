"""From what a user gives `Trace.patched` to patches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jitviz.analysis.patch_reach import reads_around, written_in_place
from jitviz.analysis.saved_outputs import saved_outputs
from jitviz.analysis.targets import Target, Targets
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir import PARAMETER, Array, Form, Graph, Kind, Node, Value
from jitviz.runtime.patches import Patch, own_copy


def patches_of(graph: Graph, replacements: Mapping[Any, object]) -> list[Patch]:
    """In running order. At one node, an inner call's patch goes before an outer call's."""
    if not isinstance(replacements, Mapping):
        raise UsageError(
            "patched takes a dict from targets to arrays or functions, "
            f"not a {type(replacements).__name__}"
        )
    targets = Targets(graph)
    pairs = [(targets.resolve(target), item) for target, item in replacements.items()]
    pairs.sort(key=lambda pair: (pair[0].at.id, -pair[0].scope.id if pair[0].scope else -np.inf))
    return [patch_of(graph, target, item) for target, item in pairs]


def patch_of(graph: Graph, target: Target, replacement: object) -> Patch:
    in_place = written_in_place(graph, target)
    patch = Patch(target.name, target.stack, target.values, target.at.id, list, in_place)
    if all(value.type.form is Form.GENERATOR for value in target.values):
        raise patch.refusal("it gives no array")
    if reads_around(graph, patch):
        raise patch.refusal("it is a view, and a later op reads the memory around it")
    if twin := _twin_of(graph, target.at):
        raise patch.refusal(
            f"it is the same array as {twin.label or f'node {twin.id}'}, and the trace cannot "
            "tell their uses apart. Trace again with a copy for each argument"
        )
    main = main_outputs(graph, target.values)
    if callable(replacement):
        return replace(patch, change=partial(_call, patch, main, replacement))
    # Copies, so that the user's arrays stay theirs to change.
    given = [own_copy(item) for item in _one_for_each(patch, main, replacement)]
    return replace(patch, change=partial(_filled_in, given))


def _twin_of(graph: Graph, node: Node) -> Node | None:
    """Another input that is the very same array, as in `attention(x, x, x)`."""
    for node_id, layout in graph.layouts.items() if node.kind is Kind.INPUT else ():
        if layout.repeats is not None and node.id in (node_id, layout.repeats):
            return graph.nodes[layout.repeats if node.id == node_id else node_id]
    return None


def main_outputs(graph: Graph, values: Sequence[Value]) -> list[Value]:
    """Of a node's outputs, those that the program uses: a norm's result, and not its mean."""
    if len(values) == 1:
        return list(values)
    maker, saved = graph.nodes[values[0].node], saved_outputs(graph)
    later = [node for node in graph.nodes[maker.id + 1 :] if node.id not in saved]
    used = {value for node in later if node.stage == maker.stage for value in node.operands}
    used.update(graph.returned)
    return [
        value
        for value in values
        if value in used
        and value.type.form is not Form.GENERATOR
        and not (maker.writes and graph.nodes[value.buffer.node].op == PARAMETER)
    ]


def _call(
    patch: Patch, main: list[Value], function: Callable[[Any], object], olds: list[Array]
) -> list[Array]:
    copies = [own_copy(old) for old in olds]
    given = copies[0] if len(copies) == 1 else tuple(copies)
    try:
        result = function(given)
    except Exception as error:
        error.add_note(f"It was raised by the patch of {patch.name}.\n{patch.stack or ''}".rstrip())
        raise
    # As from a forward hook, None stands for the copy, which the function may have changed.
    return copies if result is None else _filled_in(_one_for_each(patch, main, result), olds)


def _one_for_each(patch: Patch, main: list[Value], given: object) -> list[Array | None]:
    """An item for each of the patch's values. None leaves that output as it is."""
    count = len(patch.values)
    if count > 1 and isinstance(given, tuple | list) and len(given) == count:
        return [item if item is None else _as_array(patch, item) for item in given]
    if count > 1 and (len(main) != 1 or dialect_of(given) is None):
        raise patch.refusal(f"it has {count} outputs, so give a tuple of {count} arrays")
    return [_as_array(patch, given) if value in main else None for value in patch.values]


def _as_array(patch: Patch, given: object) -> Array:
    if dialect_of(given) is not None:
        return given
    if type(given) in (bool, int, float, complex):
        return np.asarray(given)
    raise patch.refusal(f"its replacement is a {type(given).__name__}, not an array")


def _filled_in(given: list[Array | None], olds: list[Array]) -> list[Array]:
    return [old if new is None else new for new, old in zip(given, olds, strict=True)]
