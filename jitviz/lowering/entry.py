"""What can be done with one method of a lowered module."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from jitviz.capture.sample import Args, as_call
from jitviz.container import FilePath
from jitviz.dialects import dialect_of
from jitviz.errors import JitvizError, UsageError
from jitviz.lowering import examiner
from jitviz.lowering.comparison import compare, source_run
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import SOURCE_COLUMNS, NamedKernel, frame_of
from jitviz.lowering.debugger import Debugger
from jitviz.lowering.findings import Row
from jitviz.lowering.kept_samples import Sample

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
        sample, findings = self._sample_of(args, kwargs), module.debug_info._findings
        program, samples = method.source.program, module._samples[method.name]
        with module._explaining(), findings.during("compare", method.name):
            values, reference = source_run(program, sample.inputs)
            method.source.check_guards(reference)
            self._use(sample)
            found = findings.afresh(method.name)
            for row in compare(program, method.executable, sample.inputs, values):
                findings.note(method.name, row)
            outputs = method.executable.run(sample.inputs)
            found.errors[sample.key] = examiner.output_error(program, outputs, reference)
            samples.add(sample, found.errors[sample.key])
            found.judged = frozenset([sample.key])
            return self._rows_frame(found.rows)

    def compare_many(self, samples: Iterable[Any], *, cluster: Any = None) -> pd.DataFrame:
        """Each handle's `compare` row with the greatest `error`, and its `sample`'s index."""
        module, method = self._target()
        causes = self._compare_many(self._samples_of(samples), cluster)
        frame = self._rows_frame(module.debug_info._findings.of(method.name).rows)
        return frame.assign(sample=[causes[handle] for handle in frame["handle"]])

    def profile(self, /, *args: Any, **kwargs: Any) -> pd.DataFrame:
        """The back end's time for each kernel, with the scope and line of its leading op."""
        info = self._target()[0].debug_info
        rows = [
            (kernel.name, kernel.handles, scope, time, kernel.op_type, *lines)
            for kernel, time in self._profile(self._sample_of(args, kwargs))
            for _, scope, *lines in [info._columns(info._leading(kernel.handles))]
        ]
        columns = ("kernel", "handles", "scope", "time_us", "op_type", *SOURCE_COLUMNS[2:])
        return frame_of(rows, columns)

    def debug(self, /, *args: Any, **kwargs: Any) -> Debugger:
        """A debugger for this call, stopped before its first kernel."""
        module, method = self._target()
        sample = self._sample_of(args, kwargs)
        self._use(sample)
        return Debugger(module, method.name, sample)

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
        return self._fit(self._samples_of(samples), tolerance, cluster, progress)

    def to_onnx(self, path: FilePath) -> None:
        """Write a standard ONNX model, with real fp16 or int8 where that was chosen.

        It warns of each guard, which the file cannot check, and of each input that it ignores.
        """
        module, method = self._target()
        module._exporter("write ONNX").write_onnx(path, method)

    def _sample_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample:
        return Sample.of(self._target()[1].bind(args, kwargs).numpy_inputs())

    def _samples_of(self, given: Iterable[Any]) -> Iterator[Sample]:
        module, method = self._target()

        def checked(index: int, call: Args) -> Sample:
            try:
                return self._sample_of(call.args, call.kwargs)
            except JitvizError as error:
                error.add_note(f"It was sample {index}.")
                raise

        samples, sample = map(checked, count(), map(as_call, as_samples(given))), None
        for sample in module._samples[method.name].listing(samples):
            yield sample
        if sample is None:
            raise UsageError("there are no samples: pass at least one")

    def _use(self, sample: Sample) -> None:
        module, method = self._target()
        module._samples[method.name].add(sample)
        module._samples[method.name].use([sample.key])

    def _compare_many(
        self, samples: Iterable[Sample], cluster: Any = None, standing_for: Sequence[Sample] = ()
    ) -> dict[int, int]:
        """For each handle, the index of its worst sample.

        `standing_for` are samples whose outputs are measured, and no worse than on these.
        """
        module, method = self._target()
        findings, kept = module.debug_info._findings, module._samples[method.name]
        keys = {sample.key for sample in standing_for}
        causes: dict[int, int] = {}
        with module._explaining(), findings.during("compare", method.name):
            found = findings.afresh(method.name)
            answers = self._answers("compare", samples, cluster)
            for index, (sample, (rows, error)) in enumerate(answers):
                found.errors[sample.key] = error
                kept.add(sample, error)
                if not index:  # should a later one fail
                    kept.use([sample.key, *keys])
                keys.add(sample.key)
                for row in map(Row._make, rows):
                    if row.handle not in causes or row[1:] > found.rows[row.handle][1:]:
                        causes[row.handle] = index
                        findings.note(method.name, row)
            found.judged = frozenset(keys)
            kept.use(keys)
        return causes

    def _measure_outputs(self, samples: Iterable[Sample]) -> None:
        """Find the output's error on those for which it is not known."""
        module, method = self._target()
        findings = module.debug_info._findings
        if unknown := [s for s in samples if s.key not in findings.of(method.name).errors]:
            with module._explaining(), findings.during("compare", method.name):
                errors = findings.afresh(method.name).errors
                for sample, error in self._answers("error", unknown):
                    errors[sample.key] = error
                    module._samples[method.name].add(sample, error)

    def _profile(self, sample: Sample) -> list[tuple[NamedKernel, float]]:
        module, method = self._target()
        findings = module.debug_info._findings
        kernels = [kernel for kernel in module.debug_info._kernels if kernel.method == method.name]
        with module._explaining(), findings.during("profile", method.name):
            method.source.check_guards(method.executable.run(sample.inputs))
            if not module._samples[method.name].in_use:
                self._use(sample)
            timed = list(zip(kernels, method.executable.profile(sample.inputs), strict=True))
            findings.times = findings.times | {kernel.name: time for kernel, time in timed}
        return timed

    def _fit(
        self, given: Iterable[Sample], tolerance: float, cluster: Any = None, progress: bool = True
    ) -> LoweredModule:
        from jitviz.lowering.fit import Fit

        if not tolerance >= 0:
            raise UsageError(f"the tolerance is a relative error, such as 1e-2, not {tolerance!r}")
        module, method = self._target()
        samples, findings = list(given), module.debug_info._findings
        with module._explaining(), findings.during("fit_precision", method.name):
            fit = Fit(method, samples, tolerance, self._examine(cluster), findings)
            found, kept = findings.of(method.name), module._samples[method.name]
            try:
                found.fitted = tuple(sorted(fit.run(progress)))
            finally:
                for sample in samples if found.judged else ():
                    kept.add(sample, found.errors[sample.key])
                kept.use(found.judged or kept.in_use)
            return module._keeping(found.fitted)

    def _answers(
        self, measurement: str, samples: Iterable[Sample], cluster: Any = None
    ) -> Iterator[tuple[Sample, Any]]:
        keep = sorted(self._target()[1].keep)
        waiting: deque[Sample] = deque()  # a cluster reads ahead

        def request(sample: Sample) -> tuple[Any, ...]:
            waiting.append(sample)
            return measurement, keep, list(sample.inputs)

        for answer in self._examine(cluster)(enumerate(map(request, samples))):
            yield waiting.popleft(), answer

    def _examine(self, cluster: Any) -> Examine:
        module, method = self._target()
        source = method.source
        if cluster is None:
            built = (method.keep, method.executable)
            local = examiner.Examiner(source.program, method.build, source.check_guards, built)
            return lambda requests: (local(*request) for _, request in requests)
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
