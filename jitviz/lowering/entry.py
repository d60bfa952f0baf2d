"""What can be done with one method of a lowered module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from jitviz.capture.sample import Args, as_call
from jitviz.container import FilePath
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.lowering import examiner
from jitviz.lowering.backend import Inputs
from jitviz.lowering.comparison import compare, source_run
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import SOURCE_COLUMNS, frame_of
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.findings import Row

if TYPE_CHECKING:
    import pandas as pd

    from jitviz.lowering.fit import Examine
    from jitviz.lowering.module import LoweredModule

_ROW_COLUMNS = ("handle", *SOURCE_COLUMNS[:4], *Row._fields[1:], *SOURCE_COLUMNS[4:])


def as_samples(samples: Any) -> Iterable[Any]:
    lone = isinstance(samples, Args | dict) or dialect_of(samples) is not None
    if lone or not isinstance(samples, Iterable):
        raise UsageError(f"expected a list of samples, not one {type(samples).__name__}: pass [x]")
    return samples


class Entry:
    """A lowered module acts as its main method, so both have these members."""

    def _target(self) -> tuple[LoweredModule, CompiledMethod]:
        raise NotImplementedError

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, method = self._target()
        call = method.bind(args, kwargs)
        with module._explaining():
            return call.finish(method.executable.run(call.numpy_inputs()))

    def compare(self, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
        """Each handle that runs against the source, in running order.

        `error` is the relative L2 error as it has accumulated, and `own_error` is that of the
        handle's kernels on the source's inputs. Handles that are fused share their kernel's row.
        """
        module, method = self._target()
        inputs = method.bind(args, kwargs).numpy_inputs()
        program, findings = method.source.program, module.debug_info._findings
        with module._explaining(), findings.during("compare"):
            values, reference = source_run(program, inputs)
            method.source.check_guards(reference)
            module._last_call = (method.name, Args(*args, **kwargs))
            findings.rows, findings.output_error = {}, None
            for row in compare(program, method.executable, inputs, values):
                findings.note(row)
            outputs = method.executable.run(inputs)
            findings.output_error = examiner.output_error(program, outputs, reference)
            return self._rows_frame(findings.rows)

    def compare_many(self, samples: Iterable[Any], *, cluster: Any = None) -> pd.DataFrame:
        """Each handle's `compare` row with the greatest `error`, and its `sample`'s index."""
        module, method = self._target()
        findings = module.debug_info._findings
        keep = sorted(method.keep)
        requests = (("rows", keep, inputs) for inputs in self._inputs_of(samples))
        causes: dict[int, int] = {}
        with module._explaining(), findings.during("compare"):
            findings.rows, findings.output_error = {}, None
            for index, rows in enumerate(self._examine(cluster)(requests)):
                for row in map(Row._make, rows):
                    if row.handle not in causes or row[1:] > findings.rows[row.handle][1:]:
                        causes[row.handle] = index
                        findings.note(row)
            frame = self._rows_frame(findings.rows)
        return frame.assign(sample=[causes[handle] for handle in frame["handle"]])

    def profile(self, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
        """The back end's time for each kernel, with the scope and line of its leading op."""
        module, method = self._target()
        inputs, info = method.bind(args, kwargs).numpy_inputs(), module.debug_info
        kernels = [kernel for kernel in info._kernels if kernel.method == method.name]
        with module._explaining(), info._findings.during("profile"):
            method.source.check_guards(method.executable.run(inputs))
            module._last_call = module._last_call or (method.name, Args(*args, **kwargs))
            timed = list(zip(kernels, method.executable.profile(inputs), strict=True))
            info._findings.times = {kernel.name: time for kernel, time in timed}
        rows = [
            (kernel.name, kernel.handles, scope, time, kernel.op_type, *lines)
            for kernel, time in timed
            for _, scope, *lines in [info._columns(info._leading(kernel.handles))]
        ]
        columns = ("kernel", "handles", "scope", "time_us", "op_type", *SOURCE_COLUMNS[2:])
        return frame_of(rows, columns)

    def debug(self, /, *args: Any, **kwargs: Any) -> Debugger:
        """A debugger for this call, stopped before its first kernel."""
        module, method = self._target()
        inputs = [array.copy() for array in method.bind(args, kwargs).numpy_inputs()]
        module._last_call = (method.name, Args(*args, **kwargs))
        return Debugger(module, method, inputs)

    def fit_precision(
        self,
        samples: Iterable[Any],
        tolerance: float = 1e-2,
        *,
        cluster: Any = None,
        progress: bool = True,
    ) -> LoweredModule:
        """A new module that keeps enough in fp32 for every output to be within `tolerance`.

        What this one keeps stays kept. Raises `LoweringError` if no choice will do.
        """
        from jitviz.lowering.fit import Fit

        if not tolerance >= 0:
            raise UsageError(f"the tolerance is a relative error, such as 1e-2, not {tolerance!r}")
        module, method = self._target()
        inputs, findings = list(self._inputs_of(samples)), module.debug_info._findings
        with module._explaining(), findings.during("fit_precision"):
            findings.rows, findings.output_error = {}, None
            keep = Fit(method, inputs, tolerance, self._examine(cluster), findings).run(progress)
            findings.fitted = tuple(sorted(keep))
            return module._keeping(findings.fitted)

    def to_onnx(self, path: FilePath) -> None:
        """Write a standard ONNX model, with real fp16 or int8 where that was chosen.

        It warns of each guard, which the file cannot check, and of each input that it ignores.
        """
        module, method = self._target()
        module._exporter("write ONNX").write_onnx(path, method)

    def _inputs_of(self, samples: Iterable[Any]) -> Iterator[Inputs]:
        """Copies, since a loader may fill the same buffer again."""
        module, method = self._target()
        call = None
        for call in map(as_call, as_samples(samples)):
            inputs = method.bind(call.args, call.kwargs).numpy_inputs()
            module._last_call = (method.name, call)
            yield [array.copy() for array in inputs]
        if call is None:
            raise UsageError("there are no samples: pass at least one")

    def _examine(self, cluster: Any) -> Examine:
        module, method = self._target()
        source = method.source
        if cluster is None:
            built = (method.keep, method.executable)
            local = examiner.Examiner(source.program, method.build, source.check_guards, built)
            return lambda requests: (local(*request) for request in requests)
        if not hasattr(cluster, "_examine"):
            raise UsageError(
                f"cluster takes what jv.rpc.connect gives, not a {type(cluster).__name__}"
            )
        module_id = module.debug_info._module_id
        data = examiner.to_bytes(
            source.program, module_id, module.backend, module.precision, method.calibration
        )
        return partial(cluster._examine, data)

    def _rows_frame(self, rows: dict[int, Row]) -> pd.DataFrame:
        info = self._target()[0].debug_info
        table = [
            (handle, *place[:4], *rows[handle][1:], *place[4:])
            for handle in sorted(rows)
            for place in [info._columns(handle)]
        ]
        return frame_of(table, _ROW_COLUMNS)
