"""How `If`, `Loop` and `Scan` run their bodies. In doubt, as ONNX Runtime does."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jitviz.dialects.flow import Branches, Exit, Flow, Loop, Port, carried_ports, plain_ports
from jitviz.ir import Node, Value

_FIRST_SCAN_WITHOUT_BATCH = 9


def flow_of(node: Node) -> Flow:
    imported = node.imported
    inputs = node.args[: imported["inputs"]]
    outside = [plain_ports([node.args[at] for at in places]) for _, places in imported["graphs"]]
    given = [at for at, name in enumerate(imported["outputs"]) if name]
    if node.op == "onnx.If":
        then = [name for name, _ in imported["graphs"]].index("then_branch")
        exits = list(map(Exit, given))
        return Branches(outside, exits, inputs[0], lambda truth: then if truth else 1 - then)
    if node.op == "onnx.Loop" and (loop := _loop(node, inputs, outside[0], given)):
        return loop
    if node.op == "onnx.Scan" and imported["opset"] >= _FIRST_SCAN_WITHOUT_BATCH:
        return _scan(node, inputs, outside[0], given)
    counts = (len(body.inputs) for body in node.subgraphs)
    return Flow(
        [[Port()] * (n - len(ports)) + ports for n, ports in zip(counts, outside, strict=True)]
    )


def _loop(node: Node, inputs: Sequence[Any], outside: list[Port], given: list[int]) -> Loop | None:
    """Its body takes the round, the condition and the state, and gives the last two and rows."""
    trips, condition, *state = [*inputs, None, None][: max(len(inputs), 2)]
    shape = node.subgraphs[0].inputs[1].outputs[0].type.shape
    if type(condition) is not Value:
        condition = np.ones([1] * len(shape or ()), bool)
    elif None not in (shape, condition.type.shape) and len(shape or ()) != len(
        condition.type.shape or ()
    ):
        return None  # ONNX Runtime reshapes it for the body
    ports = [Port(counts=True), *carried_ports([condition, *state]), *outside]
    exits = [Exit(at + 1, axis=None if at < len(state) else 0) for at in given]
    return Loop([ports], exits, trips, goes_on=0)


def _scan(node: Node, inputs: Sequence[Any], outside: list[Port], given: list[int]) -> Loop:
    def setting(name: str, at: int) -> int:
        return node.kwargs[name][at] if name in node.kwargs else 0

    states = len(inputs) - node.kwargs["num_scan_inputs"]
    scanned = [
        Port(item, None, setting("scan_input_axes", at), bool(setting("scan_input_directions", at)))
        for at, item in enumerate(inputs[states:])
    ]
    exits = [Exit(at) for at in given if at < states] + [
        Exit(at, setting("scan_output_axes", row), bool(setting("scan_output_directions", row)))
        for at in given
        if (row := at - states) >= 0
    ]
    return Loop([[*carried_ports(inputs[:states]), *scanned, *outside]], exits)
