"""A regression test in one line: a trace against a small file that records what it computed."""

import os
import warnings

from jitviz import container
from jitviz.analysis.comparison.report import check_rtol
from jitviz.errors import JitvizWarning, ReplayError, UsageError
from jitviz.testing import reference_file
from jitviz.testing.mismatch import mismatch
from jitviz.testing.summary import Summary, summary_of
from jitviz.traces.trace import Trace, data_of

__all__ = ["assert_matches"]

_HOW_TO_WRITE = "run with JITVIZ_UPDATE=1, or pass update=True"


def assert_matches(
    t: Trace, path: container.FilePath, *, rtol: float = 1e-4, update: bool = False
) -> None:
    """Raise `AssertionError` unless the trace computes what the `.jvt` file records.

    With `update`, or with `JITVIZ_UPDATE=1` in the environment, write the file. It is small, and
    holds no weights.

    >>> x = np.linspace(1, 2, 8)
    >>> jv.testing.assert_matches(jv.trace(lambda x: x / 2, x), "half.jvt", update=True)
    >>> jv.testing.assert_matches(jv.trace(lambda x: 0.5 * x, x), "half.jvt")
    >>> jv.testing.assert_matches(jv.trace(lambda x: x / 3, x), "half.jvt")
    Traceback (most recent call last):
    AssertionError: The trace does not compute what half.jvt records...
    """
    __tracebackhide__ = True  # pytest then ends the traceback at the user's call
    if not isinstance(t, Trace):
        raise UsageError(f"assert_matches takes a trace, not a {type(t).__name__}: use jv.trace")
    check_rtol(rtol)
    file = container.expanded(path)
    if update or os.environ.get("JITVIZ_UPDATE", "").lower() in ("1", "true", "yes"):
        summary = _summary(t, "the trace")
        reference_file.write(data_of(t), summary, file)
        if summary.has_nan:
            message = f"a result has NaN, which {file} now expects"
            warnings.warn(message, JitvizWarning, stacklevel=2)
        return
    if not file.exists():
        raise AssertionError(f"There is no file {file}. To write it, {_HOW_TO_WRITE}.")
    saved, recorded = reference_file.read(file)
    recorded = recorded or _summary(saved, str(file))
    if found := mismatch(recorded, _summary(t, "the trace"), rtol, ("the file", "the trace")):
        start = f"The trace does not compute what {file} records."
        end = f"If the change is meant, {_HOW_TO_WRITE}."
        raise AssertionError("\n".join([start, *found, end]))


def _summary(trace: Trace, name: str) -> Summary:
    __tracebackhide__ = True
    try:
        return summary_of(data_of(trace))
    except ReplayError as error:
        raise AssertionError(f"The values of {name} cannot be had: {error}") from error


def __dir__() -> list[str]:
    return __all__
