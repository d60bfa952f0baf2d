"""torch.export programs as traces."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from inspect import Parameter, Signature
from itertools import count
from pathlib import PurePath
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from jitviz.container import FilePath, reading
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.importers.imported import ProgramRunner
from jitviz.importers.torch import read_by, stored
from jitviz.importers.torch.fx import FxConverter, type_of
from jitviz.importers.torch.moved_archive import devices_in, move_autocasts, moved
from jitviz.importers.torch.size_guards import add_size_guards
from jitviz.importers.torch.stand_ins import stand_ins
from jitviz.ir import INPUT, Graph, Kind, Value
from jitviz.ir.tree import Branch, Leaf, Tree, parameter_named, tree_values
from jitviz.lite.sizes import LEAST_EXPORTED
from jitviz.runtime.exported_ops import CHECK_LENGTHS
from jitviz.runtime.state.objects import branch_kind, children_of
from jitviz.traces.data import RunData
from jitviz.traces.moving import Move, note_origins, plan_move
from jitviz.traces.trace import Trace

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


def load(path: FilePath, *, sample: object = None, device: object = None) -> Trace:
    import_module("torch.ao.quantization.fx._decomposed")  # defines a quantised program's ops
    with stand_ins(path) as missing:
        with reading(path) as file, read_by("torch.export", path), _logged_causes():
            move = plan_move(DIALECT.name, devices_in(file), device)
            with moved(file, move.targets) as archive:
                program = torch.export.load(archive)
        move_autocasts(program, move.targets)
        trace = _trace_of(program, PurePath(path).stem, sample, path, move)
    move.announce(trace.notices)
    for name in missing:
        trace.notices.append(f"{name} was not imported, so a plain container stands for it")
    return trace


@contextmanager
def _logged_causes() -> Iterator[None]:
    """PyTorch logs why it cannot read a program, and raises an error that points to the log."""
    logger, causes = logging.getLogger("torch.export"), []

    def keep_cause(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            causes.append(record.exc_info[1])
        return not record.exc_info

    logger.addFilter(keep_cause)
    try:
        yield
    except RuntimeError as error:
        raise causes[0] if causes else error from None
    finally:
        logger.removeFilter(keep_cause)


def from_program(program: ExportedProgram, *, sample: object = None) -> Trace:
    stacks = (node.meta.get("nn_module_stack") or {} for node in program.graph.nodes)
    roots = (str(cls) for stack in stacks for path, cls in stack.values() if not path)
    return _trace_of(program, next(roots, "program").rpartition(".")[2], sample, None)


def _trace_of(
    program: ExportedProgram,
    name: str,
    sample: object,
    path: FilePath | None,
    move: Move | None = None,
) -> Trace:
    converter = convert(program, name, path)
    data, runner = RunData(converter.finish()), ProgramRunner()
    if move and move.targets:
        note_origins(data.graph, move, {to: at for at, to in move.targets.items()})
    trace = runner.trace(data, converter.random_nodes, sample)
    data.notices += [
        f"no call is checked for {guard}, which export assumed" for guard in converter.unchecked
    ]
    if sample is None and program.example_inputs is not None:
        runner.assume(data, *program.example_inputs)
    return trace


def convert(program: ExportedProgram, name: str, path: FilePath | None) -> FxConverter:
    converter = FxConverter(name)
    placeholders = program.graph.find_nodes(op="placeholder")
    state = {**program.state_dict, **program.constants}
    operands, inputs, by_target = [], [], {}
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        operand: object = None
        if spec.kind is not InputKind.USER_INPUT:
            operand = stored(spec.target, state.get(spec.target or ""))
        elif isinstance(spec.arg, ConstantArgument):
            operand = spec.arg.value
        elif observed := type_of(node.meta.get("val")):
            operand = converter.leaf(INPUT, observed, node.name)
        operands.append(operand)
        inputs += [operand] * (spec.kind is InputKind.USER_INPUT)
        by_target[spec.target or node.name] = operand
    _guard_lengths(converter, program)
    guards = getattr(program, "_guards_code", ())  # older releases keep none
    converter.unchecked = add_size_guards(converter, guards, _by_path(program, inputs))
    results = []
    given = converter.run(program.graph_module, operands)
    for output, result in zip(program.graph_signature.output_specs, given, strict=True):
        if output.kind is OutputKind.USER_OUTPUT:
            results.append(result)
        elif output.kind.name in _MUTATIONS:
            target = converter.resolve(by_target[str(output.target)])
            args, types = (target, result), [target.type]
            converter.add("aten.copy_.default", args, types=types, views=[target], writes=(target,))
    _describe_call(converter.graph, program, inputs, results)
    converter.stacks.complete(path)
    return converter


def _guard_lengths(converter: FxConverter, program: ExportedProgram) -> None:
    """The program may have chosen a branch, or a size, by the lengths that it was promised."""
    examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
    values, lengths, ranges = [], [], {}
    for node in converter.graph.inputs:
        for axis, length in enumerate(getattr(examples[node.label], "shape", ())):
            if terms := _linear_terms(length):
                symbol, scale, offset = terms
                values.append(node.outputs[0])
                lengths.append((node.label, axis, str(symbol), scale, offset))
                ranges[str(symbol)] = _range_of(program.range_constraints.get(symbol))
    is_free = all(bounds == (0, None) for bounds in ranges.values())
    if not is_free or len(lengths) > len(ranges) or any(item[3] != 1 for item in lengths):
        promises = {"lengths": lengths, "ranges": ranges}
        converter.add(CHECK_LENGTHS, tuple(values), promises, kind=Kind.GUARD, expected=True)


def _linear_terms(length: object) -> tuple[object, int, int] | None:
    """The symbol, scale and offset of a dynamic length."""
    if not isinstance(length, torch.SymInt):
        return None
    offset, term = length.node.expr.as_coeff_Add()
    scale, symbol = term.as_coeff_Mul()
    return (symbol, int(scale), int(offset)) if symbol.is_Symbol and scale.is_Integer else None


def _range_of(bounds: Any) -> tuple[int, int | None]:
    if bounds is None:
        return 0, None
    lower = int(bounds.lower) if bounds.lower > LEAST_EXPORTED else 0
    return lower, int(bounds.upper) if bounds.upper.is_Integer else None


def _call_of(
    program: Any, inputs: list[object]
) -> tuple[list[str], tuple[Any, ...], dict[str, Any]]:
    """The names of the positional arguments, those arguments, and the rest."""
    args, kwargs = program.call_spec.in_spec.unflatten(inputs)
    known = program.module_call_graph[0].signature.forward_arg_names or []
    return [known[at] if at < len(known) else f"arg{at}" for at in range(len(args))], args, kwargs


def _by_path(program: Any, inputs: list[object]) -> dict[str, Value]:
    """The inputs under each name that a program's guards may have for them."""
    names, args, kwargs = _call_of(program, inputs)
    named = dict(zip(names, args, strict=True)) | kwargs
    arguments = {"flat_args": inputs, "args": args, "kwargs": kwargs} | named
    return dict(tree_values(_tree_of(arguments, count()), "L"))


def _describe_call(graph: Graph, program: Any, inputs: list[object], results: list[object]) -> None:
    names, args, kwargs = _call_of(program, inputs)
    keywords = [parameter_named(name, Parameter.KEYWORD_ONLY) for name in kwargs]
    graph.signature = Signature([*map(parameter_named, names), *keywords])
    indices = count()
    arguments = dict(zip(names, args, strict=True)) | kwargs
    graph.arguments = {name: _tree_of(item, indices) for name, item in arguments.items()}
    graph.result = _tree_of(program.call_spec.out_spec.unflatten(results), indices)


def _tree_of(obj: object, indices: Iterator[int]) -> Tree:
    if isinstance(obj, Value):
        return obj
    cls: type = type(obj)
    kind, children = branch_kind(cls), children_of(obj)
    if kind is None or children is None:
        return Leaf(obj)
    index = next(indices)
    return Branch(index, kind, cls, {k: _tree_of(child, indices) for k, child in children.items()})
