"""One variant of a net, running on ONNX Runtime."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from google.protobuf.message import DecodeError
from onnxruntime import SessionOptions

from jitviz.container import FileError
from jitviz.errors import BackendError, UsageError
from jitviz.ir import Value
from jitviz.lite.engine import Engine, Provider, checked_providers, feeds_for, session_options
from jitviz.lite.manifest import Port
from jitviz.lowering.core.backend import Executable, Inputs, Kernel, Run
from jitviz.lowering.core.program import Program, numpy_dtype
from jitviz.lowering.ort.graph.net import Net, Op, dtype_name
from jitviz.lowering.ort.graph.seeding import seeded
from jitviz.lowering.ort.graph.sessions import engine_of, verbatim_options
from jitviz.lowering.ort.graph.sharing import stored_once
from jitviz.lowering.ort.running.fusion import Stage, read_optimised, stages_of
from jitviz.lowering.ort.running.stepping import OrtRun

_PROFILED_RUNS = 4  # the first warms up
_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_TIME_SUFFIX = "_kernel_time"
_COMPILED = "contains compiled nodes"  # as ONNX Runtime says why it writes no optimised model
_OWN_KERNELS = (
    "A provider compiles this model into kernels of its own, which it does not show. "
    "The kernels that are listed and stepped are the model's ONNX ops."
)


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


@dataclass(eq=False, repr=False)
class OrtExecutable(Executable):
    program: Program
    providers: list[Provider]
    threads: int | None
    net: Net
    deployed: Callable[[], Net] | None = None  # makes the net to export, if `net` only simulates it

    def __post_init__(self) -> None:
        self.inputs, self.outputs = ports_of(self.program, self.net)
        self._stage_engines: dict[Stage, Engine] = {}

    @cached_property
    def engine(self) -> Engine:
        """A fit only runs its trials, so they never pay for reading their kernels back."""
        return engine_of(self.net, session_options(self.threads), self.providers)

    @cached_property
    def optimised(self) -> Net:
        with _scratch_folder("the optimised model") as folder:
            path = Path(folder, "model.onnx")
            try:
                options = _writing(session_options(self.threads), path)
                self.engine = engine_of(self.net, options, self.providers)
            except BackendError as error:
                self.engine = engine_of(self.net, session_options(self.threads), self.providers)
                if _COMPILED not in str(error):
                    raise OSError(error.args[0]) from error  # so only the writing failed
                self.caveat = _OWN_KERNELS
                options = _writing(verbatim_options(self.threads), path)
                engine_of(self.net, options, checked_providers(None))
            optimised = read_optimised(path, self.net)
        self.engine.handles |= optimised.handles_by_name()
        numbers = count()
        ops = [
            op.changed(lambda op: replace(op, name=f"kernel{next(numbers)}"))
            for op in optimised.ops
        ]
        return replace(optimised, ops=ops)

    @cached_property
    def stages(self) -> list[Stage]:
        return stages_of(self.optimised)

    @property
    def kernels(self) -> Sequence[Kernel]:
        return [stage.kernel for stage in self.stages]

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        return self.engine.call(self.inputs, self.outputs, inputs)

    def run_seeded(self, inputs: Inputs) -> list[np.ndarray]:
        if not self.program.random_handles:
            return self.run(inputs)
        net = seeded(self.net, self.program.random_handles)
        engine = engine_of(net, session_options(self.threads), self.providers)
        return engine.call(self.inputs, self.outputs, inputs)

    @property
    def folded(self) -> frozenset[int]:
        return self.net.folded

    def start(self, inputs: Inputs) -> Run:
        feeds = feeds_for(self.inputs, inputs)
        return OrtRun(self.program, self.stages, self._stage_engines, self.providers, feeds)

    def file_size(self) -> int:
        net = stored_once(self.deployed() if self.deployed else self.net)
        return net.skeleton().ByteSize() + sum(w.nbytes for w in net.large_weights().values())

    def release(self) -> None:
        self._stage_engines.clear()

    def profile(self, inputs: Inputs) -> list[float]:
        if self.stages and self.caveat:
            raise UsageError(f"there are no times by kernel. {self.caveat}")
        options = verbatim_options(self.threads)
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
        return [_own_time(stage.main, times) for stage in self.stages]


def _writing(options: SessionOptions, path: Path) -> SessionOptions:
    options.optimized_model_filepath = str(path)
    options.add_session_config_entry(_WEIGHTS_FILE, "weights")
    return options


def _own_time(op: Op, times: dict[str, list[float]]) -> float:
    """For all its rounds in one run, without the time of the ops in its bodies."""

    def total(op: Op) -> float:
        runs = np.array_split(times.get(op.name, []), _PROFILED_RUNS)
        return float(median(sum(run) for run in runs[1:]))

    return max(total(op) - sum(total(inner) for body in op.bodies for inner in body.ops), 0.0)
