"""Estimates of what a node costs, from its op and types alone."""

from jitviz.dialects import op_info
from jitviz.ir import Node


def output_bytes(node: Node) -> int:
    """The memory that the node's outputs add. Views, and arrays changed in place, add none."""
    return sum(value.type.size * value.type.itemsize for value in node.outputs if not value.base)


def flops(node: Node) -> int:
    return op_info(node.op).flops(node)
