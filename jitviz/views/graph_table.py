"""A graph as append-only columns, from which a view is sent whatever it has not seen.

Nodes that have the same op, types and literals other than numbers share one row of `calls`, and
ids are stored as differences, so a node costs about fifteen bytes of JSON and compresses well.
"""

import numpy as np

from jitviz.analysis.cost import flops, output_bytes
from jitviz.analysis.saved_outputs import SavedOutputs
from jitviz.dialects import dialect_of, op_info
from jitviz.ir import CONSTANT, PARAMETER, Array, ArrayType, Graph, Kind, Node, Scope, Value
from jitviz.ir.devices import is_accelerator, ran_on
from jitviz.ir.printing import format_argument
from jitviz.storage.arrays import StoredArray, undisturbed
from jitviz.views.base.arguments import argument_key, argument_rows
from jitviz.views.base.results import group_results
from jitviz.views.base.source_table import SourceTable, clean
from jitviz.views.feed import Data, Json

TableCursor = dict[str, int]

# Past this many inputs, floating-point arrays out of containers are taken for weights.
MOST_PLAIN_INPUTS = 6
MOST_RESULTS = 6
LONGEST_ERROR = 2000

_BLAME_MARKER = "<--- HERE"
_INPUT = Kind.INPUT  # an enum's member is slow to look up for each node


