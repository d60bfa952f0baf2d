"""The nodes that lie between the last values that agree and a pair that does not."""

from collections.abc import Iterator

from jitviz.analysis.comparison.matching import Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.run import is_float
from jitviz.dialects import op_info
from jitviz.ir import Value

_FIRST_LAYERS = 3


class Region:
    """One side's values behind `end`, back to those with an error of at most `level`."""

    def __init__(self, matching: Matching, side: int, end: Value, level: float) -> None:
        self.run, self._best = matching.runs[side], matching.best[side]
        self._matching, self._side, self._level = matching, side, level
        self.end = end
        found, pending = {end}, [end]
        self.sources: dict[Value, None] = {}  # the inputs, weights and constants that it reads
        while pending:
            value = pending.pop()
            is_sound = value is not end and self._is_sound(value)
            for parent in self.run.parents[value]:
                if self.run.is_source(parent):
                    self.sources[parent] = None
                elif parent not in found and self._is_suspect(parent, is_sound):
                    found.add(parent)
                    pending.append(parent)
        self.values = sorted(found, key=lambda value: (self.run.times[value], value.node))

    @property
    def node_ids(self) -> tuple[int, ...]:
        return tuple(sorted({value.node for value in self.values}))

    def _is_sound(self, value: Value) -> bool:
        pair = self._best.get(value)
        return pair is not None and pair.severity <= self._level

    def _is_suspect(self, value: Value, is_behind_sound: bool) -> bool:
        """A value with the right elements is still one if it may have them in the wrong place."""
        if not self._is_sound(value):
            return not is_behind_sound
        if self._is_in_place(self._best[value]):
            return False
        is_view = value.base is not None and self.run.nodes[value.node].is_view
        return is_view or self.run.root(value) is not value or self._does_nothing(value)

    def _is_in_place(self, pair: Pair) -> bool:
        return self._matching.is_same_program and not (pair.axes and pair.axes.order)

    def _does_nothing(self, value: Value) -> bool:
        """As `var + 1e-12` does, where the other side adds an epsilon that counts."""
        partner = self._partner(value)
        return any(self._partner(parent) is partner for parent in self.run.parents[value])

    def _partner(self, value: Value) -> Value | None:
        pair = self._best.get(value)
        if pair is None:
            return None
        return pair.value if self._side else pair.other

    def weights_read(self, value: Value) -> Iterator[Value]:
        """The weights that a node combines with something else."""
        operands = [self.run.root(item) for item in self.run.operands(value)]
        for item in operands if len(operands) > 1 else ():
            if self.is_weight(item):
                yield item

    def is_weight(self, value: Value) -> bool:
        run = self.run
        if not (run.is_source(value) and is_float(value) and value in run.shapes):
            return False
        return run.size(value) > 1 and not self._is_data(value)

    def _is_data(self, value: Value) -> bool:
        """A port may take its weights as arguments, but then inside a container."""
        label = self.run.nodes[value.node].label or ""
        partner = self._partner(value)
        is_others_weight = partner and not self._matching.runs[1 - self._side].is_input(partner)
        return self.run.is_input(value) and label.isidentifier() and not is_others_weight

    def extended(self, count: int) -> Value:
        """The end, moved on over at most `count` unpaired ops that apply a gain or a bias."""
        run, end = self.run, self.end
        for _ in range(count):
            readers = run.readers.get(end, ())
            if len(readers) != 1 or op_info(readers[0].op).category != "arithmetic":
                break
            following = readers[0].outputs[0]
            if following in self._best or not any(self.weights_read(following)):
                break
            end = following
        return end

    def weights(self) -> list[Value]:
        return list(filter(self.is_weight, self.sources))

    def uses(self, layer: Value) -> int:
        """How often the region applies this layer's op to this layer's weight."""
        node = self.run.nodes[layer.node]
        weight = next(self.weights_read(layer))
        partner = self._partner(weight)
        return sum(
            self.run.nodes[value.node].op == node.op
            and partner in map(self._partner, self.weights_read(value))
            for value in self.values
        )

    def end_of_first_layers(self) -> Value | None:
        """None unless the region is many layers deep."""
        depths: dict[Value, int] = {}
        for value in self.values:
            behind = max((depths.get(item, 0) for item in self.run.parents[value]), default=0)
            depths[value] = behind + any(self.weights_read(value))
        if depths[self.end] <= _FIRST_LAYERS + 1:
            return None
        return next(value for value in self.values if depths[value] == _FIRST_LAYERS)

    def layers(self) -> list[Value]:
        """The values that an op makes from a weight."""
        return [value for value in self.values if any(self.weights_read(value))]
