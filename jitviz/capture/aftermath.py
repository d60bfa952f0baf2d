"""What the operands of an instruction were, once its error has unwound the frame.

Python has dropped the temporaries by then, and handlers have run. What is not certain is unknown.
"""

import dis
from types import CodeType, TracebackType

from jitviz.capture.bytecode import Step, flow_of, loops_of
from jitviz.capture.locator import Locator
from jitviz.capture.marks import ActiveCall
from jitviz.capture.recorder import Recorder
from jitviz.ir import Kind, Node, Origin, Stack, Value


def may_be_rebound(load: Step, entry: TracebackType) -> bool:
    """Whether an `except` or `finally` around the failed instruction assigns to this variable."""
    code = entry.tb_frame.f_code
    around = _handlers_of(code, entry.tb_lasti)
    for store in flow_of(code).named(load.op.replace("LOAD_", "STORE_"), load.argument):
        shared = next((at for at in _handlers_of(code, store.offset) if at in around), None)
        if shared in around[1::2]:
            return True
    return False


def _handlers_of(code: CodeType, offset: int) -> list[int]:
    """Where an error at `offset` goes: to a handler, then to that one's clean-up, and so on."""
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    found: list[int] = []
    while entry := next((item for item in table if item.start <= offset < item.end), None):
        if entry.target in found:
            break
        offset = entry.target
        found.append(offset)
    return found


def temporary_of(
    step: Step, entry: TracebackType, call: ActiveCall, recorder: Recorder
) -> Value | None:
    """The value that `step` gave to the failed instruction, if an op's result was that."""
    code = entry.tb_frame.f_code
    steps = flow_of(code).at
    step_of = {stack: steps.get(at) for at, stack in call.route.stacks.items()}
    failed = steps[entry.tb_lasti]
    in_loop = any(top <= step.offset <= bottom for top, bottom in loops_of(code))
    later = failed
    has_failed_ops = False
    for node in reversed(recorder.graph.nodes[call.first_node :]):
        *inner, own = _stacks_within(node.stack, step_of)
        made_by = step_of.get(own)
        if made_by is None or node.kind is not Kind.OP:
            continue
        if in_loop and not step.offset <= made_by.offset <= later.offset:
            return None  # this turn of the loop ran no op for it, as `x.float()` may not
        if made_by is step:
            # The ops after it may be those of a turn in which the instruction worked.
            is_stale = in_loop and has_failed_ops and (inner or _may_be_skipped(node))
            is_result = all(_returns_result(stack, recorder.locator) for stack in inner)
            return (
                node.outputs[0] if is_result and not is_stale and len(node.outputs) == 1 else None
            )
        later = made_by
        has_failed_ops |= made_by is failed
    return None


def _may_be_skipped(node: Node) -> bool:
    """`x.to(...)` and `x.contiguous()` run an op only if they have to."""
    return node.op.startswith(("aten._to_copy.", "aten.clone."))


def _stacks_within(stack: Stack | None, own: dict[Stack | None, Step | None]) -> list[Stack | None]:
    """From the innermost frame out to one of `own`, or else to None."""
    found = [stack]
    while stack is not None and stack not in own:
        stack = stack.caller
        found.append(stack)
    return found


def _returns_result(stack: Stack | None, locator: Locator) -> bool:
    """Whether a function returns what its instruction made: `return x.t()`, or by one variable."""
    if stack is None or stack.frame.source.origin is Origin.FRAMEWORK:
        return True
    instruction = locator.instruction_of(stack)
    if instruction is None:
        return False
    flow = flow_of(instruction[0])
    step = flow.at[instruction[1]]
    after = flow.steps[flow.steps.index(step) + 1 :][:3]
    if [item.op for item in after] == ["STORE_FAST", "LOAD_FAST", "RETURN_VALUE"]:
        return after[0].argument == after[1].argument
    return [user.op for user in step.users] == ["RETURN_VALUE"]
