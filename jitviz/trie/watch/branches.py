"""What decided a change of control flow: the `if` or the loop, and the read of data before it.

A watch sees ops and their lines, but a condition's outcome only if that is a tensor's truth. So it
names an `if` only when two steps' ops show that one went in and the other did not, and no other
`if` explains that too.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jitviz.dialects import op_info
from jitviz.ir import Frame, Kind, Origin, Stack
from jitviz.trie.op import TrieOp, file_and_line
from jitviz.trie.watch.clauses import BRANCH, EXIT, INLINE, LOOP, Clause, clauses_around
from jitviz.trie.watch.differences import short_name

# An op's name, and the lines that led to it, outermost first.
CallSite = tuple[str, tuple[tuple[str, int], ...]]
Ops = Sequence[TrieOp]


class Read(NamedTuple):
    """Python looked at data after this many ops of the step."""

    position: int
    what: str
    stack: Stack | None


def line_of(frame: Frame) -> str:
    return f"{frame.source.title}:{frame.line}"


def runs_in(op: TrieOp, package: str) -> bool:
    """Whether code in this package of PyTorch's called the op."""
    # A function mode, such as `torch.set_default_device`, only passes the call on.
    callers = (item for item in op.stack or () if not item.function.endswith("__torch_function__"))
    caller = next(callers, None)
    return caller is not None and f"/torch/{package}/" in caller.file.replace("\\", "/")


class _Enclosing(NamedTuple):
    """A clause around an op, as reached through the op's callers."""

    clause: Clause
    frame: Frame
    calls: frozenset[CallSite]  # all that it holds, in either step

    def __str__(self) -> str:
        header = self.frame._replace(line=self.clause.header.start)
        kind = "loop" if self.clause.kind == LOOP else "branch"
        return f"the {kind} at {line_of(header)}, `{header.text}`"

    def is_tested_at(self, site: Frame) -> bool:
        return site.file == self.frame.file and site.line in self.clause.header


def decision(before: Ops, read: Read | None, own: Ops, other: Ops) -> str:
    """`own` and `other` are the ops of two steps after `before`, which they share."""
    deciders = _deciders(before, own, other)
    if before and len(before[-1].answers) == 1 and (stack := before[-1].stack) and stack.site:
        # Both steps have just got the same answer, so the `if` that asked went the same way.
        asked = [outer for outer in deciders if outer.is_tested_at(stack.site)]
        deciders = [item for item in deciders if not (item in asked and item.clause.is_one_test)]
    if len(deciders) > 1:
        return f"one of the {len(deciders)} conditions that lead to {line_of(deciders[-1].frame)}"
    decider = deciders[0] if deciders else None
    read = _last_read(before, read)
    site = read and read.stack and read.stack.site
    if not read or not site:
        return str(decider or "")
    told = f"the {read.what} at {line_of(site)}, `{site.text}`"
    if decider and decider.is_tested_at(site):
        return told
    assigned = re.match(r"([\w, ]+?)\s*[-+*/|&]?=[^=]", site.text)
    names = set(re.findall(r"\w+", assigned[1])) if assigned else set()
    if decider:
        return f"{told} and {decider}" if names & decider.clause.names else str(decider)
    # Compiled code breaks its graph at such an `if`, and each arm has the line of the break.
    places = {file_and_line(way[0].site) for way in (own, other) if way}
    return told if names or places == {(site.file, site.line)} else ""


def _last_read(before: Ops, lazy_read: Read | None) -> Read | None:
    # An optimiser reads its step count, and does not branch on it.
    guards = (op for op in reversed(before) if op.kind is Kind.GUARD and not runs_in(op, "optim"))
    guard = next(guards, None)
    if guard is None or (lazy_read and lazy_read.position > guard.id):
        return lazy_read
    if len(guard.answers) == 1:
        return None
    what = ".item()" if op_info(guard.op).reading in ("item", "bool") else short_name(guard.op)
    return Read(guard.id, what, guard.stack)


