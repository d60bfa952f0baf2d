"""A graph as append-only columns, from which a view is sent whatever it has not seen.

Nodes that have the same op, literals and types share one row of `calls`, and ids are stored as
differences, so a node costs about fifteen bytes of JSON and compresses well.
"""

from __future__ import annotations

from typing import Any

from jitviz.analysis.cost import flops, output_bytes
from jitviz.ir import CONSTANT, ArrayType, Graph, Kind, Node, Scope, Value
from jitviz.ir.printing import format_argument
from jitviz.views.arguments import argument_rows
from jitviz.views.feed import Data
from jitviz.views.results import group_results
from jitviz.views.source_table import SourceTable, clean

Cursor = dict[str, int]

# Past this many inputs, floating-point arrays out of containers are taken for weights.
MOST_PLAIN_INPUTS = 6
MOST_RESULTS = 6
LONGEST_ERROR = 2000

_PLAIN_LITERALS = frozenset({int, str, type(None), type(...)})


def _literal_key(argument: Any, operands: list[Value]) -> object:
    """Equal for arguments that print alike. Appends the values in `argument` to `operands`."""
    kind = type(argument)
    if kind is Value:
        operands.append(argument)
        return id(argument.type), argument.index
    if kind is tuple or kind is list:
        return kind, *[i if type(i) is int else _literal_key(i, operands) for i in argument]
    if kind is slice:
        return slice, _literal_key((argument.start, argument.stop, argument.step), operands)
    if kind is dict:
        return dict, *argument, _literal_key(tuple(argument.values()), operands)
    return argument if kind in _PLAIN_LITERALS else (kind, repr(argument))


