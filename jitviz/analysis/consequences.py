"""Which differences only follow from an earlier one, as other shapes do from another stride."""

from collections.abc import Iterable, Sequence

from jitviz.analysis.arguments import changed_arguments
from jitviz.ir import CONSTANT, ArrayType, Kind, Node, Value, leaves_in

# A length, dtype or device, as it was and as it is.
Shift = tuple[object, object]


class Consequences:
    """Call `add` with each difference in running order. A cause is an index into the changes."""

    def __init__(self) -> None:
        self._causes: tuple[dict[int, int], dict[int, int]] = {}, {}  # by node, on each side
        self._shifts: dict[int, set[Shift]] = {}  # by cause

    def add(self, cause: int, nodes: Sequence[Node], others: Sequence[Node]) -> None:
        """Note that these nodes differ because of `cause`."""
        pairs = list(zip(nodes, others, strict=False))
        shifts = _shifts(pair for a, b in pairs for pair in zip(a.outputs, b.outputs, strict=False))
        earlier = self._upstream([pair for a, b in pairs for pair in _differing_operands(a, b)])
        if earlier is not None and shifts <= self._shifts[earlier]:
            cause = min(cause, earlier)  # as an added ReLU, whose shape an earlier change explains
        for causes, side in zip(self._causes, (nodes, others), strict=True):
            causes.update((node.id, cause) for node in side)
        self._shifts.setdefault(cause, set()).update(shifts)

    def cause_of(self, node: Node, other: Node, own_weights: set[int]) -> int | None:
        """What explains what differs between two nodes, and between the weights that they read."""
        if node.op != other.op or node.kind is Kind.INPUT:
            return None
        differing = _differing_operands(node, other)
        data = [pair for pair in differing if pair[0].node not in own_weights]
        needed = _shifts(pair for pair in differing if pair not in data)
        for argument in changed_arguments(node, other):
            if data and argument.is_size:
                continue
            was, now = leaves_in(argument.was), leaves_in(argument.now)
            if len(was) != len(now) or (node.operands and not (node.is_view or argument.is_size)):
                return None
            needed |= {pair for pair in zip(was, now, strict=True) if pair[0] != pair[1]}
        if node.op == CONSTANT:
            needed = _shifts(zip(node.outputs, other.outputs, strict=True))
        if data:
            cause = self._upstream(data)
            known = _shifts(data) | (set() if cause is None else self._shifts[cause])
            return cause if needed <= known else None
        # `arange(n)` reads no array, but has the length of one that changed.
        sizing = (cause for cause, known in self._shifts.items() if needed <= known)
        return next(sizing, None) if needed and not own_weights else None

    def _upstream(self, operands: list[tuple[Value, Value]]) -> int | None:
        left, right = self._causes
        found = (left.get(value.node, right.get(partner.node)) for value, partner in operands)
        return min((cause for cause in found if cause is not None), default=None)


def _differing_operands(node: Node, other: Node) -> list[tuple[Value, Value]]:
    pairs = zip(node.operands, other.operands, strict=False)
    return [(value, partner) for value, partner in pairs if value.type != partner.type]


def _shifts(pairs: Iterable[tuple[Value, Value]]) -> set[Shift]:
    return {
        (was, now)
        for value, other in pairs
        for was, now in zip(_traits(value.type), _traits(other.type), strict=False)
        if was != now
    }


def _traits(array: ArrayType) -> tuple[object, ...]:
    return array.dtype, array.device, *(array.shape or ())[::-1]
