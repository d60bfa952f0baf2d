"""How two results may lie on each other. Unlike values on the way, not every transpose will do."""

import re
from collections import Counter

import numpy as np

from jitviz.analysis.comparison.axes import IN_ORDER, AxisMap, Shape, gap_under, permutation_of
from jitviz.analysis.comparison.matching import Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.run import Run
from jitviz.ir import Value

GRADIENT = ".grad"


class ResultLayouts:
    """For each side, `owners` leads from a name such as "w.grad" to that weight and the ending."""

    def __init__(self, matching: Matching) -> None:
        self._matching = matching
        self._runs = run, other_run = matching.runs
        self.owners = _owners(run), _owners(other_run)
        orders = {
            permutation_of(pair.axes, run.shapes[pair.value], other_run.shapes[pair.other])
            for pair in matching.pairs
            if pair.axes and run.is_input(pair.value) and other_run.is_input(pair.other)
        }
        self._input_orders = sorted(filter(None, orders))

    def measure(
        self,
        names: tuple[str, str],
        value: Value,
        other: Value,
        data: np.ndarray,
        other_data: np.ndarray,
    ) -> Pair:
        measurer, ends = self._matching.measurer, (value, other, data, other_data)
        is_port, shape = not self._matching.is_same_program, data.squeeze().shape
        weights = self._weights_of(*names) if is_port else None
        if weights and weights.axes and self._runs[0].size(weights.value) == data.size:
            pair = measurer.at_best(*ends)
            is_right = pair.axes is None or self._fits(weights, pair.axes)
            return pair if is_right else measurer.under([weights.axes], *ends)
        is_gradient = any(name.endswith(GRADIENT) for name in names)
        if shape != other_data.squeeze().shape or (is_gradient and is_port):
            return measurer.at_best(*ends)
        # A caller reads two results of one shape alike, so a transpose between them is a fault,
        # unless it is the one between the inputs.
        return measurer.under([IN_ORDER, *self._as_inputs(shape)], *ends)

    def _weights_of(self, name: str, other_name: str) -> Pair | None:
        owners, other_owners = self.owners
        if name not in owners or other_name not in other_owners:
            return None
        pair = self._matching.best[0].get(owners[name][0])
        return pair if pair and pair.other is other_owners[other_name][0] else None

    def _fits(self, weights: Pair, axes: AxisMap) -> bool:
        """A gradient or update lies as its weight does. A symmetric weight leaves that open."""
        if axes == weights.axes:
            return True
        data, other_data = self._runs[0].source(weights.value), self._runs[1].source(weights.other)
        assert data is not None and other_data is not None
        return gap_under(axes, data, other_data).error <= 2 * weights.error

    def _as_inputs(self, shape: Shape) -> list[AxisMap]:
        """The inputs' transposes, as far as they leave this shape as it is."""
        orders = [(*order, *range(len(order), len(shape))) for order in self._input_orders]
        return [
            AxisMap(shape, order)
            for order in orders
            if len(order) == len(shape) and tuple(shape[axis] for axis in order) == shape
        ]


def _owners(run: Run) -> dict[str, tuple[Value, str]]:
    nodes = [*run.graph.inputs, *run.graph.parameters]
    counts = Counter(node.label for node in nodes)  # an optimiser's states share their labels
    weights = {node.label: node.outputs[0] for node in nodes if counts[node.label] == 1}
    owners = {}
    for name in run.returned | run.side_results:
        label = re.sub(r"(\.grad|, as written)$", "", name)
        if label and label in weights:
            owners[name] = weights[label], name[len(label) :]
    return owners
