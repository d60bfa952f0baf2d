"""From a trace to a graph that holds for any size of some axes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from jitviz.capture.symbolic import Assumption, Shapes, SymbolicFailure
from jitviz.dialects import dialect_named
from jitviz.errors import LoweringError, ReplayError, UsageError
from jitviz.ir import Graph, GraphBuilder, Kind, Value
from jitviz.ir.tree import map_tree
from jitviz.lite.formulas import names_in
from jitviz.lite.manifest import Condition, SizeLimits
from jitviz.lite.sizes import Sizes, of_inputs
from jitviz.lowering.core import obstacles
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.dynamic.axes import Declared, Dynamic, declared_axes, shapes_with
from jitviz.lowering.dynamic.calls import TracedCode
from jitviz.lowering.dynamic.cases import Cases, Explorer, stack_of
from jitviz.lowering.dynamic.from_torch_export import with_formulas
from jitviz.lowering.precision.samples import traced_inputs
from jitviz.runtime.exported_ops import SIZE
from jitviz.runtime.inputs import has_symbolic_inputs
from jitviz.runtime.replay import Replay
from jitviz.traces.trace import Trace, data_of

_BRANCH = "The code branches on a size here, or fixes it:"
_OP = "The op on this line needs that:"


@dataclass(eq=False)
class General:
    """`limits` has node ids for handles. `traced` and `code` are what it must agree with."""

    replay: Replay
    limits: SizeLimits
    traced: Replay | None = None
    code: TracedCode | None = None


def generalised(
    dynamic: Dynamic | None, replays: Mapping[str, Replay], traces: Mapping[str, Trace | None]
) -> dict[str, General]:
    """The methods that have dynamic axes, by `dynamic` or by torch.export."""
    graphs = {name: replay.graph for name, replay in replays.items()}
    declared = declared_axes({} if dynamic is None else dynamic, graphs)
    state = obstacles.state_names(graphs.values())
    found = {}
    for name, replay in replays.items():
        if has_symbolic_inputs(replay.graph):
            graph, limits = with_formulas(replay.graph, declared[name], traced_inputs(traces[name]))
            found[name] = General(Replay(graph), limits)
        elif any(declared[name].values()):
            found[name] = _of_code(replay, traces[name], declared[name], state)
    return found


def _of_code(
    traced: Replay, trace: Trace | None, declared: Declared, state: Collection[str]
) -> General:
    graph = traced.graph
    code, inputs = _code_and_inputs(graph, trace)
    traced.convention.state.revisit()  # the code must be what was traced
    if reasons := obstacles.changes_of_state(graph, state):
        raise LoweringError(obstacles.refusal(graph.name, reasons))
    shapes = shapes_with(graph, declared)
    explorer = Explorer(code, inputs, shapes, _sample_sizes(graph, shapes, inputs))
    try:
        cases = explorer.widest()
    except SymbolicFailure as failure:
        fault = f"{graph.name} cannot be lowered for any size: {str(failure).rstrip('.')}."
        raise LoweringError(f"{fault}\n{stack_of(failure) or ''}".rstrip()) from failure.__cause__
    enforced = [explorer.is_enforced(item, cases) for item in cases.assumptions]
    general, places = _with_guards(cases, shapes)
    conditions = [
        Condition(item.formula, handle, _OP if item.is_in_op else _BRANCH, is_enforced=is_enforced)
        for item, handle, is_enforced in zip(cases.assumptions, places, enforced, strict=True)
    ]
    conditions.sort(key=lambda item: (item.handle, len(item.formula)))  # a refusal gives the first
    limits = SizeLimits(conditions, cases.may_be_empty, dict(cases.run.sizes))
    return General(Replay(general), limits, traced, code)


def _code_and_inputs(graph: Graph, trace: Trace | None) -> tuple[TracedCode, Inputs]:
    """A graph does not show where Python used a size, so the code has to run again."""
    fault = f"{graph.name} cannot be lowered for any size"
    libraries = {node.outputs[0].type.library for node in graph.inputs}
    called = trace and data_of(trace).called
    if any("outputs" in (node.imported or {}) for node in graph):
        mend = "Its file says which axes are dynamic, and lowering keeps those: leave dynamic out."
        raise LoweringError(f"{fault}: another tool made it. {mend}")
    for dialect in map(dialect_named, sorted(libraries)):
        if not dialect.symbolic_capture:
            raise LoweringError(
                f"{fault}: the sizes of a {dialect.array_name} are plain numbers, so no trace "
                "shows what the code computes from them, or where it branches on them. dynamic "
                "takes PyTorch code. Lower this once for each shape, or pad its inputs to one."
            )
    if not called:
        raise LoweringError(
            f"{fault}: that takes running its code again, and a trace from a file, a block or a "
            "cell has none. Trace the model itself, as in jv.trace(model, sample), or export it "
            "with torch.export's dynamic_shapes."
        )
    inputs = traced_inputs(trace)
    if inputs is None:
        raise LoweringError(f"{fault}: its sample has been closed or resized. Trace it again.")
    return TracedCode(graph, *called), inputs


def _sample_sizes(graph: Graph, shapes: Shapes, inputs: Inputs) -> Sizes:
    labels = [node.label for node in graph.inputs]
    try:
        return of_inputs(list(zip(labels, shapes, strict=True)), inputs)
    except ReplayError as error:
        raise UsageError(f"dynamic does not fit the traced sample: {error}") from None


def _with_guards(cases: Cases, shapes: Shapes) -> tuple[Graph, list[int]]:
    """The run's graph, and for each assumption a node: the op that made it, or else a new guard."""
    source = cases.run.graph
    builder, places = GraphBuilder(source), dict[int, int]()
    declared = dict(zip(source.inputs, shapes, strict=True))
    homes: dict[str, tuple[Value, int]] = {}
    first = max(node.id for node in declared) + 1
    due: dict[int, list[tuple[int, Assumption]]] = {}  # by the id of the node that follows
    for index, item in enumerate(cases.assumptions):
        if item.scope not in source.scopes[item.scope.id : item.scope.id + 1]:  # another run's
            item = replace(item, position=len(source), scope=source.root)
        due.setdefault(max(item.position, first), []).append((index, item))

    def add_guard(item: Assumption) -> int:
        builder.scope, builder.stack = item.scope, item.stack
        names = names_in(item.formula)
        operands = tuple(homes[name][0] for name in names)
        settings = {"formula": item.formula, "axes": [(name, homes[name][1]) for name in names]}
        return builder.add(SIZE, operands, settings, kind=Kind.GUARD, expected=True).id

    for node in source:
        pending = due.get(node.id, [])
        own = [index for index, item in pending if item.is_in_op and item.stack is node.stack]
        places |= {index: add_guard(item) for index, item in pending if index not in own}
        made = builder.copy(node)
        places |= dict.fromkeys(own, made.id)
        if node in declared:  # a size that had to be fixed keeps its name here
            (value,) = made.outputs
            value.type = value.type._replace(shape=declared[node])
            homes = {str(size): (value, axis) for axis, size in enumerate(declared[node])} | homes
    places |= {index: add_guard(item) for index, item in due.get(len(source), [])}
    new = builder.values.__getitem__
    graph = replace(
        builder.finish(),
        layouts={},
        signature=source.signature,
        arguments={name: map_tree(tree, new) for name, tree in source.arguments.items()},
        result=source.result and map_tree(source.result, new),
        updates=[map_tree(tree, new) for tree in source.updates],
        obstacles=source.obstacles,
    )
    return graph, [places[index] for index in range(len(cases.assumptions))]
