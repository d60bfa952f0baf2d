"""The traced call, at other sizes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import BoundArguments
from typing import Any

import numpy as np

from jitviz.capture.sample import Args
from jitviz.capture.symbolic import Shapes, capture_class, changes_undone
from jitviz.dialects import Dialect, dialect_named
from jitviz.ir import Graph
from jitviz.lite.formulas import evaluate
from jitviz.lite.sizes import Sizes
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.program import in_library
from jitviz.runtime.state.trees import Binding


def resized(inputs: Inputs, shapes: Shapes, sizes: Sizes) -> list[np.ndarray]:
    """Copies whose dynamic axes are cut short or repeated, so that indices stay valid."""
    arrays = []
    for array, shape in zip(inputs, shapes, strict=True):
        lengths: Any = [evaluate(size, sizes) if type(size) is str else size for size in shape]
        if not array.size:
            array = np.zeros(lengths, array.dtype)
        for axis, length in enumerate(lengths):
            if length != array.shape[axis]:
                array = array.take(np.arange(length), axis, mode="wrap")
        arrays.append(np.array(array, order="C"))
    return arrays


@dataclass(eq=False)
class TracedCode:
    """What a trace ran: `function`, with its first `positional` arguments given by position."""

    graph: Graph
    function: Callable[..., Any]
    positional: int

    @property
    def dialect(self) -> Dialect:
        return dialect_named(self.graph.inputs[0].outputs[0].type.library)

    @contextmanager
    def on_real_arrays(self, call: Args) -> Iterator[None]:
        """For a call or a replay that must leave the model as it is."""
        settings = capture_class(self.dialect).settings_of(self.graph)
        with changes_undone(self.function, call), settings:
            yield

    def call_with(self, inputs: Inputs) -> Args:
        """In new containers, which the code may change as it did the traced ones."""
        graph, binding = self.graph, Binding()
        values = [node.outputs[0] for node in graph.inputs]
        arrays = {v: in_library(v, data) for v, data in zip(values, inputs, strict=True)}
        given = {name: binding.build(tree, arrays) for name, tree in graph.arguments.items()}
        bound = BoundArguments(graph.signature, given)
        args, names = bound.args, list(graph.signature.parameters)
        by_name = dict(zip(names[self.positional :], args[self.positional :], strict=False))
        return Args(*args[: self.positional], **by_name, **bound.kwargs)