class GraphTable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources = SourceTable()
        self.columns: dict[str, list[Any]] = {
            name: []
            for name in (
                *("call", "scope", "stack", "time", "forward", "links", "weights", "notes"),
                *("calls", "types", "scopeParent", "scopeName", "scopeNames"),
            )
        }
        self.columns.update(
            frames=self.sources.frames, files=self.sources.files, lines=self.sources.lines
        )
        self.weights: set[int] = set()  # drawn inside the nodes that read them
        self._calls: dict[object, int] = {}
        self._types: dict[ArrayType, int] = {}
        self._scope_names: dict[object, int] = {}
        self._unlabelled: list[Node] = []
        self._inputs = 0
        self._consistent = True

    def __len__(self) -> int:
        return len(self.columns["call"])

    def read(self, cursor: Cursor | None = None, most: int | None = None) -> tuple[Data, Cursor]:
        """The rows since `cursor`, after taking in at most `most` more nodes."""
        self.extend(most)
        results = [
            (name, [(value.node, self._type_row(value.type)) for value in values])
            for name, values in self.results().items()
        ]
        data: Data = {"name": clean(self.graph.name), "results": results}
        for name, column in self.columns.items():
            data[name] = column[cursor[name] if cursor else 0 :]
        return data, {name: len(column) for name, column in self.columns.items()}

    def extend(self, most: int | None = None) -> None:
        if not self._consistent:
            # An interrupt left the columns uneven. The same rows come out the second time.
            GraphTable.__init__(self, self.graph)
            most = None
        self._consistent = False
        nodes = self.graph.nodes[len(self) : None if most is None else len(self) + most]
        # Read after the nodes, the scopes include those of every node.
        for scope in self.graph.scopes[len(self.columns["scopeName"]) :]:
            self._add_scope(scope)
        if nodes:
            self._add_nodes(nodes)
        self._add_labels()
        self._consistent = True

    def results(self) -> dict[str, list[Value]]:
        """The graph's results, in few enough groups to draw each."""
        return group_results(self.graph, MOST_RESULTS) if len(self) == len(self.graph) else {}

    def _add_scope(self, scope: Scope) -> None:
        site = self.sources.index(scope.call_site)
        key = (scope.name, scope.path, scope.kind, scope.type_name, site)
        row = self._scope_names.get(key)
        if row is None:
            row = self._scope_names[key] = len(self._scope_names)
            names = {"name": scope.name, "path": scope.path, "type": scope.type_name}
            texts = {field: clean(text) for field, text in names.items()}
            self.columns["scopeNames"].append(texts | {"kind": scope.kind, "site": site})
        self.columns["scopeParent"].append(scope.id - scope.parent.id if scope.parent else 0)
        self.columns["scopeName"].append(row)

    def _add_nodes(self, nodes: list[Node]) -> None:
        """The hot loop, which runs beside the user's cell."""
        columns, calls, weights = self.columns, self._calls, self.weights
        add_call, add_link = columns["call"].append, columns["links"].append
        leaves = []
        for node in nodes:
            node_id = node.id
            key: list[object] = [node.op, node.kind, node.stage, len(node.after), len(node.writes)]
            operands: list[Value] = []
            for argument in node.args:
                if type(argument) is Value:
                    operands.append(argument)
                    key.append((id(argument.type), argument.index))
                else:
                    key.append(_literal_key(argument, operands))
            if node.kwargs:
                key.append(_literal_key(dict(node.kwargs), operands))
            key.append(Value)  # ends the arguments
            for output in node.outputs:
                key.append((id(output.type), output.base is None))
            row = calls.get(signature := tuple(key))
            if row is None:
                row = calls[signature] = self._add_call(node, operands)
            add_call(row)
            for operand in operands:
                add_link(node_id - operand.node)
            for writer in node.after:
                add_link(node_id - writer)
            if node.kind is not Kind.OP or node.error or node.subgraphs or node.label:
                self._add_note(node)
                leaves.append(node)
                if node.kind is Kind.CONSTANT:
                    self._add_weight(node)
            elif len(operands) == 1 and operands[0].node in weights and _is_view(node):
                self._add_weight(node)
        self._add_inputs([node for node in leaves if node.kind is Kind.INPUT])

        first = nodes[0].id
        scopes = [self.graph.nodes[first - 1].scope.id if first else 0]
        scopes += [node.scope.id for node in nodes]
        columns["scope"] += map(int.__sub__, scopes[1:], scopes)
        stacks = [node.stack for node in nodes]
        rows = {stack: self.sources.index(stack) for stack in dict.fromkeys(stacks)}
        columns["stack"] += map(rows.__getitem__, stacks)
        columns["time"] += [node.time_ns // 100 for node in nodes]
        columns["forward"] += [0 if n.forward is None else n.id - n.forward for n in nodes]

    def _add_weight(self, node: Node) -> None:
        self.weights.add(node.id)
        self.columns["weights"].append(node.id)

    def _add_inputs(self, inputs: list[Node]) -> None:
        self._inputs += len(inputs)
        for node in inputs if self._inputs > MOST_PLAIN_INPUTS else ():
            is_held = any(mark in (node.label or "") for mark in "[.")
            if is_held and "float" in node.outputs[0].type.dtype:
                self._add_weight(node)

    def _add_call(self, node: Node, operands: list[Value]) -> int:
        self.columns["calls"].append(
            {
                "op": clean(node.op),
                "kind": node.kind,
                "stage": node.stage,
                "args": argument_rows(node),
                "operands": [(value.index, self._type_row(value.type)) for value in operands],
                "outputs": [self._type_row(value.type) for value in node.outputs],
                "after": len(node.after),
                "writes": bool(node.writes),
                "flops": flops(node),
                "bytes": output_bytes(node),
            }
        )
        return len(self.columns["calls"]) - 1

    def _type_row(self, array: ArrayType) -> int:
        row = self._types.get(array)
        if row is None:
            row = self._types[array] = len(self._types)
            fields = {"dtype": array.dtype, "shape": array.shape, "device": array.device}
            self.columns["types"].append(fields | {"size": array.size})
        return row

    def _add_note(self, node: Node) -> None:
        note: Data = {}
        if node.label:
            note["label"] = clean(node.label)
        elif node.kind in (Kind.INPUT, Kind.CONSTANT):
            self._unlabelled.append(node)
        if node.error:
            note["error"] = clean(node.error[:LONGEST_ERROR])
        if node.kind is Kind.GUARD:
            note["expected"] = clean(format_argument(node.expected))
        if node.subgraphs:
            note["subgraphs"] = [GraphTable(graph).read()[0] for graph in node.subgraphs]
        if note:
            self.columns["notes"].append((node.id, note))

    def _add_labels(self) -> None:
        """A parameter may get its name after it is recorded."""
        waiting, self._unlabelled = self._unlabelled, []
        for node in waiting:
            if node.label:
                self.columns["notes"].append((node.id, {"label": clean(node.label)}))
            elif node.op != CONSTANT:
                self._unlabelled.append(node)


def _is_view(node: Node) -> bool:
    return len(node.outputs) == 1 and node.outputs[0].base is not None and not node.writes
