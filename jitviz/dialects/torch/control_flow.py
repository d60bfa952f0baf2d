"""How the control flow of torch.export and TorchScript runs its bodies.

A node of torch.export has PyTorch's arguments, less the bodies, which are its subgraphs in order.
One of TorchScript has, after its own arguments, what each block reads from outside.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from jitviz.dialects.flow import (
    Branches,
    Call,
    Flow,
    Loop,
    Port,
    carried_ports,
    exits_in_order,
    plain_ports,
)
from jitviz.dialects.registry import dialect_named
from jitviz.errors import require
from jitviz.ir import Node, Symbol


def _cond(node: Node) -> Flow:
    condition, operands = node.args
    return Branches([plain_ports(operands)] * 2, exits_in_order(node), condition)


def _while_loop(node: Node) -> Flow:
    carried, fixed = node.args
    return Loop([carried_ports(carried) + plain_ports(fixed)] * 2, exits_in_order(node))


def _scan(node: Node) -> Flow:
    carried, scanned, fixed = [(), *node.args][-3:]  # a map carries nothing
    ports = [*carried_ports(carried), *(Port(item, axis=0) for item in scanned)]
    return Loop([ports + plain_ports(fixed)], exits_in_order(node, stacked_from=len(carried)))


def _autocast(node: Node) -> Flow:
    device, dtype, is_on, _, *operands = node.args

    def context() -> AbstractContextManager[object]:
        chosen: Any = dialect_named("torch").literal(dtype.name) if type(dtype) is Symbol else dtype
        return require("torch", "torch").autocast(device, chosen, is_on, cache_enabled=False)

    return Call([plain_ports(operands)], exits_in_order(node), context)


def _script_if(node: Node) -> Flow:
    outside = iter(node.args[1:])
    return Flow([plain_ports(list(islice(outside, len(body.inputs)))) for body in node.subgraphs])


def _script_loop(node: Node) -> Flow:
    state, outside = node.args[2 : 2 + len(node.outputs)], node.args[2 + len(node.outputs) :]
    return Flow([[Port(counts=True), *carried_ports(state, first=1), *plain_ports(outside)]])


EXPORTED_FLOWS: dict[str, Callable[[Node], Flow]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while_loop,
    "higher_order.scan": _scan,
    "higher_order.map_impl": _scan,
    "higher_order.wrap_with_autocast": _autocast,
}
FLOWS = EXPORTED_FLOWS | {"prim.If": _script_if, "prim.Loop": _script_loop}
