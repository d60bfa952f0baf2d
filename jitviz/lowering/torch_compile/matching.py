"""Finding each forward op of the eager trace in the compiled run: in a graph, or left in eager."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jitviz.analysis.sequences import align_sequences, gaps_between
from jitviz.dialects import op_info
from jitviz.dialects.torch.compiled import Place
from jitviz.dialects.torch.facts import SEEN_OPS
from jitviz.dialects.torch.private.steps import is_view
from jitviz.ir import Graph, Kind, Node, Origin
from jitviz.ir.files import origin_of
from jitviz.lowering.torch_compile.running import Entry, is_quiet, numbers_among

EXACT, BY_LINE, UNMATCHED = "exact", "line", "none"


class Match(NamedTuple):
    entries: list[Entry]
    how: str


def match_ops(graph: Graph, entries: Sequence[Entry]) -> dict[int, Match]:
    """By node id. A match is exact where the op, its shape, its line and its turn all agree."""
    ops = [node for node in graph.nodes if node.kind not in (Kind.INPUT, Kind.CONSTANT)]
    ops = [node for node in ops if not node.stage and not is_quiet(node.op)]
    stacks = [places_of(node) for node in ops]
    known = {entry.places[0] for entry in entries if entry.call and entry.places}
    loose = [(n.op, shapes_of(n)) for n in ops], [(e.op, e.shapes) for e in entries]
    lines = [_line(stack, known) for stack in stacks], [_line(e.places, known) for e in entries]
    strict = [list(zip(loose[side], lines[side], strict=True)) for side in (0, 1)]

    def is_on_its_line(at: int, other: int) -> bool:
        return lines[1][other] is None or lines[1][other] in stacks[at]

    def score(at: int, other: int) -> float:
        (op, shapes), (other_op, other_shapes) = loose[0][at], loose[1][other]
        if op != other_op or not (
            len(shapes) == len(other_shapes) and all(map(fits, shapes, other_shapes))
        ):
            return 0
        return 3 if is_on_its_line(at, other) else _shared_depth(stacks[at], entries[other]) >= 0

    pairs = align_sequences([(strict[0], strict[1]), (strict[0], strict[1])], score)
    exact = [pair for pair in pairs if is_on_its_line(*pair)]
    found = {ops[at].id: Match([entries[other]], BY_LINE) for at, other in pairs}
    found |= {ops[at].id: Match([entries[other]], EXACT) for at, other in exact}
    # One call may run the same ops in another order.
    spare = defaultdict(list)
    for other in sorted(set(range(len(entries))).difference(other for _, other in pairs)):
        spare[entries[other].graph_call, entries[other].call, strict[1][other]].append(other)
    turns, owner = dict(exact), None
    for at, node in enumerate(ops):
        if at in turns:
            owner = entries[turns[at]]
        elif owner and owner.call and (twins := spare[owner.graph_call, owner.call, strict[0][at]]):
            found[node.id] = Match([entries[twins.pop(0)]], EXACT)
    # Code may take another path while it is compiled, as optimisers and attention masks do.
    for start, end, other_start, other_end in gaps_between(exact, (0, len(ops), 0, len(entries))):
        others = entries[other_start:other_end]
        for at in range(start, end):
            depths = [_shared_depth(stacks[at], entry) for entry in others]
            if ops[at].id not in found and (deepest := max(depths)) >= 0:
                near = [entry for entry, d in zip(others, depths, strict=True) if d == deepest]
                # All eager ops share the line that called the function, which tells nothing.
                near = [e for e in near if e.call or _line(e.places, known) in stacks[at]]
                if ops[at].kind is Kind.ESCAPE:  # all that a trace has of an op such as `cond`
                    near = [entry for entry in near if not entry.op]
                if near:
                    found[ops[at].id] = Match(near, BY_LINE)
    return found


def detours(graph: Graph, entries: Sequence[Entry], found: Mapping[int, Match]) -> list[Place]:
    """The lines where one run computes what the other does not, as behind `is_compiling()`."""
    exact = {handle: match.entries[0] for handle, match in found.items() if match.how == EXACT}
    stacks: list[Sequence[Place]] = [
        places_of(node)
        for node in graph.nodes
        if not node.stage and is_logged(node) and computes(node)
        if node.id not in exact or _has_other_numbers(node, exact[node.id])
    ]
    taken = set(map(id, exact.values()))
    for entry in entries:
        is_spare = entry.op and entry.shapes and id(entry) not in taken
        if is_spare and not is_view(SEEN_OPS.get(entry.op)) and does_work(entry.op):
            stacks.append(entry.places)
    return list(dict.fromkeys(_line(stack, ()) or stack[0] for stack in stacks if stack))


def _has_other_numbers(node: Node, entry: Entry) -> bool:
    pairs = zip(numbers_among(node.args), entry.numbers, strict=False)
    return any(None not in pair and pair[0] != pair[1] for pair in pairs)


def is_logged(node: Node) -> bool:
    """Whether the compiled run's log has this op, if it ran there."""
    return (node.op.startswith("aten.") or node.op in SEEN_OPS) and not is_quiet(node.op)


def computes(node: Node) -> bool:
    return node.kind is Kind.OP and not node.is_view and does_work(node.op)


def does_work(op: str) -> bool:
    info = op_info(op)
    return not (info.is_uninitialised or info.rearranges)


def places_of(node: Node) -> list[Place]:
    return [(frame.file, frame.line) for frame in node.stack or ()]


def shapes_of(node: Node) -> tuple[Any, ...]:
    return tuple(value.type.shape for value in node.outputs[:1])


def fits(shape: Sequence[object] | None, symbolic: Sequence[int | None]) -> bool:
    if shape is None or len(shape) != len(symbolic):
        return False
    return all(
        other is None or length == other for length, other in zip(shape, symbolic, strict=True)
    )


def _line(places: Iterable[Place], known: Collection[Place]) -> Place | None:
    """The innermost that both sides can have: Dynamo leaves out most of PyTorch's own frames."""
    usable = (at for at in places if at in known or origin_of(at[0]) is not Origin.FRAMEWORK)
    return next(usable, None)


def _shared_depth(stack: Sequence[Place], entry: Entry) -> int:
    """How far from the outside the innermost line is that both ran from, or -1."""
    shared = (at for at, place in enumerate(stack) if place in entry.places)
    return len(stack) - 1 - next(shared, len(stack))
