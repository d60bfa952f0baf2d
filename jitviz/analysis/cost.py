"""Estimates of what a node costs, from its op and types alone."""

from jitviz.dialects import op_info
from jitviz.dialects.flow import GLUE
from jitviz.ir import Node


def output_bytes(node: Node) -> int:
    """The memory that the node's outputs add. Views, and arrays changed in place, add none."""
    if _only_directs(node):
        return 0
    return sum(value.type.size * value.type.itemsize for value in node.outputs if not value.base)


def flops(node: Node) -> int:
    return 0 if _only_directs(node) else op_info(node.op).flops(node)


def _only_directs(node: Node) -> bool:
    """What a loop or branch costs is counted at the ops in its bodies."""
    return bool(node.subgraphs) or node.op.startswith(GLUE)