class GraphTable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.sources = SourceTable()
        self.columns: dict[str, list[Json]] = {
            name: []
            for name in (
                *("call", "scope", "stack", "time", "forward", "links", "weights", "notes"),
                *("numbers", "learnt", "calls", "types", "scopeParent", "scopeName", "scopeNames"),
            )
        }
        self.columns.update(
            frames=self.sources.frames, files=self.sources.files, lines=self.sources.lines
        )
        self.weights: set[int] = set()  # drawn inside the nodes that read them
        self._calls: dict[object, int] = {}
        self._views: set[int] = set()  # the calls that give a view of their one operand
        self._types: dict[ArrayType, int] = {}
        self._scope_names: dict[object, int] = {}
        self._unlabelled: list[Node] = []
        self._unsorted: list[Node] = []  # not yet known as learnt or as other state
        self._results: tuple[object, dict[str, list[Value]]] = None, {}
        self._saved = SavedOutputs(graph)
        self._saving: set[int] = set()  # the calls that may keep an output for autograd
        self.has_accelerator = False
        self._inputs = 0
        self._consistent = True

    def __len__(self) -> int:
        return len(self.columns["call"])

    def read(
        self, cursor: TableCursor | None = None, most: int | None = None
    ) -> tuple[Data, TableCursor]:
        """The rows since `cursor`, after taking in at most `most` more nodes."""
        self.extend(most)
        results = [
            (name, [(value.node, self._type_row(value.type)) for value in values])
            for name, values in self.results().items()
        ]
        data: Data = {"name": clean(self.graph.name), "results": results}
        data["saved"] = list(self._saved.ids)
        for name, column in self.columns.items():
            data[name] = column[cursor[name] if cursor else 0 :]
        return data, {name: len(column) for name, column in self.columns.items()}

    def extend(self, most: int | None = None) -> None:
        if not self._consistent:
            # An interrupt left the columns uneven. The same rows come out the second time.
            GraphTable.__init__(self, self.graph)
            most = None
        self._consistent = False
        nodes = self.graph.between(len(self), len(self.graph) if most is None else len(self) + most)
        # Read after the nodes, the scopes include those of every node.
        for scope in self.graph.scopes[len(self.columns["scopeName"]) :]:
            self._add_scope(scope)
        if nodes:
            first, first_link = len(self), len(self.columns["links"])
            self._add_nodes(nodes)
            self._add_saved(first, first_link)
        self._add_labels()
        self._add_learnt()
        self._consistent = True

    def results(self) -> dict[str, list[Value]]:
        """The graph's results, in few enough groups to draw each."""
        graph = self.graph
        if len(self) < len(graph):
            return {}
        state = len(self), id(graph.result), len(graph.side_results)
        if self._results[0] != state:
            self._results = state, group_results(graph, MOST_RESULTS)
            self._saved.exclude(value.node for value in graph.outputs)
        return self._results[1]

    def edges(self, first: int = 0, first_link: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The reader and the source of each link, from this node and its first link on."""
        counts = [len(call["operands"]) + call["after"] for call in self.columns["calls"]]
        links = np.array(counts, np.intp)[self.columns["call"][first:]]
        readers = np.repeat(np.arange(first, len(self)), links)
        return readers, readers - np.array(self.columns["links"][first_link:], np.intp)

    def _add_saved(self, first: int, first_link: int) -> None:
        if self._saving:
            rows = np.array(self.columns["call"][first:])
            self._saved.add((first + np.flatnonzero(np.isin(rows, list(self._saving)))).tolist())
            is_forward = np.array([not call["stage"] for call in self.columns["calls"]])
            readers, sources = self.edges(first, first_link)
            self._saved.exclude(sources[is_forward[rows[readers - first]]].tolist())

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
        stacks = self.sources.indices
        rows, links, all_numbers, scopes, frames, times = (
            columns[name] for name in ("call", "links", "numbers", "scope", "stack", "time")
        )
        first = nodes[0].id
        scope, op = self.graph.peek(first - 1).scope.id if first else 0, Kind.OP
        forward = [0] * len(nodes)
        self._add_inputs([node for node in nodes if node.kind is _INPUT])
        for node in nodes:
            node_id = node.id
            key: list[object] = [node.op]
            numbers: list[str] = []
            for argument in node.args:
                if type(argument) is Value and not argument.index:
                    links.append(node_id - argument.node)
                    key.append(id(argument.type))
                else:
                    key.append(argument_key(argument, node_id, links, numbers))
            key.append(...)  # ends the arguments
            for output in node.outputs:
                key.append(id(output.type) if output.base is None else -id(output.type))
            if node.kwargs or node.after or node.writes or node.stage or node.kind is not op:
                keywords = argument_key(dict(node.kwargs), node_id, links, numbers)
                key.append((keywords, node.kind, node.stage, len(node.after), len(node.writes)))
                links += [node_id - writer for writer in node.after]
                if node.forward is not None:
                    forward[node_id - first] = node_id - node.forward
            row = calls.get(signature := tuple(key))
            if row is None:
                row = calls[signature] = self._add_call(node, len(numbers))
            rows.append(row)
            all_numbers += numbers
            scopes.append(node.scope.id - scope)
            scope = node.scope.id
            frame = stacks.get(node.stack)
            frames.append(self.sources.index(node.stack) if frame is None else frame)
            times.append(node.time_ns // 100)
            if node.kind is not op or node.error or node.subgraphs or node.label:
                self._add_note(node)
                if node.kind is Kind.CONSTANT:
                    self._add_weight(node)
            elif row in self._views and node_id - links[-1 - len(node.after)] in weights:
                self._add_weight(node)
        columns["forward"] += forward

    def _add_weight(self, node: Node) -> None:
        self.weights.add(node.id)
        self.columns["weights"].append(node.id)
        if node.op == PARAMETER:
            self._unsorted.append(node)

    def _add_inputs(self, inputs: list[Node]) -> None:
        self._inputs += len(inputs)
        for node in inputs if self._inputs > MOST_PLAIN_INPUTS else ():
            is_held = any(mark in (node.label or "") for mark in "[.")
            if is_held and "float" in node.outputs[0].type.dtype:
                self._add_weight(node)

    def _add_call(self, node: Node, numbers: int) -> int:
        operands, info = node.operands, op_info(node.op)
        if len(operands) == len(node.outputs) == 1 and (node.is_view or info.stands_for_operand):
            self._views.add(len(self.columns["calls"]))
        if info.saves_output and not node.stage:
            self._saving.add(len(self.columns["calls"]))
        self.columns["calls"].append(
            {
                "op": clean(node.op),
                "name": clean(info.title),
                "category": info.category,
                "plumbing": info.is_plumbing,
                "kind": node.kind,
                "stage": node.stage,
                "args": argument_rows(node),
                "numbers": numbers,
                "operands": [(value.index, self._type_row(value.type)) for value in operands],
                "outputs": [self._type_row(value.type) for value in node.outputs],
                "after": len(node.after),
                "writes": bool(node.writes),
                "flops": flops(node),
                "bytes": output_bytes(node),
            }
        )
        if is_accelerator(ran_on(node)):
            self.has_accelerator = self.columns["calls"][-1]["onDevice"] = True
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
            note["error"] = shortened_error(node.error)
        if node.kind is Kind.GUARD:
            note["expected"] = clean(format_argument(node.expected))
        if note := note | self._nested(node):
            self.columns["notes"].append((node.id, note))

    def _nested(self, node: Node) -> Data:
        """Where ids must be the graph's own, a body is a table apart. See `BodyTable` otherwise."""
        bodies = [GraphTable(graph).read()[0] for graph in node.subgraphs]
        return {"subgraphs": bodies} if bodies else {}

    def _add_labels(self) -> None:
        """A parameter may get its name after it is recorded."""
        waiting, self._unlabelled = self._unlabelled, []
        for node in waiting:
            if node.label:
                self.columns["notes"].append((node.id, {"label": clean(node.label)}))
            elif node.op != CONSTANT:
                self._unlabelled.append(node)

    def _add_learnt(self) -> None:
        """A parameter gets its array just after it is recorded."""
        arrays = undisturbed(self.graph.arrays)
        waiting, self._unsorted = self._unsorted, []
        for node in waiting:
            if node.id not in arrays:
                self._unsorted.append(node)
            elif _is_learnt(node, arrays[node.id]):
                self.columns["learnt"].append(node.id)


def shortened_error(text: str) -> str:
    """Keeps the start, which says what is wrong, and the part that says where."""
    if len(text) <= LONGEST_ERROR:
        return clean(text)
    half = LONGEST_ERROR // 2
    marker = text.find(_BLAME_MARKER, half)
    end = len(text) if marker < 0 else marker + len(_BLAME_MARKER)
    kept = text[:end] if end <= LONGEST_ERROR else f"{text[:half]}\n…\n{text[end - half : end]}"
    return clean(kept) + "\n…" * (end < len(text))


def _is_learnt(node: Node, array: Array) -> bool:
    """As opposed to a buffer, a gradient, an optimiser's state or data."""
    if node.outputs[0].type.dtype.startswith(("qint", "quint")):
        return True
    if isinstance(array, StoredArray):
        return not {"parameter", "requires_grad"}.isdisjoint(array.record.flags)
    dialect = dialect_of(array)
    return dialect is not None and dialect.is_trainable(array)
