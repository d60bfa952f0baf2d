"""From a target inside a body to patches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jitviz.analysis.bodies.flat import Called
from jitviz.analysis.targets import Target, Targets
from jitviz.dialects import flow_of
from jitviz.errors import PatchError, UsageError
from jitviz.ir import Graph, Kind, Node, Scope
from jitviz.ir.nesting import Rounds
from jitviz.runtime.patches import InnerPatch, Patch
from jitviz.traces.data import RunData
from jitviz.traces.interior import Interior
from jitviz.traces.patches import patch_of, patches_of

_Place = tuple[Graph, Target, Rounds | None]


def all_patches(data: RunData, replacements: Mapping[Any, object]) -> list[Patch]:
    """In running order."""
    interior = data.interior()
    if interior is None or not isinstance(replacements, Mapping):
        return patches_of(data.graph, replacements)

    def depth(name: int | str) -> float:
        """At one node, an op's patch goes first, and then that of the innermost call."""
        return -math.inf if interior.named(name) else -interior.scopes_at(str(name))[0].id

    inner, outer = {}, {}
    for name, item in replacements.items():
        if (own := _outer_name(interior, name)) is None:
            inner[name] = item
        else:
            outer[own] = item
    patches = [_inner_patch(data, interior, name, inner[name]) for name in sorted(inner, key=depth)]
    return sorted([*patches, *patches_of(data.graph, outer)], key=lambda patch: patch.at)


def _outer_name(interior: Interior, name: int | str) -> int | str | None:
    """What the graph itself calls a target, unless that is in a body. Calls there count too."""
    if not interior.is_inside(name):
        return name
    if interior.named(name):
        return None
    path = interior.scopes_at(str(name))[0].path
    if path != name:
        graph, scope, _ = _call_of(interior, name)
        return Targets(graph).path_of(scope) if graph is interior.nesting.graph else None
    if interior.is_outside(path):
        raise UsageError(f"{path!r} is called in a body and outside it: choose by its #number")
    return None


def _call_of(interior: Interior, name: int | str) -> Called:
    call = Targets(interior.unrolled.graph).find(interior.in_unrolled(name))
    assert isinstance(call, Scope)
    return interior.unrolled.called[call]


def _inner_patch(data: RunData, interior: Interior, name: int | str, replacement: object) -> Patch:
    """As a forward hook would, it applies whenever the op runs: in every round, in either branch.

    To the graph itself it is a patch that leaves the outputs of the node around it as they come.
    """
    nesting, places = interior.nesting, _places(interior, name)
    title = places[0][1].name
    holders = [holder.node for _, target, _ in places for holder in nesting.holders(target.at)]
    outermost = {nesting.outermost(target.at) for _, target, _ in places}
    if len(outermost) > 1 or len({body for body, _, _ in places}) < len(places):
        raise UsageError(
            f"{name!r} names {len(places)} places: choose a call by its #number, or a node's id"
        )
    (node,) = outermost
    patch = Patch(title, places[0][1].stack, node.outputs, node.id, list)
    for holder in holders:
        if not flow_of(holder).is_interpreted:
            raise patch.refusal(f"it lies in {nesting.described(holder)}, which runs as one op")
    if node.id in data.value_store.random_states or not node.outputs:
        cause = "draws random numbers" if node.outputs else "gives no array"
        raise patch.refusal(f"it lies in {nesting.described(node)}, which {cause}")
    inside = (InnerPatch(body, patch_of(body, at, replacement), only) for body, at, only in places)
    return replace(patch, inside=tuple(inside))


def _places(interior: Interior, name: int | str) -> list[_Place]:
    if nodes := interior.named(name):
        return [_of_node(interior, node) for node in nodes]
    assert isinstance(name, str)
    scopes = interior.scopes_at(name)
    if scopes[0].path == name:
        calls = [(*interior.inlined.called[scope][:2], None) for scope in scopes]
    else:
        calls = [_call_of(interior, name)]  # type: ignore[list-item]
    return [
        (body, Targets(body).of_scope(scope)._replace(name=repr(name)), rounds)
        for body, scope, rounds in calls
    ]


def _of_node(interior: Interior, node: Node) -> _Place:
    title = interior.nesting.described(node)
    if node.kind in (Kind.INPUT, Kind.CONSTANT):
        raise PatchError(
            f"cannot patch {title}: it is an input or weight of a body. "
            "Patch the op that makes it, or one that reads it."
        )
    return interior.nesting.holder[node].body, Target(title, node.outputs, node), None
