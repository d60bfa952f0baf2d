"""Comparing, profiling and fitting one method, and noting the results where views read them."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from jitviz.errors import JitvizError, UsageError
from jitviz.lowering.core.accuracy import check_tolerance
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.findings import Metric, Row, Sample, digest_of
from jitviz.lowering.core.handles import NamedKernel
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.core.program import copied
from jitviz.lowering.debug.comparison import compare, source_run
from jitviz.lowering.precision.examiner import Measurement, examine_on, output_error
from jitviz.lowering.precision.judging import Judge
from jitviz.lowering.precision.samples import as_calls


class Measurer:
    """`cluster`, where a method takes one, is None or what `jv.rpc.connect` gives."""

    def __init__(self, lowering: Lowering, name: str | None = None) -> None:
        self.lowering = lowering
        self.method = lowering.method(name)
        self._name = self.method.name
        self._findings = lowering.table.findings
        self._kept = lowering.samples[self._name]

    def sample_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sample:
        inputs, _ = self.method.source.bind(args, kwargs)
        # It holds copies, since a loader may fill the same buffer again.
        return Sample(digest_of(inputs), list(map(copied, inputs)))

    def samples_of(self, given: Iterable[object]) -> Iterator[Sample]:
        calls, self._kept.indices = as_calls(given), {}
        for index, call in enumerate(calls):
            try:
                sample = self.sample_of(call.args, call.kwargs)
            except JitvizError as error:
                error.add_note(f"It was sample {index}.")
                raise
            self._kept.indices.setdefault(sample.key, index)
            yield sample
        if not self._kept.indices:
            raise UsageError("there are no samples: pass at least one")

    def use(self, sample: Sample) -> None:
        """Make it the sample that a view shows and runs again."""
        self._kept.add(sample)
        self._kept.use([sample.key])

    def compare(self, sample: Sample) -> None:
        """Each row is noted as soon as its kernel has run, so a view can follow."""
        source, executable = self.method.source, self.method.executable
        with self._during("compare"):
            values, reference = source_run(source.program, sample.inputs, source.check_guards)
            self.use(sample)
            found = self._findings.reset(self._name)
            for row in compare(source.program, executable, sample.inputs, values):
                self._findings.note(self._name, row)
            outputs = executable.run_seeded(sample.inputs)
            found.errors[sample.key] = output_error(source.program, outputs, reference)
            self._kept.add(sample, found.errors[sample.key])
            found.judged = frozenset([sample.key])

    def compare_many(
        self, samples: Iterable[Sample], cluster: object = None, standing_for: Sequence[Sample] = ()
    ) -> dict[int, int]:
        """For each handle, the index of its worst sample.

        The verdict also covers `standing_for`: samples whose outputs are known to be no worse.
        """
        keys = {sample.key for sample in standing_for}
        causes: dict[int, int] = {}
        with self._during("compare"):
            found = self._findings.reset(self._name)
            answers = self._answers("compare", samples, cluster)
            for index, (sample, (rows, error)) in enumerate(answers):
                found.errors[sample.key] = error
                self._kept.add(sample, error)
                if not index:  # so that a view has a sample even if a later one fails
                    self._kept.use([sample.key, *keys])
                keys.add(sample.key)
                for row in map(Row._make, rows):
                    if row.handle not in causes or row[1:] > found.rows[row.handle][1:]:
                        causes[row.handle] = index
                        self._findings.note(self._name, row)
            found.judged = frozenset(keys)
            self._kept.use(keys)
        return causes

    def measure_outputs(self, samples: Iterable[Sample]) -> None:
        """Find the output's error on those for which it is not known."""
        if unknown := [s for s in samples if s.key not in self._findings.of(self._name).errors]:
            with self._during("compare"):
                errors = self._findings.reset(self._name).errors
                for sample, error in self._answers("error", unknown):
                    errors[sample.key] = error
                    self._kept.add(sample, error)

    def profile(self, sample: Sample) -> list[tuple[NamedKernel, float]]:
        kernels, executable = self.lowering.table.kernels_of(self._name), self.method.executable
        with self._during("profile"):
            self.method.source.check_guards(executable.run(sample.inputs))
            if not self._kept.in_use:
                self.use(sample)
            timed = list(zip(kernels, executable.profile(sample.inputs), strict=True))
            self._findings.times = self._findings.times | {k.name: time for k, time in timed}
        return timed

    def fit(
        self,
        given: Iterable[Sample],
        tolerance: float,
        cluster: object,
        progress: bool,
        metric: Metric | None = None,
    ) -> Lowering:
        from jitviz.lowering.precision.fit import Fit  # tqdm is slow to import

        check_tolerance(tolerance)
        if metric is not None and not callable(metric):
            raise UsageError(f"metric takes a function of (got, want), not {metric!r}")
        samples = list(given)
        with self._during("fit_precision"):
            examine = examine_on(cluster, self.lowering, self.method)
            judge = Judge(self.method.source, samples, examine, metric)
            fit = Fit(self.method, judge, tolerance, self._findings)
            found = self._findings.of(self._name)
            try:
                found.fitted = fit.run(progress)
            finally:
                for sample in samples if found.judged else ():
                    self._kept.add(sample, found.errors[sample.key])
                self._kept.use(found.judged or self._kept.in_use)
            return self.lowering.keeping(sorted(found.fitted))

    def finish_trial(self, keep: frozenset[int]) -> None:
        """If the fit gave up on this choice, which is this module's, try the other samples too."""
        search = self._findings.searches[self._name]
        samples = [self._kept.kept[key] for key in search.samples if key in self._kept.kept]
        if keep in search.unfinished and samples:
            with self._during("compare"):
                examine = examine_on(None, self.lowering, self.method)
                judge = Judge(self.method.source, samples, examine, search.metric)
                verdicts = judge.verdicts(self.method.keep, range(len(samples)))
                search.trials[keep] = max(search.trials[keep], *(v.error for v in verdicts))
                if len(samples) == len(search.samples):
                    search.unfinished.remove(keep)

    def checking_inputs(self, given: Iterable[object] | None) -> list[Inputs]:
        """What to run an exported file on: these samples, or else some that the module has met."""
        if given is not None:
            calls = as_calls(given)
            return [self.sample_of(call.args, call.kwargs).inputs for call in calls]
        worst = sorted(self._kept.measured(), key=lambda sample: -(sample.error or 0))
        met = [self.method.example, *self.method.calibration[:1], *(s.inputs for s in worst[:2])]
        return [inputs for inputs in met if inputs is not None]

    @contextmanager
    def _during(self, call: str) -> Iterator[None]:
        with self._findings.during(call, self._name), self.lowering.table.explaining():
            yield

    def _answers(
        self, measurement: str, samples: Iterable[Sample], cluster: object = None
    ) -> Iterator[tuple[Sample, Any]]:
        keep = sorted(self.method.keep)
        waiting: deque[Sample] = deque()  # a cluster reads ahead

        def request(sample: Sample) -> Measurement:
            waiting.append(sample)
            return measurement, keep, sample.inputs

        examine = examine_on(cluster, self.lowering, self.method)
        for answer in examine(enumerate(map(request, samples))):
            yield waiting.popleft(), answer
