"""Pairing the eager trace's ops with the ops that were compiled, one PyTorch call at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from jitviz.analysis.sequences import align_sequences, gaps_between
from jitviz.dialects import op_info
from jitviz.dialects.torch.compiled import AtenOp, Call, Place, Step, TensorType
from jitviz.ir import PARAMETER, Graph, Kind, Node, Value, map_values
from jitviz.lowering.torch_compile.matching import (
    EXACT,
    UNMATCHED,
    computes,
    detours,
    does_work,
    fits,
    is_logged,
    match_ops,
    places_of,
)
from jitviz.lowering.torch_compile.running import GraphCall, Run, is_quiet

Owner = tuple[GraphCall, Call]
_SUM = "aten.add.Tensor"


@dataclass(eq=False)
class Links:
    """Handles are the ids of the trace's nodes."""

    matches: dict[int, str] = field(default_factory=dict)
    eager: set[int] = field(default_factory=set)
    detours: list[Place] = field(default_factory=list)  # where the two runs take other paths
    # The handles that belong to each call of a graph, by stage.
    inside: dict[tuple[GraphCall, int], set[int]] = field(default_factory=lambda: defaultdict(set))
    handles: dict[tuple[GraphCall, AtenOp], set[int]] = field(
        default_factory=lambda: defaultdict(set)
    )
    forward: dict[Owner, list[int]] = field(default_factory=lambda: defaultdict(list))
    repeats: dict[int, int] = field(default_factory=dict)  # a checkpoint's ops, and their originals
    # The values that are certainly the same in both: of ops' outputs, and of calls' results.
    values: dict[tuple[GraphCall, AtenOp, int], Value] = field(default_factory=dict)
    results: dict[Owner, Value] = field(default_factory=dict)


def link(graph: Graph, run: Run, gradients: Collection[Value] | None) -> Links:
    """`gradients` are those that the compiled run was asked for, if it was."""
    return _Linker(graph, run).link(gradients)


