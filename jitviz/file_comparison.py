"""`jitviz compare`: the values of two files."""

from jitviz.analysis.comparison.report import check_rtol
from jitviz.errors import ReplayError, UsageError
from jitviz.importers import load
from jitviz.importers.detect import FileKind, kind_of_file
from jitviz.importers.inputs import LoadedFile, share_inputs
from jitviz.testing import reference_file
from jitviz.testing.mismatch import mismatch
from jitviz.testing.placing import placed
from jitviz.testing.summary import Summary, summary_of
from jitviz.traces.trace import comparison_of, data_of

_COMPARABLE = (FileKind.TRACE, FileKind.ONNX, FileKind.EXPORTED)


def compare_files(
    names: tuple[str, str], rtol: float, sample: str | None, trust: bool
) -> tuple[bool, list[str]]:
    """Whether they agree, and the verdict. Raises where neither can be said."""
    check_rtol(rtol)
    (first, summary), (second, other_summary) = (_opened(name, trust) for name in names)
    notes = share_inputs([first, second], sample)
    if summary or other_summary:
        found = mismatch(summary or _summary(first), other_summary or _summary(second), rtol, names)
        agree, said = not found, found or [f"The inputs and results agree within {rtol:g}."]
    else:
        agree, said = _by_values(first, second, rtol)
    return agree, [f"{names[0]} and {names[1]} {'agree' if agree else 'differ'}.", *said, *notes]


def _opened(name: str, trust: bool) -> tuple[LoadedFile, Summary | None]:
    kind = kind_of_file(name)
    if kind not in _COMPARABLE:
        raise UsageError(f"{name} is {kind.value}: compare takes .jvt, ONNX and torch.export files")
    if kind is not FileKind.TRACE:
        return LoadedFile(name, load(name, trust=trust)), None
    trace, summary = reference_file.read(name)
    if summary is None and data_of(trace).value_store.is_weightless:
        raise UsageError(f"{name} was saved without its weights, so it has no values to compare")
    return LoadedFile(name, trace), summary


def _summary(file: LoadedFile) -> Summary:
    try:
        return summary_of(data_of(file.trace))
    except ReplayError as error:
        raise UsageError(f"the values of {file.name} cannot be had: {error}") from error


def _by_values(first: LoadedFile, second: LoadedFile, rtol: float) -> tuple[bool, list[str]]:
    comparison = comparison_of(first.trace, second.trace, rtol)
    if comparison.doubt:
        raise UsageError(f"the runs cannot be said to agree: {comparison.doubt}")
    said = comparison.verdict()
    if found := comparison.divergence:
        values = found.origin.value, found.origin.other
        for file, run, value in zip((first, second), comparison.runs, values, strict=True):
            said += placed(run.nodes[value.node], file.name, run.number_of(value.node))
    return comparison.agrees, said
