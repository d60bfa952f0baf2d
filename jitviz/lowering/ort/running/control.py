"""Running a net's `If`, `Loop` or `Scan` a body at a time, to see what each round is given."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jitviz.dialects import flow_of, plain
from jitviz.dialects.flow import Branches
from jitviz.errors import BackendError
from jitviz.ir.nesting import all_nodes
from jitviz.lite.engine import Engine, Provider
from jitviz.lite.values import contiguous, converted
from jitviz.lowering.core.program import Program
from jitviz.lowering.ort.graph.bodies import Path
from jitviz.lowering.ort.graph.net import Body, Net, Op, dtype_name
from jitviz.lowering.ort.graph.sessions import kernel_engine
from jitviz.runtime.control_flow import run_flow

Frame = dict[str, Any]  # the values of one run of a graph, by name


class Control:
    """One op of `net` that has bodies. The core's control flow decides which of them run."""

    def __init__(
        self, program: Program, net: Net, op: Op, engine_of: Callable[[Net], Engine]
    ) -> None:
        holders = (node for node in all_nodes(program.graph) if node.subgraphs)
        self._node = next(node for node in holders if program.handle_of(node) in op.handles)
        self._flow = flow_of(self._node)
        self._net, self._op = net, op
        self._engine_of = engine_of
        self._engines: dict[Body, Engine] = {}
        self.parts = {body: net.inside(body) for body in op.bodies}

    @property
    def can_step(self) -> bool:
        return self._flow.is_interpreted

    def rounds(self, frame: Frame) -> list[tuple[Body, Frame]]:
        """Each run of a body that this call of the op makes, with all that it is given."""
        found = []

        def run(body: Body, given: Frame) -> Sequence[Any]:
            found.append((body, given))
            part = self.parts[body]
            if isinstance(self._flow, Branches):  # nothing further depends on its results
                return [None] * len(part.outputs)
            if body not in self._engines:
                try:
                    self._engines[body] = self._engine_of(part.for_any_shapes())
                except BackendError:  # some fused ops load only with their operands' shapes
                    self._engines[body] = self._engine_of(part)
            return self._engines[body].run(part.outputs, given)

        if self.can_step:
            self._run(frame, run)
        return found

    def outputs(self, frame: Frame, rounds: Sequence[tuple[Body, Frame]]) -> list[Any] | None:
        """The op's outputs from its finished `rounds`, or None if those now call for more."""
        ahead = iter(rounds)

        def run(body: Body, given: Frame) -> Sequence[Any]:
            finished, part = next(ahead)[1], self.parts[body]
            return [
                finished[name] if name in finished else part.weights[name] for name in part.outputs
            ]

        try:
            results = map(plain, self._run(frame, run))
        except StopIteration:
            return None
        types, names = self._net.types, filter(None, self._op.outputs)
        return [
            converted(item, dtype_name(types[name])) if name in types else item
            for name, item in zip(names, results, strict=True)
        ]

    def _run(self, frame: Frame, run: Callable[[Body, Frame], Sequence[Any]]) -> list[Any]:
        node, weights = self._node, self._net.weights
        operands: dict[Any, Any] = defaultdict(
            lambda: None
        )  # a body finds what it captures by name
        for value, name in zip(node.args, self._op.inputs, strict=False):
            operands[value] = frame[name] if name in frame else weights.get(name)
        bodies = {body.name: body for body in self._op.bodies}

        def run_body(index: int, number: int | None, inputs: list[Any]) -> list[Any]:
            body = bodies[node.subgraphs[index].name]
            given = {name: frame[name] for name in body.captured if name not in weights}
            for item, array in zip(body.inputs, inputs, strict=False):
                given[item.name] = contiguous(plain(array))
            return list(run(body, given))

        return run_flow(node, self._flow, operands, run_body)


def frames_at(
    program: Program, path: Path, frames: Iterator[Frame], providers: list[Provider]
) -> Iterator[Frame]:
    """What the last body of `path` is given, each time that these calls of the net reach it."""
    if not path:
        yield from frames
        return
    net, op, body = path[-1]
    control = Control(program, net, op, lambda part: kernel_engine(part, providers))
    made = [name for name in dict.fromkeys(op.reads) if name in net.producers()]
    start = net.for_any_shapes() if path[:-1] else net
    before = kernel_engine(start.giving(made), providers) if made else None
    for frame in frames_at(program, path[:-1], frames, providers):
        arrays = zip(made, before.run(made, frame) if before else (), strict=True)
        yield from (given for at, given in control.rounds(frame | dict(arrays)) if at is body)
