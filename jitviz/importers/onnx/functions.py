"""Putting the body of each of a model's own functions in place of its calls.

ONNX's inliner forgets which call a node came from. Here each call becomes a scope.
"""

import json
from collections.abc import Callable, Iterable, Iterator

import onnx

from jitviz.capture.recorder import MAX_NODES
from jitviz.storage.records import MAX_NESTING, check

# The key of a node's metadata that lists the calls around it: name, function and number.
CALLS = "jitviz.calls"
_Calls = list[tuple[str, str, int]]
_Nodes = Iterable[onnx.NodeProto]


def inline_functions(model: onnx.ModelProto) -> None:
    inliner = _Inliner(model)
    _check_size(inliner.size_of(model.graph.node, depth=0))
    inliner.expand(model.graph, [], depth=0)
    known = {item.domain for item in model.opset_import}
    for function in model.functions:
        for item in function.opset_import:
            if item.domain not in known:
                known.add(item.domain)
                model.opset_import.append(item)
    del model.functions[:]


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (item.g for item in node.attribute if item.type == onnx.AttributeProto.GRAPH)


def _check_size(nodes: int) -> None:
    check(nodes <= MAX_NODES, f"its functions expand past the limit of {MAX_NODES:,} nodes")


def _check_depth(depth: int) -> None:
    check(depth <= MAX_NESTING, f"its functions are nested more than {MAX_NESTING} deep")


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._count = 0

    def size_of(self, nodes: _Nodes, depth: int) -> int:
        """Counted before any is made, since a few functions can stand for billions of nodes."""
        _check_depth(depth)
        size = 0
        for node in nodes:
            key = (node.domain, node.op_type, node.overload)
            if key in self._functions and key not in self._sizes:
                self._sizes[key] = self.size_of(self._functions[key].node, depth + 1)
            size += 1 + self._sizes.get(key, 0)
            size += sum(self.size_of(graph.node, depth + 1) for graph in subgraphs_of(node))
        return size

    def expand(self, graph: onnx.GraphProto, calls: _Calls, depth: int) -> None:
        nodes = list(self._expanded(graph.node, calls, depth))
        graph.ClearField("node")
        graph.node.extend(nodes)

    def _expanded(self, nodes: _Nodes, calls: _Calls, depth: int) -> Iterator[onnx.NodeProto]:
        _check_depth(depth)
        for node in nodes:
            self._count += 1
            _check_size(self._count)  # a graph that is passed to a function may be used many times
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function is None:
                for graph in subgraphs_of(node):
                    self.expand(graph, [], depth + 1)
                if calls:
                    node.metadata_props.add(key=CALLS, value=json.dumps(calls))
                yield node
            else:
                call = node.name.rpartition("/")[2] or node.op_type, node.op_type, self._count
                yield from self._expanded(self._body(function, node), [*calls, call], depth + 1)

    def _body(self, function: onnx.FunctionProto, call: onnx.NodeProto) -> list[onnx.NodeProto]:
        prefix = f"{function.name}_{self._count}/"
        names = dict.fromkeys(["", *function.input], "")
        names |= zip(function.input, call.input, strict=False)
        names |= (pair for pair in zip(function.output, call.output, strict=False) if pair[1])
        given = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
        body = onnx.GraphProto(node=function.node)
        _specialise(body, lambda name: names.get(name, prefix + name), given)
        for node in body.node:
            # Where the body says nothing of its source, the call's line is the best there is.
            node.doc_string = node.doc_string or call.doc_string
            own = {entry.key for entry in node.metadata_props}
            node.metadata_props.extend(item for item in call.metadata_props if item.key not in own)
        return list(body.node)


def _specialise(
    graph: onnx.GraphProto, rename: Callable[[str], str], given: dict[str, onnx.AttributeProto]
) -> None:
    for item in (*graph.input, *graph.output, *graph.value_info, *graph.initializer):
        item.name = rename(item.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename(name) for name in names]
        for subgraph in subgraphs_of(node):
            _specialise(subgraph, rename, given)
        for index, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[index]
