"""AOTAutograd's and FX's private names: following each op through decompositions and passes."""

import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx
from torch._inductor import compile_fx, inductor_prims
from torch.fx.experimental import proxy_tensor

from jitviz.dialects import arrays_in
from jitviz.dialects.torch import private
from jitviz.dialects.torch.compiled import ACTIVE, AtenOp, Build, Hook, Program, Step, TensorType
from jitviz.dialects.torch.private.dynamo import call_of

# In `meta["custom"]`, which Inductor's patterns hand from a node to the one that replaces it.
_STEP_TAG = "jitviz_step"
# In `meta`, from when a node is traced until it becomes a step.
_OP, _RESULTS = "jitviz_op", "jitviz_results"


class _Inside(threading.local):
    op = False  # whose decomposition is being traced
    passes = False


_INSIDE = _Inside()


def hooks() -> list[Hook]:
    return [
        (proxy_tensor.ProxyTorchDispatchMode, "__torch_dispatch__", _noting_op),
        (compile_fx, "_recursive_joint_graph_passes", _noting_steps),
        (fx.Node, "replace_all_uses_with", _handing_on),
    ]


def _noting_op(dispatch: Callable[..., Any]) -> Callable[..., Any]:
    def note(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (ACTIVE.build and ACTIVE.build.compiling) or _INSIDE.op or _INSIDE.passes:
            return dispatch(mode, op, types, args, kwargs)
        end = mode.tracer.graph._root
        last = end.prev
        try:
            _INSIDE.op = True
            result = dispatch(mode, op, types, args, kwargs)
        finally:
            _INSIDE.op = False
        if tensors := arrays_in(result):
            made = AtenOp(str(op), [TensorType.of(tensor) for tensor in tensors], is_view(op))
            made.is_backward = private.current_autograd_node() is not None
            while (last := last.next) is not end:
                last.meta[_OP] = made
            for index, tensor in enumerate(tensors):
                if slot := proxy_tensor.get_proxy_slot(tensor, mode.tracer, None):
                    meta = slot.proxy.node.meta
                    meta[_RESULTS] = [*meta.get(_RESULTS, ()), (made, index)]
        return result

    return private.never_compile(note)


def is_view(target: Any) -> bool:
    is_op = isinstance(target, private.OpOverload)
    return is_op and (target.is_view or target is torch.ops.aten._unsafe_view.default)


def _noting_steps(run_passes: Callable[..., Any]) -> Callable[..., Any]:
    def note(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        build, was_inside = ACTIVE.build, _INSIDE.passes
        if build and build.compiling and not was_inside:  # it calls itself for each subgraph
            _add_steps(build, module)
        try:
            _INSIDE.passes = True
            return run_passes(module, *args, **kwargs)
        finally:
            _INSIDE.passes = was_inside

    return note


def _add_steps(build: Build, module: fx.GraphModule) -> None:
    assert build.compiling is not None
    steps: dict[fx.Node, Step] = {}
    previous = None
    for node in module.graph.nodes:
        meta = node.meta
        op = meta.pop(_OP, None)
        if op is None and node.op == "call_function" and (tensors := arrays_in(meta.get("val"))):
            op = AtenOp(str(node.target), [TensorType.of(tensor) for tensor in tensors])
        if op and not op.steps:
            op.is_accumulation = bool(meta.get("is_gradient_acc"))
            is_backward = (
                meta.get("autograd_backward") or meta.get("partitioner_tag") == "is_backward"
            )
            op.is_backward |= bool(is_backward)
            # A sum of gradients goes with the op that gave the second, as in a trace.
            op.call = previous if op.is_accumulation else call_of(build, meta)
            previous = op.call or previous
            if op.call and not meta.get("is_functional_regenerated"):  # a view, made again
                build.compiling.ops.setdefault(op.call, []).append(op)
        inputs = [steps[source] for source in node.all_input_nodes]
        step = steps[node] = Step(len(build.steps), node.target, op, inputs, meta.pop(_RESULTS, []))
        for source in inputs:
            source.users.append(step)
        if op:
            op.steps.append(step)
        meta["custom"] = (meta.get("custom") or {}) | {_STEP_TAG: step.position}
        build.steps.append(step)


def _handing_on(replace: Callable[..., Any]) -> Callable[..., Any]:
    """Passes that are no patterns often leave their new nodes without `meta`."""

    def hand_on(old: fx.Node, replace_with: Any, *args: Any, **kwargs: Any) -> Any:
        users = replace(old, replace_with, *args, **kwargs)
        is_new = isinstance(replace_with, fx.Node) and not replace_with.meta.get("custom")
        if ACTIVE.build and is_new and (tags := old.meta.get("custom")):
            replace_with.meta["custom"] = {k: v for k, v in tags.items() if k.startswith("jitviz")}
        return users

    return hand_on


def link_to_steps(build: Build, program: Program) -> None:
    """Fill in `covers` and `equals`.

    A node that a pass has rewritten also does the steps before it that no node has any more, as
    where a pattern has made one attention op of several. Before any other node, those were removed.
    """
    tags = ((node, node.meta.get("custom") or {}) for node in program.module.graph.nodes)
    own = {node: build.steps[tag[_STEP_TAG]] for node, tag in tags if _STEP_TAG in tag}
    for step in own.values():
        step.is_placed = True
    covers = program.covers = {node: [step] for node, step in own.items()}
    for node, step in own.items():
        is_rewritten = node.target != step.target and not is_view(step.target)
        new = _before(node.all_input_nodes, lambda n: n not in own, lambda n: n.all_input_nodes)
        new = [other for other in new if other.op == "call_function"]
        if not (is_rewritten or new) or node.op != "call_function":
            continue
        gone = _before(step.inputs, lambda s: not s.is_placed, lambda s: s.inputs)
        if is_rewritten and not (new and is_view(node.target)):
            covers[node] += gone
        for other in new:
            covers.setdefault(other, []).extend([*gone, step] if is_rewritten or not gone else gone)
    for steps in covers.values():
        for step in steps:
            step.is_placed = True
    # Where a pattern gave one step's tag to several nodes, the last has its value.
    program.equals = {node: step for step, node in {s: n for n, s in own.items()}.items()}
    # Freezing puts this behind each output, whose buffer is then known by it.
    for node in program.module.graph.nodes:
        if node.target is inductor_prims.force_stride_order and node.args[0] in program.equals:
            program.equals[node] = program.equals[node.args[0]]


def _before(
    first: Iterable[Any], is_taken: Callable[[Any], bool], inputs_of: Callable[[Any], Iterable[Any]]
) -> list[Any]:
    found = dict.fromkeys(filter(is_taken, first))
    pending = list(found)
    while pending:
        for item in inputs_of(pending.pop()):
            if item not in found and is_taken(item):
                found[item] = None
                pending.append(item)
    return list(found)
