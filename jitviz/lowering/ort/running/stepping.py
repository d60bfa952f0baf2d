"""One call of an optimised net, made a kernel at a time.

The kernels of a body come before the op that holds it. Each is stepped once, and then runs in
every round that the call makes of its body: in none at all, if its branch is not taken.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from jitviz.errors import BackendError
from jitviz.ir import Value
from jitviz.lite.engine import Engine, Provider
from jitviz.lowering.core.accuracy import over_rounds
from jitviz.lowering.core.backend import Run
from jitviz.lowering.core.program import Program
from jitviz.lowering.ort.graph.net import Body, Net, all_ops, described, dtype_name
from jitviz.lowering.ort.graph.seeding import seeded
from jitviz.lowering.ort.graph.sessions import kernel_engine
from jitviz.lowering.ort.running.control import Control, Frame
from jitviz.lowering.ort.running.fusion import Stage

_Rounds = list[tuple[Body, Frame]]


class OrtRun(Run):
    """`engines` is a cache that the runs of one executable share."""

    def __init__(
        self,
        program: Program,
        stages: Sequence[Stage],
        engines: dict[Stage, Engine],
        providers: list[Provider],
        feeds: Frame,
    ) -> None:
        self._program, self._stages, self._providers = program, stages, providers
        self._shared_engines = engines
        self._drawing_engines: dict[Stage, Engine] = {}  # each run's draws start afresh
        self._position = 0
        self._frames: dict[Body | None, list[Frame]] = {None: [feeds]}
        self._holders = {body: stage for stage in stages for body in stage.main.bodies}
        # For each op whose bodies have been entered, its rounds in each frame of its own graph.
        self._entered: dict[Stage, tuple[Control, list[_Rounds]]] = {}
        self._last_readers = {
            (stage.body, name): stage for stage in stages for name in stage.inputs
        }
        self._names: dict[Value, list[str]] = {}
        self._source: Mapping[Value, np.ndarray] = {}

    def follow(self, source: Mapping[Value, np.ndarray]) -> None:
        self._source = source

    def skips_next(self) -> bool:
        with suppress(BackendError):  # the step itself will raise it
            return not self._frames_of(self._stages[self._position].body)
        return False

    def step(self) -> dict[Value, np.ndarray]:
        stage = self._stages[self._position]
        frames, net = self._frames_of(stage.body), stage.net
        results = (
            self._finish(stage) if stage.main.bodies else [self._run(stage, f) for f in frames]
        )
        self._position += 1
        for frame, arrays in zip(frames, results, strict=True):
            for name in stage.inputs:
                if self._last_readers[stage.body, name] is stage and name not in net.outputs:
                    del frame[name]
            frame.update(zip(stage.outputs, arrays, strict=True))
        made, self._names = {}, {}
        for name in stage.outputs:
            if (array := over_rounds([frame[name] for frame in frames])) is None:
                continue
            if encoding := net.encodings.get(name):
                array = (array.astype(np.float32) - encoding.zero_point) * encoding.scale
            for value in net.sources.get(encoding.name if encoding else name, ()):
                made[value] = array
                self._names.setdefault(value, []).append(name)
        return made

    def substitute(self, value: Value, array: np.ndarray) -> None:
        stage = self._stages[self._position - 1]
        for name in self._names[value]:
            new = array
            if encoding := stage.net.encodings.get(name):
                new = (np.rint(array / encoding.scale) + encoding.zero_point).clip(0, 255)
            _replace(self._frames[stage.body], name, new)

    def _frames_of(self, body: Body | None) -> list[Frame]:
        if body is not None and body not in self._frames:
            self._enter(self._holders[body])
        return self._frames[body]

    def _enter(self, stage: Stage) -> None:
        control = Control(self._program, stage.net, stage.main, self._engine_of)
        rounds = [control.rounds(frame) for frame in self._frames_of(stage.body)]
        self._entered[stage] = control, rounds
        for body in stage.main.bodies:
            frames = self._frames[body] = [f for each in rounds for at, f in each if at is body]
            for item in body.inputs if frames else ():
                for value in self._source.keys() & stage.net.sources.get(item.name, ()):
                    _replace(frames, item.name, self._source[value])

    def _finish(self, stage: Stage) -> list[list[Any]]:
        if stage not in self._entered:  # its bodies have no kernels
            self._enter(stage)
        control, rounds = self._entered[stage]
        names, results = list(filter(None, stage.main.outputs)), []
        for frame, own in zip(self._frames[stage.body], rounds, strict=True):
            outputs = control.outputs(frame, own) if control.can_step else None
            found = dict(zip(names, outputs, strict=True)) if outputs else None
            results.append(
                [found[name] for name in stage.outputs] if found else self._run(stage, frame)
            )
        del self._entered[stage]
        self._frames.update({body: [] for body in stage.main.bodies})
        return results

    def _run(self, stage: Stage, frame: Frame) -> list[Any]:
        if not stage.outputs:  # a session has folded its readers away
            return []
        feeds = {name: frame[name] for name in stage.inputs}
        handles = (handle for op in all_ops(stage.ops) for handle in op.handles)
        draws = not self._program.random_handles.isdisjoint(handles)
        engines = self._drawing_engines if draws else self._shared_engines
        if stage not in engines:
            inputs = [_described(stage.net, name, item) for name, item in feeds.items()]
            try:
                engines[stage] = self._engine_of(stage.net.part(stage.ops, inputs, stage.outputs))
            except BackendError:  # some fused ops load only with their operands' shapes
                inputs = list(map(_with_shape, inputs, feeds.values()))
                engine = self._engine_of(stage.net.part(stage.ops, inputs, stage.outputs))
                return engine.run(stage.outputs, feeds)
        return engines[stage].run(stage.outputs, feeds)

    def _engine_of(self, net: Net) -> Engine:
        return kernel_engine(seeded(net, self._program.random_handles), self._providers)


def _described(net: Net, name: str, item: Any) -> Any:
    if name in net.containers:
        return net.described(name)
    if isinstance(item, list):
        maker = net.producers().get(name)  # only the op that made an empty one knows its type
        declared = maker.attribute("dtype", TensorProto.FLOAT) if maker else TensorProto.FLOAT
        return described(name, f"sequence({item[0].dtype if item else dtype_name(declared)})")
    return described(name, item.dtype)


def _with_shape(info: ValueInfoProto, item: Any) -> ValueInfoProto:
    if not (isinstance(item, np.ndarray) and info.type.HasField("tensor_type")):
        return info
    return helper.make_tensor_value_info(info.name, info.type.tensor_type.elem_type, item.shape)


def _replace(frames: list[Frame], name: str, new: Any) -> None:
    """`new` holds the value of every frame, as `over_rounds` joins them."""
    olds = [frame[name] for frame in frames]
    if not all(isinstance(item, np.ndarray) for item in (new, *olds)):
        if len(frames) == 1 and isinstance(new, list):
            frames[0][name] = new
        return
    with np.errstate(all="ignore"):
        new = np.asarray(new, olds[0].dtype, order="C")
    if new.size == sum(old.size for old in olds):
        parts = np.split(new.ravel(), np.cumsum([old.size for old in olds[:-1]], dtype=int))
        for frame, old, part in zip(frames, olds, parts, strict=True):
            frame[name] = part.reshape(old.shape)
    elif len(frames) == 1:
        frames[0][name] = new
