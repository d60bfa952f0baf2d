"""One variant of a net, running on ONNX Runtime."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper

from jitviz.container import FileError
from jitviz.errors import BackendError
from jitviz.ir import Value
from jitviz.lite.engine import Engine, feeds_for, session_options
from jitviz.lite.manifest import Port
from jitviz.lowering.backend import Executable, Inputs, Kernel, Run
from jitviz.lowering.ort.fusion import Stage, read_optimised, stages_of
from jitviz.lowering.ort.net import Net, dtype_name, element_type
from jitviz.lowering.ort.sessions import (
    engine_of,
    handles_by_name,
    kernel_options,
    verbatim_options,
)
from jitviz.lowering.program import Program, numpy_dtype

_PROFILED_RUNS = 4  # the first warms up
_TIME_SUFFIX = "_kernel_time"


def ports_of(program: Program, net: Net) -> tuple[list[Port], list[Port]]:
    def ports(names: Sequence[str], values: Sequence[Value]) -> list[Port]:
        return [
            Port(name, dtype, dtype_name(net.types[name]) if name in net.types else dtype)
            for name, dtype in zip(names, map(numpy_dtype, values), strict=True)
        ]

    inputs = [node.outputs[0] for node in program.graph.inputs]
    names = [item.name for item in net.inputs]
    return ports(names, inputs), ports(net.outputs, program.graph.outputs)


@contextmanager
def _scratch_folder(content: str) -> Iterator[str]:
    """ONNX Runtime does not report every failed write, so a full disk may show only on reading."""
    try:
        with TemporaryDirectory(prefix="jitviz-", ignore_cleanup_errors=True) as folder:
            yield folder
    except (OSError, ValueError, DecodeError) as error:
        raise FileError(
            f"cannot write {content} to a temporary folder. If the disk is full, free some space "
            f"or set TMPDIR. The cause: {error}"
        ) from error


class OrtExecutable(Executable):
    """`deployed` makes the net to export, which differs where fp16 is only simulated."""

    def __init__(
        self,
        program: Program,
        net: Net,
        deployed: Callable[[], Net],
        providers: list[Any],
        threads: int | None,
    ) -> None:
        self.program = program
        self.net = net
        self.deployed = deployed
        self.providers = providers
        self._threads = threads
        self.inputs, self.outputs = ports_of(program, net)
        self._stage_engines: dict[Stage, Engine] = {}

    @cached_property
    def engine(self) -> Engine:
        """A fit only runs its trials, so they never pay for reading their kernels back."""
        return engine_of(self.net, session_options(self._threads), self.providers)

    @cached_property
    def optimised(self) -> Net:
        options = session_options(self._threads)
        with _scratch_folder("the optimised model") as folder:
            path = Path(folder, "model.onnx")
            options.optimized_model_filepath = str(path)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "weights"
            )
            try:
                self.engine = engine_of(self.net, options, self.providers)
            except BackendError as error:
                engine_of(self.net, session_options(self._threads), self.providers)
                raise OSError(error.args[0]) from error  # so only the writing failed
            optimised = read_optimised(path, self.net)
        self.engine.handles |= handles_by_name(optimised.ops)
        ops = [replace(op, name=f"kernel{index}") for index, op in enumerate(optimised.ops)]
        return replace(optimised, ops=ops)

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.optimised)

    @property
    def kernels(self) -> Sequence[Kernel]:
        return [stage.kernel for stage in self.stages]

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        return self.engine.call(self.inputs, self.outputs, inputs)

    def start(self, inputs: Inputs) -> Run:
        return _OrtRun(self, feeds_for(self.inputs, inputs))

    def release(self) -> None:
        self._stage_engines.clear()

    def run_stage(self, stage: Stage, feeds: dict[str, Any]) -> list[Any]:
        if stage not in self._stage_engines:
            inputs = [self._described(name, array) for name, array in feeds.items()]
            part = self.optimised.part(stage.ops, inputs, stage.outputs)
            self._stage_engines[stage] = engine_of(part, kernel_options(), self.providers)
        return self._stage_engines[stage].run(stage.outputs, feeds)

    def _described(self, name: str, array: Any) -> onnx.ValueInfoProto:
        if isinstance(array, list):  # an ONNX sequence
            element = element_type(array[0].dtype) if array else onnx.TensorProto.FLOAT
            return helper.make_tensor_sequence_value_info(name, element, None)
        return helper.make_tensor_value_info(name, element_type(array.dtype), None)

    def profile(self, inputs: Inputs) -> list[float]:
        options = verbatim_options(self._threads)
        options.enable_profiling = True
        with _scratch_folder("the profile") as folder:
            options.profile_file_prefix = str(Path(folder, "profile"))
            engine = engine_of(self.optimised, options, self.providers)
            try:
                for _ in range(_PROFILED_RUNS):
                    engine.call(self.inputs, self.outputs, inputs)
            finally:
                path = Path(engine.session.end_profiling())
            events = json.loads(path.read_bytes())
        times: dict[str, list[float]] = {}
        for event in events:
            if event["name"].endswith(_TIME_SUFFIX):
                times.setdefault(event["name"].removesuffix(_TIME_SUFFIX), []).append(event["dur"])
        # The casts that simulate fp16 would not run on a device.
        return [float(median(times.get(stage.main.name, [])[1:] or [0])) for stage in self.stages]


class _OrtRun(Run):
    def __init__(self, executable: OrtExecutable, feeds: dict[str, Any]) -> None:
        self._executable = executable
        self._arrays = feeds
        self._position = 0
        self._last_readers = {name: stage for stage in executable.stages for name in stage.inputs}
        self._names: dict[Value, list[str]] = {}

    def step(self) -> dict[Value, np.ndarray]:
        net, stage = self._executable.optimised, self._executable.stages[self._position]
        feeds = {name: self._arrays[name] for name in stage.inputs}
        results = self._executable.run_stage(stage, feeds)
        self._position += 1
        for name in stage.inputs:
            if self._last_readers[name] is stage:
                del self._arrays[name]
        made, self._names = {}, {}
        for name, array in zip(stage.outputs, results, strict=True):
            self._arrays[name] = array
            encoding = net.encodings.get(name)
            if encoding:
                array = (array.astype(np.float32) - encoding.zero_point) * encoding.scale
            for value in net.sources.get(encoding.name if encoding else name, ()):
                made[value] = array
                self._names.setdefault(value, []).append(name)
        return made

    def substitute(self, value: Value, array: np.ndarray) -> None:
        for name in self._names[value]:
            old, new = self._arrays[name], array
            if encoding := self._executable.net.encodings.get(name):
                new = (np.rint(array / encoding.scale) + encoding.zero_point).clip(0, 255)
            with np.errstate(all="ignore"):
                new = np.asarray(new, old.dtype, order="C")
            self._arrays[name] = new.reshape(old.shape) if new.size == old.size else new
