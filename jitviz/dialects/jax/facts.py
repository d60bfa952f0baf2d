"""The facts of JAX's primitives."""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

from jitviz.dialects.facts import OpInfo, named
from jitviz.dialects.flow import Branches, Exit, Flow, Loop, Port, carried_ports, plain_ports
from jitviz.dialects.jax import names
from jitviz.ir import Node, Value

# What other libraries call these, since the shared facts go by those names.
_STEMS = {
    **{f"reduce_{name}": name for name in ("sum", "prod")},
    **dict.fromkeys(names.IDENTITIES | {"random_clone"}, "identity"),
    **dict.fromkeys(("convert_element_type", "bitcast_convert_type"), "astype"),
    **dict.fromkeys(("random_wrap", "random_unwrap"), "astype"),
    **dict.fromkeys(("dynamic_slice", "unstack"), "slice"),
    **dict.fromkeys(("empty", "empty2"), "zeros"),  # XLA fills them
    **{"dot_general": "tensordot", "conv_general_dilated": "convolution", "logistic": "sigmoid"},
    **{"broadcast_in_dim": "broadcast_to", "select_n": "where", "iota": "arange", "rev": "flip"},
    **{"add_any": "add", "integer_pow": "pow", "dynamic_update_slice": "setitem"},
    **{"triangular_solve": "solve", "lu": "solve", "max": "maximum", "min": "minimum"},
}


class JaxOpInfo(OpInfo):
    rearranges = named("reshape", "transpose", "squeeze")
    stands_for_operand = named("reshape", "transpose", "squeeze", "broadcast_to")

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.primitive = op.removeprefix("jax.")
        self.stem = _STEMS.get(self.primitive, self.stem)
        self._alike = OpInfo(f"jax.{self.stem}")

    @property
    def is_array_op(self) -> bool:
        return self.primitive in names.KNOWN

    @cached_property
    def category(self) -> str:
        return self._alike.category

    @property
    def is_plumbing(self) -> bool:
        return self._alike.is_plumbing and self.primitive != "stop_gradient"

    def flops(self, node: Node) -> int:
        if self.primitive in names.FLOWS or self.stem == "broadcast_to":
            return 0
        with suppress(LookupError, TypeError, ZeroDivisionError):  # a file may hold anything
            if (terms := self._terms(node)) is not None:
                return 2 * node.outputs[0].type.size * terms
        return super().flops(node)

    def _terms(self, node: Node) -> int | None:
        """How many products each element of the output sums."""
        shapes: list[Any] = [item.type.shape if type(item) is Value else () for item in node.args]
        if self.primitive == "dot_general":
            return math.prod(shapes[0][axis] for axis in node.kwargs["dimension_numbers"][0][0])
        if self.primitive == "conv_general_dilated":
            kernel = shapes[1]
            return math.prod(kernel) // kernel[node.kwargs["dimension_numbers"]["rhs_spec"][0]]
        return None

    def flow(self, node: Node) -> Flow | None:
        """`closed` counts, for each body, the last arguments that are arrays baked into it."""
        args, settings = list(node.args), node.kwargs
        closed: list[list[Port]] = []
        for count in reversed(settings.get("closed", [0] * len(node.subgraphs))):
            closed.insert(0, plain_ports(args[len(args) - count :]))
            del args[len(args) - count :]
        exits = list(map(Exit, range(len(node.outputs))))
        if self.primitive == "cond":
            last, ports = len(closed) - 1, [[*plain_ports(args[1:]), *own] for own in closed]
            return Branches(ports, exits, args[0], lambda index: min(max(index, 0), last))
        if self.primitive == "while":
            first = settings["cond_nconsts"]
            second = first + settings["body_nconsts"]
            state = carried_ports(args[second:])
            test = [*plain_ports(args[:first]), *state, *closed[0]]
            return Loop([test, [*plain_ports(args[first:second]), *state, *closed[1]]], exits)
        if self.primitive == "scan":
            first, carried, reverse = map(settings.__getitem__, _SCAN_SETTINGS)
            state = carried_ports(args[first : first + carried])
            rows = [Port(item, axis=0, reverse=reverse) for item in args[first + carried :]]
            exits[carried:] = [Exit(item.result, 0, reverse) for item in exits[carried:]]
            body = [*plain_ports(args[:first]), *state, *rows, *closed[0]]
            return Loop([body], exits, settings["length"])
        return None


_SCAN_SETTINGS = ("num_consts", "num_carry", "reverse")
