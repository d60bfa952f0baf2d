"""State that only says whether some set-up has been done, as in `if self.mask is None: ...`.

The traced call took the branch, and later calls skip it. They compute the same, so long as the
branch did nothing but store what they will find.
"""

from collections.abc import Iterable
from typing import Any

from jitviz.capture.bytecode import Step, flow_of
from jitviz.capture.python_state.usage import Load, is_jump
from jitviz.ir import Node
from jitviz.runtime.contents import ABSENT
from jitviz.runtime.objects import is_primitive

_UNDECIDED: Any = object()
_LASTING_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "STORE_SUBSCR")


def is_set_up(loads: list[Load], old: Any, new: Any, varying: Iterable[Node]) -> bool:
    """`loads` may have seen `old`. `varying` are the nodes that no set-up may have run."""
    code, test = loads[0].code, loads[0].step
    branch = _branch_of(loads[0], old, new)
    if not branch or any(load.code is not code for load in loads):
        return False
    steps = flow_of(code).steps
    for load in loads[1:]:
        # `if n is None or ...: n = n + 1` would store something else the next time.
        is_used = load.step.op == "LOAD_ATTR" and _outcome(load.step, old) is None
        if load.step.offset < test.offset or (is_used and load.step in branch):
            return False
    start, end = branch[0].offset, branch[-1].offset
    others = [step for step in steps if not start <= step.offset <= end]
    if not _only_stores(branch, others, test):
        return False
    lines = {line for first, last, line in code.co_lines() if first <= end and last > start}
    return not any(
        frame.line in lines and frame.file == code.co_filename
        for node in varying
        for frame in node.stack or ()
    )


def _branch_of(load: Load, old: Any, new: Any) -> list[Step] | None:
    """The steps that `old` leads into and `new` leads past."""
    steps = flow_of(load.code).steps
    before, after = _outcome(load.step, old), _outcome(load.step, new)
    if before is None or after is None or before == after:
        return None
    jump = before[0]
    entered, skipped = (jump.argument if taken else jump.offset + 1 for _, taken in (before, after))
    between = [step for step in steps if skipped <= step.offset < entered]
    if not between:  # `if missing: ...`
        end = skipped
    elif between[-1].op.startswith("POP_JUMP"):  # `if missing or too_short: ...`
        end = between[-1].argument
    else:  # `if done: return`
        end = steps[-1].offset + 1
    branch = [step for step in steps if entered <= step.offset < end]
    if not branch or any(is_jump(step) and not entered <= step.argument <= end for step in branch):
        return None
    if any(step.op.startswith("STORE_") for step in between):
        return None
    results = {_result_of(step) for step in branch if step.op.startswith("RETURN_")}
    if results:
        # The other way must do nothing but return the same.
        is_early = between and not between[-1].op.startswith("POP_JUMP")
        rest = between if is_early else [step for step in steps if step.offset >= end]
        first = next((step for step in rest if not step.op.startswith("LOAD_")), None)
        if not first or not first.op.startswith("RETURN_") or results != {_result_of(first)}:
            return None
    return branch


def _result_of(step: Step) -> object:
    if step.op == "RETURN_CONST":
        return "LOAD_CONST", repr(step.argument)
    makers = step.operands[0]
    is_plain = len(makers) == 1 and makers[0].op in ("LOAD_CONST", "LOAD_ATTR", "LOAD_GLOBAL")
    return (makers[0].op, repr(makers[0].argument)) if is_plain else step


def _outcome(step: Step, value: Any) -> tuple[Step, bool] | None:
    """The jump that is all that `value` decides, and whether it is taken."""
    value = _as_loaded(step, value)
    while value is not _UNDECIDED and len(step.users) == 1:
        step = step.users[0]
        truth = bool(value) if is_primitive(value) else _UNDECIDED
        if step.op.startswith("POP_JUMP"):
            if step.op.endswith("NONE"):
                return step, (value is None) != ("NOT" in step.op)
            return None if truth is _UNDECIDED else (step, truth == step.op.endswith("TRUE"))
        if step.op not in ("TO_BOOL", "UNARY_NOT") or truth is _UNDECIDED:
            return None
        value = truth != (step.op == "UNARY_NOT")
    return None


def _as_loaded(step: Step, value: Any) -> Any:
    """What the step gives where the place holds `value`."""
    if step.op == "CONTAINS_OP":
        return (value is not ABSENT) != bool(step.argument)
    if not step.is_call:
        return _UNDECIDED if value is ABSENT else value
    called = [(maker.op, maker.argument) for maker in step.operands[0]]
    if called == [("LOAD_GLOBAL", "hasattr")]:
        return value is not ABSENT
    if called != [("LOAD_GLOBAL", "getattr")] or len(step.operands) != 4:
        return _UNDECIDED
    if value is not ABSENT:
        return value
    default = step.operands[3]
    return default[0].argument if [maker.op for maker in default] == ["LOAD_CONST"] else _UNDECIDED


def _only_stores(branch: list[Step], others: list[Step], test: Step) -> bool:
    """Whether the code around the branch neither uses its locals nor undoes its stores."""
    local = {step.argument for step in branch if step.op == "STORE_FAST"}
    if any(
        step.op == "LOAD_FAST" and step.argument in local and step.offset > test.offset
        for step in others
    ):
        return False
    stored = {step.argument for step in branch if step.op in _LASTING_STORES}
    around = {step.argument for step in others if step.op in _LASTING_STORES}
    calls = any(step.is_call and [user.op for user in step.users] == ["POP_TOP"] for step in branch)
    return not around if calls else bool(stored) and stored.isdisjoint(around)
