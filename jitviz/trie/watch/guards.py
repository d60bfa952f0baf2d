"""Which of a function's compiled graphs a call would have used, and why it could not.

Dynamo gives a reason for each graph that it has. Most are beside the point: in a loop that calls a
model with and without gradients, half of the graphs fail on grad mode in every step.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from jitviz.dialects.torch import private

_GLOBAL_STATE = "global state"
_MOST_FAILURES = 12
_UNKNOWN = "PyTorch gives no reason"


def reason_for(call: Mapping[str, Any], new_graphs: Collection[object]) -> str:
    """`call` has the arguments of Dynamo's compile, and `new_graphs` this step's compile ids."""
    entries = call["cache_entries_for_reasons"]
    if not entries:
        return _UNKNOWN
    try:
        reason = private.guard_failure(_closest(entries, call, new_graphs), call)
    except Exception:  # a guard may run the user's properties, and must not fail their call
        return _UNKNOWN
    return re.sub(r"^[\d/!-]+: ", "", reason).strip() or _UNKNOWN


def _closest(entries: list[Any], call: Mapping[str, Any], new_graphs: Collection[object]) -> Any:
    """`entries` has the most recently used first, which settles ties."""
    if len(entries) == 1:
        return entries[0]
    failures = [_failed_sources(entry, call) for entry in entries]

    def rank(at: int) -> tuple[bool, bool, bool, int]:
        failed = failures[at]
        return (
            _GLOBAL_STATE in failed,  # it is checked first, and hides all else that differs
            any(other < failed for other in failures),
            entries[at].compile_id in new_graphs,  # no earlier step used it
            len(failed),
        )

    return entries[min(range(len(entries)), key=rank)]


def _failed_sources(entry: Any, call: Mapping[str, Any]) -> set[str]:
    """All that a graph's guards reject. They stop at the first, so leave it out and ask again."""
    failed: set[str] = set()
    sources: set[str] = set()

    def is_checked(source: str) -> bool:
        sources.add(source)
        return source not in failed

    while len(failed) < _MOST_FAILURES:
        try:
            text = private.first_failed_guard(entry, call, is_checked)
        except AttributeError:  # the guards are gone, since an object that they named was freed
            return {"a freed object"}
        if text is None:
            break
        text = text.partition("  # ")[0]
        named = [source for source in sources - failed if "[" in source and source in text]
        if not named:
            # A guard on sizes names a source whose other guards have passed, or were left out.
            return failed if "L[" in text or "G[" in text else {_GLOBAL_STATE}
        failed.add(max(named, key=len))
    return failed