class _Linker:
    def __init__(self, graph: Graph, run: Run) -> None:
        self.graph, self.run, self.links = graph, run, Links()
        self.owners: dict[int, list[Owner]] = {}
        self.groups: dict[tuple[Owner, int], list[Node]] = defaultdict(list)  # by stage
        self.matched = Counter[Owner]()
        self.sums: list[tuple[GraphCall, AtenOp, Node]] = []

    def link(self, gradients: Collection[Value] | None) -> Links:
        self._take_forward()
        self._take_backward(gradients)
        expected = Counter((e.graph_call, e.call) for e in self.run.entries)
        for (owner, stage), nodes in self.groups.items():
            ops = [op for op in owner[0].graph.ops.get(owner[1], ()) if op.is_backward == stage]
            self._pair(owner, nodes, ops, is_whole=self.matched[owner] == expected[owner])
        self._check_sums()
        return self.links

    def _take_forward(self) -> None:
        links, found = self.links, match_ops(self.graph, self.run.entries)
        links.detours = detours(self.graph, self.run.entries, found)
        eager_lines = {at for entry in self.run.entries if not entry.call for at in entry.places}
        for node in self.graph.nodes:
            if node.stage or node.kind in (Kind.INPUT, Kind.CONSTANT):
                continue
            if match := found.get(node.id):
                owners = [(e.graph_call, e.call) for e in match.entries if e.graph_call and e.call]
                names = {_name(entry.op) for entry in match.entries}
                self._add(node, list(dict.fromkeys(owners)), match.how, names)
                if owners and match.how == EXACT:
                    self.matched[owners[0]] += 1
                    if match.entries[0].is_result:
                        links.results[owners[0]] = node.outputs[0]
            else:
                links.matches[node.id] = UNMATCHED
                if not is_logged(node) and self._has_run_eagerly(node, eager_lines):
                    links.eager.add(node.id)

    def _has_run_eagerly(self, node: Node, eager_lines: Collection[Place]) -> bool:
        """Of an op that no log can show, such as NumPy's: whether its line ran between graphs."""
        places = places_of(node)
        if not self.run.graph_calls or any(place in self.run.breaks for place in places):
            return True
        return any(place in eager_lines for place in places[:1])

    def _add(self, node: Node, owners: list[Owner], how: str, names: Collection[str] = ()) -> None:
        """`names` are those of the ops that a match by line has found in the calls."""
        links = self.links
        links.matches[node.id], self.owners[node.id] = how, owners
        if not owners:
            links.eager.add(node.id)
        for owner in owners:
            graph_call, call = owner
            links.inside[graph_call, node.stage].add(node.id)
            if not node.stage:
                links.forward[owner].append(node.id)
            if how == EXACT:
                self.groups[owner, node.stage].append(node)
            else:
                ops = [
                    op for op in graph_call.graph.ops.get(call, ()) if op.is_backward == node.stage
                ]
                for op in [op for op in ops if _name(op.name) in names] or ops:
                    links.handles[graph_call, op].add(node.id)

    def _take_backward(self, gradients: Collection[Value] | None) -> None:
        links, nodes = self.links, self.graph.nodes
        backward = [
            node for node in nodes if node.stage and node.kind not in (Kind.INPUT, Kind.CONSTANT)
        ]
        autograds_own = _around_backward(self.graph, backward)
        unwanted = _unwanted(self.graph, gradients)
        for node in backward:
            forward = -1 if node.forward is None else node.forward
            how = links.matches.get(forward, UNMATCHED)
            owners = [owner for owner in self.owners.get(forward, ()) if 1 in owner[0].stages]
            if node.id in unwanted:
                links.matches[node.id] = EXACT
            elif node.id in autograds_own:
                self._add(node, [], EXACT)
            elif owners and self._is_repeat(node, nodes[forward]):
                links.matches[node.id], links.repeats[node.id] = how, forward
                for graph_call, _ in owners:
                    if graph_call.is_opaque:  # which does not tell what it computes again
                        links.inside[graph_call, 1].add(node.id)
            elif owners or forward in links.eager or forward < 0:
                self._add(node, owners, how)
            elif any(owner[0].is_opaque for owner in self.owners.get(forward, ())):
                self._add(node, [], how)  # its back end left the backward pass to autograd
            else:
                links.matches[node.id] = UNMATCHED

    def _is_repeat(self, node: Node, forward: Node) -> bool:
        """Whether a checkpoint has run `forward` again, on the same values or their repeats."""

        def original(value: Value) -> tuple[int, int]:
            while is_quiet((maker := self.graph.nodes[value.node]).op) and maker.operands:
                value = maker.operands[0]
            return self.links.repeats.get(value.node, value.node), value.index

        same_op = node.op == forward.op and bool(node.operands)
        return same_op and map_values(node.args, original) == map_values(forward.args, original)

    def _pair(self, owner: Owner, nodes: list[Node], ops: list[AtenOp], is_whole: bool) -> None:
        """`is_whole`: the trace has just the ops that this call would run eagerly."""
        graph_call, links = owner[0], self.links
        nodes = [node for node in nodes if not is_quiet(node.op)]
        ops = [op for op in ops if not is_quiet(op.name)]
        pairs = _align(nodes, ops)
        for at, other in pairs:
            links.handles[graph_call, ops[other]].add(nodes[at].id)
        paired, other_paired = {at for at, _ in pairs}, {other for _, other in pairs}
        # A sum of gradients that no op here does is autograd's own, between two graphs.
        sums = {at for at, n in enumerate(nodes) if n.stage and n.op == _SUM and at not in paired}
        if not graph_call.is_opaque:
            links.eager.update(nodes[at].id for at in sums)
        left = [at for at, node in enumerate(nodes) if at not in paired | sums and computes(node)]
        other_left = [at for at, op in enumerate(ops) if at not in other_paired and _computes(op)]
        other_left = [at for at in other_left if not ops[at].is_accumulation]
        self._share(graph_call, nodes, ops, pairs, left, other_left)
        if not is_whole:
            return
        if not left and not other_left:
            for at, other in pairs:
                if computes(nodes[at]):
                    self._equate(graph_call, nodes[at], ops[other])
        if ops and nodes and nodes[-1].outputs[:1] == (links.results.get(owner),):
            result = nodes[-1].outputs[0]
            if ops[-1].types and _is_of_type(result, ops[-1].types[0]):
                links.values[graph_call, ops[-1], 0] = result

    def _share(
        self,
        graph_call: GraphCall,
        nodes: list[Node],
        ops: list[AtenOp],
        pairs: list[tuple[int, int]],
        left: list[int],
        other_left: list[int],
    ) -> None:
        """What has no twin goes with what has none on the other side, as a dropout's ops do."""
        handles, unplaced, other_unplaced = self.links.handles, set(left), set(other_left)
        for start, end, other_start, other_end in gaps_between(pairs, (0, len(nodes), 0, len(ops))):
            here = [at for at in left if start <= at < end]
            for other in (at for at in other_left if here and other_start <= at < other_end):
                handles[graph_call, ops[other]].update(nodes[at].id for at in here)
                unplaced.difference_update(here)
                other_unplaced.discard(other)
        if not other_left and not graph_call.is_opaque:  # a gradient is never left unused
            self.links.matches |= {nodes[at].id: UNMATCHED for at in unplaced if nodes[at].stage}
        for other in other_left:
            handles[graph_call, ops[other]].update(nodes[at].id for at in unplaced)
        last = [node.id for node in nodes if computes(node)][-1:] or [n.id for n in nodes[-1:]]
        for other in other_unplaced:
            if not handles[graph_call, ops[other]]:
                handles[graph_call, ops[other]].update(last)

    def _equate(self, graph_call: GraphCall, node: Node, op: AtenOp) -> None:
        """Where one side leaves some outputs out, only their types tell which is which."""
        if op.is_accumulation or (node.stage and node.op == _SUM):
            self.sums.append((graph_call, op, node))
            return
        for index, kind in enumerate(op.types):
            alike = [value for value in node.outputs if _is_of_type(value, kind)]
            own = [at for at, other in enumerate(op.types) if other == kind]
            if len(alike) == len(own) or (alike and index == 0 and not node.stage):
                self.links.values[graph_call, op, index] = alike[own.index(index)]

    def _check_sums(self) -> None:
        """A graph may sum its own gradients first, where eager began with another graph's."""
        terms: dict[object, int] = {}

        def eager_terms(value: Value, inside: set[int]) -> int:
            while (node := self.graph.nodes[value.node]).id in inside and node.is_view:
                value = node.operands[0]
            return terms.get(node, 1) if node.id in inside else 1

        def compiled_terms(step: Step) -> int:
            while step.op and step.op.is_view and step.inputs:
                step = step.inputs[0]
            return terms.get(step.op, 1)

        for graph_call in dict.fromkeys(graph_call for graph_call, _, _ in self.sums):
            inside = self.links.inside[graph_call, 1]
            for node in (self.graph.nodes[handle] for handle in sorted(inside)):
                if node.op == _SUM:
                    terms[node] = sum(eager_terms(value, inside) for value in node.operands)
            sums = [op for ops in graph_call.graph.ops.values() for op in ops if op.name == _SUM]
            for op in sorted((op for op in sums if op.is_backward), key=_position):
                terms[op] = sum(map(compiled_terms, op.steps[-1].inputs))
        for graph_call, op, node in self.sums:
            if terms.get(node) == terms.get(op) and _is_of_type(node.outputs[0], op.types[0]):
                self.links.values[graph_call, op, 0] = node.outputs[0]


