"""The separate times that a call comes to a breakpoint, such as the rounds of a loop."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from jitviz.ir import Frame, Kind, Node, Origin, Scope, Stack
from jitviz.lowering.core.handles import named, stack_at

Round = list[int]  # handles


def rounds_of(target: int | str, nodes: Mapping[int, Node]) -> list[Round]:
    """Split the nodes that `target` names, by handle, into one list for each time it is reached."""
    ops = {handle: nodes[handle] for handle in sorted(nodes) if nodes[handle].kind is Kind.OP}
    if isinstance(target, int) or not ops:
        return [list(nodes)]
    if all(node.scope.matches(target) for node in ops.values()):
        return [list(run) for _, run in groupby(ops, lambda h: _entered(ops[h].scope, target))]
    if named(target, ops):
        return [[handle] for handle in ops]
    rounds: list[Round] = []
    seen: list[Stack] = []
    for instruction, handles in _calls(ops, target):
        if not seen or instruction in seen or instruction.caller is not seen[-1].caller:
            rounds.append([])
            seen.clear()
        seen.append(instruction)
        rounds[-1] += handles
    return rounds


def _entered(scope: Scope, glob: str) -> Scope:
    """The outermost call that `glob` names."""
    return [outer for outer in scope.lineage() if outer.matches(glob)][-1]


def _calls(ops: Mapping[int, Node], line: str) -> Iterator[tuple[Stack, Round]]:
    """Each run of one of the line's instructions, with the ops that came of it.

    A trace has one `Stack` for each instruction, so a line's are told apart by identity.
    """
    for (instruction, callee), run in groupby(ops, lambda handle: _call(ops[handle], line)):
        assert instruction is not None
        if callee:
            calls: Iterable[Round] = [list(run)]
        elif _calls_loop_variable(instruction.frame):
            calls = _by_function(list(run), ops, instruction)
        else:
            calls = _repeats(list(run), ops)
        yield from ((instruction, call) for call in calls)


def _calls_loop_variable(frame: Frame) -> bool:
    """As `f(x)` and `fs[i](x)` do, under `for i, f in ...`."""
    depth = len(frame.source.lines[frame.line - 1]) + 1 if frame.text else 0
    for line in reversed(frame.source.lines[: frame.line]):
        indent = len(line) - len(line.lstrip())
        if not line.strip() or indent >= depth:
            continue
        depth = indent
        header = re.match(r"\s*for (.+?) in ", line)
        for name in re.findall(r"\w+", header[1]) if header else ():
            if re.search(rf"(?<![\w.]){name}\]?\(", frame.text):
                return True
    return False


def _by_function(handles: Round, ops: Mapping[int, Node], instruction: Stack) -> Iterator[Round]:
    """Split the ops of calls of several functions. A compiled one is taken to make one array."""
    for function, run in groupby(handles, lambda h: _function_under(instruction, ops[h].stack)):
        if function:
            yield from _repeats(list(run), ops)
            continue
        call: Round = []
        for handle in run:
            call.append(handle)
            if ops[handle].writes or not all(value.base for value in ops[handle].outputs):
                yield call
                call = []
        if call:
            yield call


def _function_under(instruction: Stack, stack: Stack | None) -> str:
    """The Python function that `instruction` called on the way to `stack`, or ""."""
    while stack and stack.caller is not instruction:
        stack = stack.caller
    return stack.frame.function if stack else ""


def _repeats(handles: Round, ops: Mapping[int, Node]) -> list[Round]:
    """Calls of one function that open no scope can be told apart only where their ops repeat."""
    steps, count = [(ops[handle].stack, ops[handle].op) for handle in handles], len(handles)
    period = next(n for n in range(1, count + 1) if not count % n and steps[n:] == steps[:-n])
    return [handles[start : start + period] for start in range(0, count, period)]


def _call(node: Node, line: str) -> tuple[Stack | None, Scope | None]:
    """The line's instruction that led to `node`, and the scope that it opened, if any."""
    instruction = stack_at(line, node.stack)
    opened = [scope for scope in node.scope.lineage() if _opener(scope) is instruction]
    return instruction, opened[-1] if opened else None


def _opener(scope: Scope) -> Stack | None:
    stack = scope.call_site
    while stack and stack.frame.source.origin is Origin.FRAMEWORK:
        stack = stack.caller
    return stack
