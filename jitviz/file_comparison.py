"""`jitviz compare`: the values of two files."""

from collections.abc import Iterator

from jitviz.analysis.comparison.report import Comparison, check_rtol
from jitviz.analysis.comparison.wording import listed, result_name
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
    notes, is_made_up = share_inputs([first, second], sample)
    if summary or other_summary:
        summaries = summary or _summary(first), other_summary or _summary(second)
        agree, said = _by_summaries(summaries, rtol, names)
    else:
        agree, said = _by_values(first, second, rtol, is_made_up)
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


def _unsure(reason: str) -> UsageError:
    return UsageError(f"the runs cannot be said to agree: {reason[:1].lower()}{reason[1:]}")


def _by_summaries(
    summaries: tuple[Summary, Summary], rtol: float, names: tuple[str, str]
) -> tuple[bool, list[str]]:
    if found := mismatch(*summaries, rtol, names):
        return False, found
    results = {name: result.projection for name, result in summaries[0].results.items()}
    blank = [name for name, result in results.items() if result.odd and not result.norm]
    if blank := blank if any(result.size for result in results.values()) else list(results):
        raise _unsure(f"neither run has a finite number other than 0 in its {listed(blank)}")
    return True, [f"The inputs and results agree within {rtol:g}."]


def _by_values(
    first: LoadedFile, second: LoadedFile, rtol: float, is_made_up: bool
) -> tuple[bool, list[str]]:
    """An exit code has no fine print, so they agree only if every result was compared."""
    comparison = comparison_of(first.trace, second.trace, rtol)
    said = comparison.verdict()
    if found := comparison.divergence:
        values = found.origin.value, found.origin.other
        for file, run, value in zip((first, second), comparison.runs, values, strict=True):
            said += placed(run.nodes[value.node], file.name, run.number_of(value.node))
        return False, said
    if comparison.has_unequal_plain_results:
        return False, said
    if comparison.doubt:
        raise _unsure(comparison.doubt)
    if comparison.unmatched:
        return False, [*comparison.unmatched, f"The results that both have agree within {rtol:g}."]
    if comparison.unchecked:
        mend = ["Give real inputs with --sample FILE."] if is_made_up else []
        raise _unsure(" ".join(comparison.unchecked + mend))
    if is_made_up and _hides_a_difference(comparison):
        raise _unsure(
            "values on the way differ, and the results do not show it on a random sample. "
            "Give real inputs with --sample FILE."
        )
    return True, [*said, *_overlooked(comparison, (first.name, second.name))]


def _hides_a_difference(comparison: Comparison) -> bool:
    """Whether computed floats differ, and yet no result has moved at all."""
    run = comparison.runs[0]
    computed = (
        pair for pair in comparison.pairs if not (pair.is_exact or run.is_source(pair.value))
    )
    is_unmoved = not any(pair.error for pair in comparison.result_pairs)
    return is_unmoved and not all(pair.agrees(comparison.rtol) for pair in computed)


def _overlooked(comparison: Comparison, names: tuple[str, str]) -> Iterator[str]:
    """What a comparison by value lets pass, and a caller of the model would notice."""
    run, other_run = comparison.runs
    for pair in comparison.pairs:
        are_inputs = run.is_input(pair.value) and other_run.is_input(pair.other)
        if are_inputs and not pair.agrees(comparison.rtol):
            yield f"The input {run.nodes[pair.value.node].label} differs by {pair.error:.2g}."
    for pair in comparison.result_pairs:
        was, now = (
            f"{value.type.dtype}{list(side.shapes[value])}"
            for side, value in ((run, pair.value), (other_run, pair.other))
        )
        is_moved = pair.axes and pair.axes.order
        if pair.result in run.returned and (was != now or is_moved):
            name, moved = result_name(run, pair.result), ", transposed" if is_moved else ""
            yield f"The {name} is {was} in {names[0]}, and {now} in {names[1]}{moved}."
    counts = [len(side.returned) for side in comparison.runs]
    if comparison.result_pairs and counts[0] != counts[1]:
        yield f"Arrays returned: {counts[0]} by {names[0]}, and {counts[1]} by {names[1]}."