def _position(op: AtenOp) -> int:
    return op.steps[-1].position


def is_only_view(node: Node) -> bool:
    """`is_view` also holds of a guard or an escape, which has no outputs."""
    return node.is_view and bool(node.outputs)


def _computes(op: AtenOp) -> bool:
    return not op.is_view and does_work(op.name)


def _is_of_type(value: Value, kind: TensorType) -> bool:
    return value.type.dtype == kind.dtype and fits(value.type.shape, kind.shape)


def _name(op: str) -> str:
    """The same for an op, and for the variant without writes that is compiled for it."""
    return re.sub(r"_functional$|_$", "", op_info(op).title)


def _align(nodes: Sequence[Node], ops: Sequence[AtenOp]) -> list[tuple[int, int]]:
    keys = [(_name(n.op), n.outputs[0].type.shape if n.outputs else None) for n in nodes]
    other_keys = [(_name(op.name), op.types[0].shape) for op in ops]

    def score(at: int, other: int) -> float:
        if keys[at][0] != other_keys[other][0]:
            return 0
        is_alike = any(_is_of_type(value, ops[other].types[0]) for value in nodes[at].outputs)
        return (4 if computes(nodes[at]) else 1) * is_alike

    return align_sequences([(keys, other_keys)], score)


def _around_backward(graph: Graph, backward: list[Node]) -> set[int]:
    """The ops with which autograd begins a pass, and those that store gradients in `.grad`."""
    found: set[int] = set()
    for node in backward:
        targets = [graph.nodes[value.buffer.node] for value in node.writes]
        if op_info(node.op).has_hidden_state:
            found.add(node.id)
            # It may first copy the gradient into the weight's layout.
            for value in node.operands[1:]:
                maker = graph.nodes[value.node]
                if maker.stage and op_info(maker.op).stem in ("detach", "clone", "copy"):
                    found.add(maker.id)
        elif (
            node.op == "aten.ones_like.default" and not graph.nodes[node.operands[0].node].stage
        ) or (op_info(node.op).accumulates and any(_is_stored(n, node) for n in targets)):
            found.add(node.id)
    return found


def _is_stored(maker: Node, writer: Node) -> bool:
    """Whether `writer` adds to a gradient from before the trace, or from an earlier pass."""
    return maker.op == PARAMETER or maker.forward != writer.forward


def _unwanted(graph: Graph, gradients: Collection[Value] | None) -> set[int]:
    """A trace also takes the gradients of inputs that ask for none. The compiled run does not."""
    if gradients is None:
        return set()
    first = next((n.id for n in graph.nodes if n.op == "aten.ones_like.default" and n.stage), 0)
    needed, pending = set(), [value.node for value in gradients]
    while pending:
        if (node_id := pending.pop()) not in needed and graph.nodes[node_id].stage:
            needed.add(node_id)
            pending += graph.nodes[node_id].inputs
    return {node.id for node in graph.nodes[first:] if node.stage and node.id not in needed}
