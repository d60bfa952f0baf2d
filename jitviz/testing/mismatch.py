"""Whether two summaries are of the same computation. Inputs and results decide, and no op does."""

from collections.abc import Iterator

import numpy as np

from jitviz.analysis.comparison.wording import listed
from jitviz.testing.placing import End, by, place
from jitviz.testing.projections import error_between, outlier_between
from jitviz.testing.summary import Result, Summary

_MOST_SAID = 3


def mismatch(old: Summary, new: Summary, rtol: float, names: tuple[str, str]) -> list[str]:
    """Lines that say what differs, or none if the two agree. `names` are what to call them."""
    with np.errstate(all="ignore"):
        pairs, missing, extra = _paired(old, new, rtol)
        said = list(_inputs_that_differ(old, new, rtol))
        if new.run.is_block:
            extra = [name for name in extra if name.endswith(".grad")]  # else a scratch variable
        for lone, (has, lacks) in ((missing, names), (extra, names[::-1])):
            said += [f"There is {listed(lone)} in {has}, and not in {lacks}."] if lone else []
        # A result with two names, as a key and as an attribute, is told of once.
        by_value: dict[object, tuple[str, Result, Result]] = {}
        for name, other in pairs:
            was, now = old.results[name], new.results[other]
            if how := _difference(was, now, rtol, names):
                by_value.setdefault((was.value, now.value), (f"The {other} {how}.", was, now))
        found = list(by_value.values())
        found_plain = list(_plain_that_differs(old, new, rtol, names))
        lines = [line for line, _, _ in found] + found_plain
        said += lines[:_MOST_SAID]
        if len(lines) > _MOST_SAID:
            said.append(f"So do {len(lines) - _MOST_SAID} more results.")
        if found:
            _, result, other_result = found[0]
            ends = _end(old, result), _end(new, other_result)
            said += place((old, new), ends, rtol, names)
        elif found_plain:  # a number such as `loss.item()` mostly comes from the last value
            last, other_last = _last(old), _last(new)
            if last and other_last and error_between(last[1], other_last[1]) > rtol:
                said += place((old, new), (last, other_last), rtol, names)
    return said


def _end(summary: Summary, result: Result) -> End:
    return summary.value_of(result), result.projection


def _last(summary: Summary) -> End | None:
    return next(reversed(summary.projections.items()), None)


def _paired(
    old: Summary, new: Summary, rtol: float
) -> tuple[list[tuple[str, str]], list[str], list[str]]:
    """The names of results that correspond, and those that only the old or the new one has."""
    if old.results.keys() == new.results.keys():
        return [(name, name) for name in old.results], [], []
    ours, theirs, pairs = dict(old.results), dict(new.results), []

    def take(name: str, other: str | None) -> None:
        if other is not None and other in theirs:
            pairs.append((name, other))
            del ours[name], theirs[other]

    def returned(results: dict[str, Result]) -> list[str]:
        return [name for name, result in results.items() if result.is_returned]

    for name in returned(ours):
        take(name, name)
    if not new.run.is_block:
        for name, other in zip(returned(ours), returned(theirs), strict=False):
            take(name, other)
    # Renaming a module renames its gradients and state, and may give them each other's names.
    for name, result in list(ours.items()):
        same = (key for key, item in theirs.items() if not _difference(result, item, rtol))
        take(name, next(same, None))
    for name in list(ours):
        take(name, name)
    for name, result in list(ours.items()):
        take(name, next((key for key, item in theirs.items() if item.shape == result.shape), None))
    return pairs, list(ours), list(theirs)


def _difference(old: Result, new: Result, rtol: float, names: tuple[str, str] = ("", "")) -> str:
    """How a result differs, or nothing."""
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        was, now = (f"{result.dtype}{list(result.shape)}" for result in (old, new))
        return f"is {was} in {names[0]}, and {now} in {names[1]}"
    if old.projection.odd != new.projection.odd:
        return "differs in where it has NaN, infinity or a mask"
    error = error_between(old.projection, new.projection)
    if old.digest != new.digest:
        amount = f" by {error:.2g}" if error else ""  # floats may not show it
        return f"differs{amount}, and integers must be equal"
    if old.digest or (old.is_noise and new.is_noise):
        return ""
    if not error <= rtol:
        return f"differs by {error:.2g}, which is more than rtol={rtol:g}"
    outlier = outlier_between(old.projection, new.projection, old.peak)
    if old.mask_level:
        outlier = max(outlier, abs(new.mask_level / old.mask_level - 1))
    if outlier > rtol:
        return f"differs in a few elements, by {outlier:.2g} of its largest ({error:.2g} over all)"
    return ""


def _inputs_that_differ(old: Summary, new: Summary, rtol: float) -> Iterator[str]:
    """Of those with one name and type. Others may be the same data in another layout."""
    recorded = {(node.label, node.outputs[0].type[1:3]): node for node in old.run.graph.inputs}
    for node in new.run.graph.inputs:
        value = node.outputs[0]
        other = recorded.get((node.label, value.type[1:3]))
        ours = other and node.label and old.projections.get(other.outputs[0])
        if ours and (theirs := new.projections.get(value)):
            error = error_between(ours, theirs)
            if error > rtol:
                yield f"The input {node.label} differs {by(error)}."


def _plain_that_differs(
    old: Summary, new: Summary, rtol: float, names: tuple[str, str]
) -> Iterator[str]:
    for path in old.plain | new.plain:
        was, now = (summary.plain.get(path, "None") for summary in (old, new))
        if isinstance(was, float) and isinstance(now, float):
            agrees = bool(np.isclose(now, was, rtol=rtol, atol=0, equal_nan=True))
        else:
            agrees = was == now
        if not agrees:
            was, now = (summary.plain.get(path, "missing") for summary in (old, new))
            yield f"The {path} is {was} in {names[0]}, and {now} in {names[1]}."
