"""torch.export programs as traces."""

from collections.abc import Iterator
from inspect import Parameter, Signature
from itertools import count
from pathlib import PurePath
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from jitviz import container
from jitviz.importers.imported import ImportedTrace
from jitviz.importers.torch import read_by
from jitviz.importers.torch.fx import FxConverter, Weight, number_type, type_of
from jitviz.ir import Graph, Kind, Value
from jitviz.ir.signature import parameter_named
from jitviz.ir.tree import Branch, Leaf, Tree
from jitviz.runtime.objects import branch_kind, children_of

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")
# Export assumes that a dynamic length is at least this, and its programs take less all the same.
_ASSUMED_LENGTH = 2


def load(path: container.FilePath, *, sample: Any = None) -> ImportedTrace:
    with container.reading(path) as file, read_by("torch.export", path):
        program = torch.export.load(file)
    return _trace_of(program, PurePath(path).stem, sample)


def from_program(program: ExportedProgram, *, sample: Any = None) -> ImportedTrace:
    return _trace_of(program, "program", sample)


def _trace_of(program: ExportedProgram, name: str, sample: Any) -> ImportedTrace:
    converter = convert(program, name)
    trace = ImportedTrace(converter.graph, converter.random_nodes)
    if sample is not None:
        trace._observe(sample)
    elif program.example_inputs is not None:
        trace._assume(*program.example_inputs)
    return trace


def convert(program: ExportedProgram, name: str) -> FxConverter:
    converter = FxConverter(name)
    placeholders = [node for node in program.graph.nodes if node.op == "placeholder"]
    stored = {**program.state_dict, **program.constants}
    operands, inputs, by_target = [], [], {}
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        observed = type_of(node.meta.get("val"))
        operand: Any = None
        if spec.kind is not InputKind.USER_INPUT:
            array = stored.get(spec.target or "")
            operand = Weight(str(spec.target), array) if torch.is_tensor(array) else array
        elif isinstance(spec.arg, ConstantArgument):
            operand = spec.arg.value
        elif observed:
            operand = converter.add_input(node.name, observed)
        operands.append(operand)
        inputs += [operand] * (spec.kind is InputKind.USER_INPUT)
        by_target[spec.target or node.name] = operand
    _guard_lengths(converter, program)
    results = []
    given = converter.run(program.graph_module, operands)
    for output, result in zip(program.graph_signature.output_specs, given, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(result)
        elif output.kind.name in _MUTATIONS:
            converter.add_copy(converter.resolve(by_target[str(output.target)]), result)
    _describe_call(converter.graph, program, inputs, results)
    return converter


def _guard_lengths(converter: FxConverter, program: ExportedProgram) -> None:
    """The program may have chosen a branch by the range that it was promised."""
    ranges = {str(symbol): bounds for symbol, bounds in program.range_constraints.items()}
    for node in converter.graph.inputs:
        for axis, length in enumerate(node.outputs[0].type.shape or ()):
            if not isinstance(length, str) or length not in ranges:
                continue
            lower, upper = ranges[length].lower, ranges[length].upper
            limits = [("ge", lower)] if lower > _ASSUMED_LENGTH else []
            limits += [("le", upper)] if upper.is_Integer else []
            if limits:
                operands = (node.outputs[0], axis)
                size = converter.add("aten.sym_size.int", operands, [number_type("int")]).outputs[0]
            for test, limit in limits:
                op = f"numpy.operator.{test}"
                converter.add(op, (size, int(limit)), [], kind=Kind.GUARD, expected=True)


def _describe_call(graph: Graph, program: Any, inputs: list[Any], results: list[Any]) -> None:
    args, kwargs = program.call_spec.in_spec.unflatten(inputs)
    known = program.module_call_graph[0].signature.forward_arg_names or []
    names = [known[at] if at < len(known) else f"arg{at}" for at in range(len(args))]
    graph.signature = Signature(
        [
            *map(parameter_named, names),
            *(parameter_named(n, Parameter.KEYWORD_ONLY) for n in kwargs),
        ]
    )
    indices = count()
    arguments = dict(zip(names, args, strict=True)) | kwargs
    graph.arguments = {name: _tree_of(item, indices) for name, item in arguments.items()}
    graph.result = _tree_of(program.call_spec.out_spec.unflatten(results), indices)


def _tree_of(obj: Any, indices: Iterator[int]) -> Tree:
    if isinstance(obj, Value):
        return obj
    cls: type = type(obj)
    kind, children = branch_kind(cls), children_of(obj)
    if kind is None or children is None:
        return Leaf(obj)
    branch = Branch(next(indices), kind, cls, {})
    branch.children.update({key: _tree_of(child, indices) for key, child in children.items()})
    return branch
