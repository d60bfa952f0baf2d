"""`LoweredModule` and its methods: the public face of a lowering."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from jitviz import container
from jitviz.display import Displayable
from jitviz.lite.manifest import FORMAT
from jitviz.lite.module import DEBUG_INFO_ATTRIBUTE
from jitviz.lowering.backends import exporter_of
from jitviz.lowering.core.backend import Kernel
from jitviz.lowering.core.findings import Metric
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.debug import file as debug_file
from jitviz.lowering.debug import frames
from jitviz.lowering.debug.debugger import Debugger, DebugSession
from jitviz.lowering.debug.info import BackendDebugInfo, info_of
from jitviz.lowering.interpreter.backend import Interpreted
from jitviz.lowering.precision.measuring import Measurer

if TYPE_CHECKING:
    import pandas as pd


class MethodOperations:
    """What can be done with one method. A lowered module does the same with its main method."""

    def __init__(self, lowering: Lowering, name: str | None = None) -> None:
        self._lowering = lowering
        self._name = name

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        method = self._lowering.method(self._name)
        inputs, finish = method.source.bind(args, kwargs)
        with self._lowering.table.explaining():
            outputs = method.executable.run(inputs)
            if method.example is None:
                method.example = deepcopy(inputs)
            return finish(outputs)

    def compare(self, /, *args: object, **kwargs: object) -> pd.DataFrame:
        """Each handle that runs against the source, in running order.

        `error` is the relative L2 error as it has accumulated, and `own_error` is that of the
        handle's kernels on the source's inputs. Handles that are fused share their kernel's row.

        >>> low = jv.lower(jv.trace(np.square, np.float32([1])), precision="fp16")
        >>> low.compare(np.float32([300])).nonfinite.tolist()  # 90,000 overflows fp16
        [True]
        """
        measurer = Measurer(self._lowering, self._name)
        measurer.compare(measurer.sample_of(args, kwargs))
        return self._comparison()

    def compare_many(self, samples: Iterable[object], *, cluster: object = None) -> pd.DataFrame:
        """Each handle's `compare` row with the greatest `error`, and its `sample`'s index.

        >>> low = jv.lower(jv.trace(np.square, np.float32([1])), precision="fp16")
        >>> low.compare_many([np.float32([2]), np.float32([300])])["sample"].tolist()
        [1]
        """
        measurer = Measurer(self._lowering, self._name)
        causes = measurer.compare_many(measurer.samples_of(samples), cluster)
        frame = self._comparison()
        return frame.assign(sample=[causes[handle] for handle in frame["handle"]])

    def profile(self, /, *args: object, **kwargs: object) -> pd.DataFrame:
        """The back end's time for each kernel, with the scope and line of its leading op.

        >>> jv.lower(jv.trace(np.negative, np.ones(2))).profile(np.ones(2)).op_type.tolist()
        ['Neg']
        """
        measurer, table = Measurer(self._lowering, self._name), self._lowering.table
        return frames.times(table, measurer.profile(measurer.sample_of(args, kwargs)))

    def debug(self, /, *args: object, **kwargs: object) -> Debugger:
        """A debugger for this call, stopped before its first kernel.

        >>> debugger = jv.lower(jv.trace(lambda x: np.sin(-x), np.ones(2))).debug(np.ones(2))
        >>> upcoming = debugger.step()
        >>> debugger.value(debugger.previous[0])
        array([-1., -1.])
        """
        measurer = Measurer(self._lowering, self._name)
        sample = measurer.sample_of(args, kwargs)
        measurer.use(sample)
        return Debugger(DebugSession(self._lowering, measurer.method.name, sample))

    def fit_precision(
        self,
        samples: Iterable[object],
        tolerance: float = 1e-2,
        *,
        metric: Metric | None = None,
        cluster: object = None,
        progress: bool = True,
    ) -> LoweredModule:
        """A new module that keeps enough in fp32 for each sample's error to be within `tolerance`.

        The error is `metric(got, want)`, of this module's result and the source's, or else the
        worst output's relative L2 error. The search prefers what adds least to the file. What this
        one keeps stays kept. Raises `LoweringError` if no choice will do.

        >>> x = np.float32([300])
        >>> low = jv.lower(jv.trace(np.square, x), precision="fp16")
        >>> low(x), low.fit_precision([x], progress=False)(x)
        (array([inf], dtype=float32), array([90000.], dtype=float32))
        """
        measurer = Measurer(self._lowering, self._name)
        fitted = measurer.fit(measurer.samples_of(samples), tolerance, cluster, progress, metric)
        return LoweredModule(fitted)

    def to_onnx(
        self,
        path: container.FilePath,
        *,
        samples: Iterable[object] | None = None,
        check: bool = True,
    ) -> None:
        """Write a standard ONNX model, with real fp16 or int8 where that was chosen.

        It warns of each guard, which the file cannot check, and of each input that it ignores.
        With `check`, it runs the file in a default session, on `samples` or else on inputs that the
        module has met, and warns if it departs from this module by more than rounding explains.

        >>> jv.lower(jv.trace(np.square, np.ones(2))).to_onnx("square.onnx")
        """
        method = self._lowering.method(self._name)
        exporter = exporter_of(self._lowering, "write ONNX")
        inputs = Measurer(self._lowering, self._name).checking_inputs(samples) if check else None
        exporter.write_onnx(path, method, Interpreted(method.source.program.widened), inputs)

    def _comparison(self) -> pd.DataFrame:
        return frames.comparison(self._lowering.table, self._lowering.method(self._name).name)


class LoweredModule(MethodOperations, Displayable):
    """Made by `jv.lower`. Call it like the original. Other methods are attributes, or items."""

    def __init__(self, lowering: Lowering) -> None:
        super().__init__(lowering)
        setattr(self, DEBUG_INFO_ATTRIBUTE, info_of(lowering.table))

    @property
    def debug_info(self) -> BackendDebugInfo:
        return vars(self)[DEBUG_INFO_ATTRIBUTE]

    @property
    def backend(self) -> str:
        return self._lowering.backend

    @property
    def precision(self) -> str:
        return self._lowering.precision

    @property
    def keep_fp32(self) -> tuple[int | str, ...]:
        """As it was given to `jv.lower`; after a fit, handles."""
        return self._lowering.keep_fp32

    def kernels(self) -> pd.DataFrame:
        """What the back end runs, in order.

        >>> jv.lower(jv.trace(np.negative, np.ones(2))).kernels().op_type.tolist()
        ['Neg']
        """
        dtypes = [kernel.computes_in for kernel in self._built_kernels()]
        return frames.kernels(self._lowering.table, dtypes)

    def _built_kernels(self) -> list[Kernel]:
        return [k for method in self._lowering.methods.values() for k in method.executable.kernels]

    def save(self, path: container.FilePath) -> None:
        """Write the module for `jitviz.lite`, and its debug info beside it, as a .jvdebug file.

        >>> jv.lower(jv.trace(np.square, np.ones(2))).save("square.jvm")
        """
        lowering = self._lowering
        debug_files = debug_file.files_for(container.expanded(path), lowering.table)
        parts = exporter_of(lowering, "be saved for the lite runtime").module_parts(lowering)
        container.write_together({**debug_files, path: container.pieces_of(FORMAT, parts)})

    def __getitem__(self, name: str) -> LoweredMethod:
        return LoweredMethod(self, self._lowering.method(name).name)

    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __getattr__(self, name: str) -> LoweredMethod:
        if "_lowering" not in vars(self):  # `copy` asks before there is any state
            raise AttributeError(name)
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._lowering.methods)]

    def __repr__(self) -> str:
        kernels = self._built_kernels()
        mixed = _mixture(self.precision, kernels)
        where = f"{self._lowering.type_name} on {self.backend}, {self.precision}"
        unchecked = ", unchecked" if self._lowering.unchecked else ""
        return f"<LoweredModule {where}: {len(kernels):,} kernels{mixed}{unchecked}>"


class LoweredMethod(MethodOperations):
    """One method of a lowered module."""

    def __init__(self, module: LoweredModule, name: str) -> None:
        super().__init__(module._lowering, name)
        self._module = module

    def __repr__(self) -> str:
        return f"<LoweredMethod {self._name} of {self._module!r}>"


def _mixture(asked: str, kernels: list[Kernel]) -> str:
    """How many kernels run in each precision, unless all are in fp32 as was asked."""
    counts = Counter(kernel.precision for kernel in kernels)
    names = dict.fromkeys([asked.removesuffix("-dynamic"), *sorted(counts, reverse=True), "fp32"])
    if len(names) == 1:
        return ""
    is_simulated = any((k.precision, k.computes_in) == ("fp16", "float32") for k in kernels)
    notes = {"fp16": " (simulated)"} if is_simulated else {}
    return "".join(f", {counts[name]:,} in {name}{notes.get(name, '')}" for name in names)


def lowering_of(module: LoweredModule) -> Lowering:
    return module._lowering