def _frames(stack: Stack | None) -> list[Frame]:
    return [frame for frame in stack or () if frame.source.origin is not Origin.FRAMEWORK][::-1]


def _call(op: str, stack: Stack | None) -> CallSite:
    return op, tuple((frame.file, frame.line) for frame in _frames(stack))


def _count_calls(ops: Ops) -> Counter[CallSite]:
    calls: Counter[CallSite] = Counter()
    for (op, stack), count in Counter((op.op, op.stack) for op in ops).items():
        calls[_call(op, stack)] += count
    return calls


def _around(op: TrieOp, calls: set[CallSite]) -> list[_Enclosing]:
    """Outermost first."""
    found, lines = [], _call(op.op, op.stack)[1]
    for depth, frame in enumerate(_frames(op.stack)):
        calls = {call for call in calls if len(call[1]) > depth and call[1][depth][0] == frame.file}
        for clause in clauses_around("".join(frame.source.lines), frame.line):
            inside = frozenset(call for call in calls if call[1][depth][1] in clause.body)
            found.append(_Enclosing(clause, frame, inside))
        calls = {call for call in calls if call[1][depth] == lines[depth]}
    return found


def _deciders(before: Ops, own: Ops, other: Ops) -> list[_Enclosing]:
    """The clause that decided; several, if the ops cannot tell which; or none."""
    shared = _count_calls(before)
    counts = [shared + _count_calls(way) for way in (own, other)]
    around = [_around(way[0], {*counts[0], *counts[1]}) if way else [] for way in (own, other)]
    for first, second in zip(*around, strict=False):
        if first.clause != second.clause:
            statements = {(arm.frame.file, arm.clause.statement) for arm in (first, second)}
            if len(statements) == 1 and first.clause.kind == BRANCH:
                return [min(first, second, key=lambda arm: arm.clause.body.start)]
            break
    ways = zip((own, other), around, counts, counts[::-1], strict=True)
    found = [_explaining(way[0], outers, more, fewer) for way, outers, more, fewer in ways if way]
    # Where both ways have ops of their own, the one that is earlier in the source forked first.
    return min(filter(None, found), key=lambda outer: outer[0].clause.header.start, default=[])


def _explaining(
    op: TrieOp, around: list[_Enclosing], more: Counter[CallSite], fewer: Counter[CallSite]
) -> list[_Enclosing]:
    """The clauses that explain why the step with the calls `more` ran `op`, and another not."""
    call = _call(op.op, op.stack)
    if more[call] <= fewer[call]:
        return []
    # A clause is cleared by any op in it that the other step ran at least as often.
    blocks = (outer for outer in around if outer.clause.kind != INLINE)
    suspects = [outer for outer in blocks if all(more[item] > fewer[item] for item in outer.calls)]
    # An inner clause that holds only some of the extra ops does not explain the others.
    suspects = [outer for outer in suspects if outer.calls == suspects[0].calls]
    loops = [outer for outer in suspects if outer.clause.kind == LOOP]
    if fewer[call] and loops:
        return loops[-1:]
    is_optional = op_info(op.op).is_optional
    inline = [outer for outer in around if outer.clause.kind == INLINE]
    for kind in (BRANCH, EXIT):
        if found := [outer for outer in suspects if outer.clause.kind == kind]:
            is_one_call = len({lines for _, lines in found[0].calls}) == 1
            # `if rare: x = f(x)`, alone in another `if`, explains the same ops as that one.
            rivals = [outer for outer in inline if outer.calls == found[0].calls]
            return [] if is_optional and is_one_call else found + rivals
    if inline:
        return [] if is_optional else inline[-1:]
    # The outermost loop that holds every op of the step is the watched one.
    return [outer for outer in loops if outer is not around[0] or len(outer.calls) < len(more)][-1:]
