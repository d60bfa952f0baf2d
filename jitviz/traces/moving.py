"""Putting a graph from a file on the devices of this machine."""

import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from jitviz.dialects import LIBRARIES, Dialect, dialect_named, op_info
from jitviz.errors import JitvizWarning, MissingExtraError, UsageError
from jitviz.ir import ArrayType, Form, Graph, Node, Obstacle, Value, map_leaves
from jitviz.ir.devices import HOST, held_on, is_accelerator, kind_of, ran_on
from jitviz.ir.passes import last_writers


@dataclass
class Move:
    """Where one library's arrays go, by the device that the file has them on."""

    dialect: Dialect
    targets: dict[str, str] = field(default_factory=dict)
    warning: str = ""  # if they go elsewhere than the file or the user asked for

    def changes_kind(self, device: str) -> bool:
        return kind_of(self.targets.get(device, device)) != kind_of(device)

    def takes(self, library: str, device: str, *, is_generator: bool) -> bool:
        """One kind of device cannot use the state of another's generator."""
        is_stuck = is_generator and self.changes_kind(device)
        return library == self.dialect.name and device in self.targets and not is_stuck

    def announce(self, notices: list[str]) -> None:
        text = self.warning
        if any(map(self.changes_kind, self.targets)):
            sources, targets = _listed(self.targets), _listed(self.targets.values())
            text = text or f"This was recorded on {sources}, and is loaded onto {targets}."
            text += " Values are computed again there, so their last digits may differ."
        notices += [text] * bool(text)
        if self.warning:
            warnings.warn(text, JitvizWarning, stacklevel=5)


def _listed(devices: Collection[str]) -> str:
    return " and ".join("the CPU" if name == HOST else name for name in sorted(set(devices)))


def plan_move(library: str, used: Collection[str], wanted: object) -> Move:
    """What was on an accelerator goes to `wanted`. If nothing was, what was on the CPU does."""
    dialect = dialect_named(library)
    move = Move(dialect)
    sources = sorted(filter(is_accelerator, used))
    if wanted is None:
        move.targets = {name: HOST for name in sources if dialect.find_device(name) is None}
        if move.targets:
            lacked = f"{_listed(move.targets)}, which this machine lacks"
            move.warning = f"This was recorded on {lacked}, so it is loaded onto the CPU."
        return move
    name = dialect.device_name(wanted)
    target = dialect.find_device(name)
    if target is None:
        move.warning = f"This machine has no device {name}, so the file is loaded onto the CPU."
    move.targets = {item: target or HOST for item in sources or [HOST] if item != (target or HOST)}
    return move


def plan_moves(types: Collection[ArrayType], wanted: object) -> Iterator[Move]:
    """A library is imported only if something may have to move."""
    movable = [kind for kind in types if LIBRARIES[kind.library].has_devices]
    stays_on_host = wanted is None or str(wanted) == HOST
    if not movable and not stays_on_host:
        raise UsageError(f"device={wanted!r} does not apply: this trace's arrays have no device")
    for library in sorted({kind.library for kind in movable}):
        used = {kind.device for kind in movable if kind.library == library}
        if not stays_on_host:
            yield plan_move(library, used, wanted)
        elif any(map(is_accelerator, used)):
            with suppress(MissingExtraError):  # it can be viewed all the same
                yield plan_move(library, used, wanted)


def move_graph(graph: Graph, move: Move) -> None:
    """Change the types and the ops' arguments, and note on each node where it ran."""

    @cache
    def moved(kind: ArrayType) -> ArrayType:
        is_taken = move.takes(kind.library, kind.device, is_generator=kind.form is Form.GENERATOR)
        return kind._replace(device=move.targets[kind.device]) if is_taken else kind

    def moved_literal(leaf: object) -> object:
        return move.dialect.moved_literal(leaf, move.targets)

    note_origins(graph, move)
    for node in graph.nodes:
        for value in node.outputs:
            value.type = moved(value.type)
        node.args = map_leaves(node.args, moved_literal)
        if node.kwargs:
            node.kwargs = map_leaves(dict(node.kwargs), moved_literal)
        if move.changes_kind(HOST) and op_info(node.op).handles_random_state:
            reason = "it saves or sets the CPU's random state, and its ops now draw on a device"
            graph.obstacles.append(Obstacle(reason, node.id))
        for subgraph in node.subgraphs:
            move_graph(subgraph, move)


def bar_shared_generators(graph: Graph, move: Move, drew_on: Mapping[int, str]) -> None:
    """Devices that go to one place share its generator, so the program must set them together.

    `drew_on` has the device of each node that draws. Call this before the graph is moved.
    """
    places = {name: move.targets.get(name, name) for name in (HOST, *move.targets)}
    places |= {name: name for name in (*places.values(), *drew_on.values()) if name not in places}
    drawing = set(drew_on.values())
    for is_draw, nodes in groupby(graph.nodes, lambda node: node.id in drew_on):
        setters = {
            name: node
            for node in (() if is_draw else nodes)
            for name in move.dialect.generators_set_by(node, places)
        }
        for name, node in setters.items():
            if others := [at for at in drawing - setters.keys() if places[at] == places[name]]:
                reason = (
                    f"it sets the random state of {_listed([name])} but not of {_listed(others)}, "
                    f"and they now share one generator on {_listed([places[name]])}"
                )
                graph.obstacles.append(Obstacle(reason, node.id))
                return


def note_origins(graph: Graph, move: Move, origins: Mapping[str, str] | None = None) -> None:
    """`origins` gives each device's earlier one, if the graph has been moved already."""
    written = last_writers(graph.nodes)
    for node in graph.nodes:
        arrays = (*node.outputs, *node.operands)
        if all(value.type.library != move.dialect.name for value in arrays):
            continue
        devices = ran_on(node), *(held_on(node, value) for value in node.outputs)
        if origins:
            devices = tuple(origins.get(device, device) for device in devices)
        note = {"devices": devices, "may_copy": _may_copy(node, written)}
        node.imported = (node.imported or {}) | note


def _may_copy(node: Node, written: Mapping[Value, Node]) -> bool:
    """Whether nothing later could tell a view from a copy."""
    return all(written.get(value.buffer, node).id <= node.id for value in node.outputs)
