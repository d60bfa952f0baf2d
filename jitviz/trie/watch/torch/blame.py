"""Finding where a step's NaN or infinity started, and saying so."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from jitviz.analysis.frames import node_stats
from jitviz.analysis.statistics import stats_of
from jitviz.dialects.torch import private
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.ir import Kind, Node, Scope, Stack, Value
from jitviz.traces.step import computable, measure, origin_of, set_results
from jitviz.trie.watch.torch.step import Step

Location = tuple[Scope, Stack | None]
_LISTED_CHARACTERS = 70
_LISTED = 3


class Spoilt(NamedTuple):
    """A weight, or a part of its optimiser's state, that an update made NaN or infinite."""

    name: str
    weight: Tensor
    tensor: Tensor


def listed(names: list[str]) -> str:
    """The first few. A real model's names are long, so then one or two must do."""
    shown = names[:_LISTED]
    while len(shown) > 1 and sum(map(len, shown)) > _LISTED_CHARACTERS:
        shown.pop()
    rest = len(names) - len(shown)
    return ", ".join(shown) + f" and {rest:,} more" * (rest > 0)


def blame_gradients(step: Step, bad: Mapping[str, Tensor]) -> None:
    """Give the step's data statistics, and as its results the losses and these gradients."""
    recording, data = step.recording, step.data
    gradients = {f"{name}.grad": gradient for name, gradient in bad.items()}
    losses = computable(data, step.named_losses())
    found = computable(data, {name: recording.value_of(g) for name, g in gradients.items()})
    measure(data, [*losses.values(), *found.values()])
    stats = data.stats or {}
    # Where the second run does not give what the first did, something ran out of our sight.
    results = {name: value for name, value in found.items() if value in stats}
    results = {name: value for name, value in results.items() if not stats[value].finite}
    if gradients and not results:
        name, gradient = next(iter(gradients.items()))
        results[name] = _measured(step, recording.add_as_it_is(gradient, name), gradient)
        data.notices.append(
            f"The recorded ops do not give the NaN or infinity in {name} again. Code that the "
            "watch cannot see made it or changed its operands, or it is older than this step."
        )
    set_results(step.graph, losses, results)


def blame_update(
    step: Step, op: str, spoilt: Spoilt, gradient: Tensor | None, at: Location
) -> None:
    """The optimiser's own ops are not recorded, so one node stands for them."""
    recorder, copy = step.recording.recorder, DIALECT.copy(spoilt.tensor)
    recorder.location, step.data.stats = at, {}
    operands = []
    if gradient is not None:
        gradient = DIALECT.copy(gradient)
        operands.append(
            _measured(step, step.recording.add_as_it_is(gradient, "gradient"), gradient)
        )
    outputs = [(copy, DIALECT.type_of(copy), None)]
    (made,) = recorder.record(op, tuple(operands), outputs, label=spoilt.name)
    step.data.value_store.kept[made] = copy
    set_results(step.graph, {}, {spoilt.name: _measured(step, made, copy)})


def blame_setting(step: Step, name: str, number: float) -> None:
    tensor = torch.tensor(number, device="cpu")
    value = _measured(step, step.recording.add_as_it_is(tensor, name), tensor)
    set_results(step.graph, {}, {name: value})


def _measured(step: Step, value: Value, tensor: Tensor) -> Value:
    stats = step.data.stats = step.data.stats or {}
    if found := stats_of(value, tensor):
        stats[value] = found
    return value


def headline(step: Step, node: Node, number: int) -> str:
    """`Step 7: NaN starts in aten.log.default, in head`, and then the lines."""
    what = "NaN" if node_stats(node, step.data.stats or {}).nan else "infinity"
    return "\n".join(filter(None, [f"Step {number}: {what} {_birth(step, node)}", _lines(node)]))


def origin_text(step: Step, values: Mapping[str, Value], end: int) -> str:
    """A sentence for a warning, if the ops tell where the NaN or infinity in `values` starts."""
    node = origin_of(step.data, values, end)
    if node is None:
        return ""
    site = node.user_site or node.site
    return f" It {_birth(step, node)}{f', at {site.source.title}:{site.line}' if site else ''}."


def _birth(step: Step, node: Node) -> str:
    scope = f", in {node.scope.path}" if node.scope.path else ""
    if node.kind is not Kind.OP:
        array = step.data.value_store.originals.get(node.outputs[0])
        if private.is_compiled_result(array):
            return "comes out of compiled code"
        if node.kind is Kind.INPUT:
            return f"comes in with the input {node.label}"
        return f"is in {node.label or 'a tensor that no recorded op made'}"
    if node.label:
        return f"starts in {node.op}, in its update of {node.label}"
    if node.stage and node.forward is not None and step.graph.nodes[node.forward].op != node.op:
        return f"starts in {node.op}, the backward of {step.graph.nodes[node.forward].op}{scope}"
    return f"starts in {node.op}{' in the backward pass' * node.stage}{scope}"


def _lines(node: Node) -> str:
    return str(node.stack) if node.stack else ""


def advice_for(optimiser: Optimizer, spoilt: Spoilt) -> str:
    """The usual causes of NaN inside an optimiser, where its settings suggest one."""
    groups = (g for g in optimiser.param_groups if any(p is spoilt.weight for p in g["params"]))
    if next(groups, {}).get("eps") == 0:
        return "Its eps is 0, so a gradient of 0 gives 0 / 0."
    if spoilt.tensor.dtype is torch.float16:
        return (
            "float16 is too narrow for eps and for squares. Keep weights in float32 and autocast."
        )
    return ""
