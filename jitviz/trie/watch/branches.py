"""What decided a change of control flow: the last read of data, and the `if` or the loop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jitviz.ir import Frame, Kind, Origin, Stack
from jitviz.trie.op import TrieOp
from jitviz.trie.watch.differences import short_name

_LOOPS = ("for ", "while ")
_CLAUSES = ("if ", "elif ", "else:", "case ", "except", *_LOOPS)
_ITEMS = ("aten._local_scalar_dense", "aten.item", "aten.is_nonzero")


class Read(NamedTuple):
    """Python looked at data after this many ops of the step."""

    position: int
    what: str
    stack: Stack | None


def line_of(frame: Frame) -> str:
    return f"{frame.source.title}:{frame.line}"


def runs_in(op: TrieOp, package: str) -> bool:
    """Whether code in this package of PyTorch's called the op."""
    stack = op.stack
    return stack is not None and f"/torch/{package}/" in stack.frame.file.replace("\\", "/")


def decision(before: Sequence[TrieOp], read: Read | None, sides: Sequence[TrieOp]) -> str:
    """`sides` has the op that each way takes after `before`; just one, if the other way ends."""
    # An optimiser reads its step count, and does not branch on it.
    guards = (op for op in reversed(before) if op.kind is Kind.GUARD and not runs_in(op, "optim"))
    guard = next(guards, None)
    if guard and (read is None or read.position <= guard.id):
        what = ".item()" if guard.op.startswith(_ITEMS) else short_name(guard.op)
        read = Read(guard.id, what, guard.stack)
    branch = _branch(before, sides)
    parts = []
    if read and read.stack and (site := read.stack.site):
        parts.append(f"the {read.what} at {line_of(site)}, `{site.text}`")
        if branch and _place(branch) == _place(site):
            branch = None
    if branch:
        kind = "loop" if branch.text.startswith(_LOOPS) else "branch"
        parts.append(f"the {kind} at {line_of(branch)}, `{branch.text}`")
    return " and ".join(parts)


def _place(frame: Frame) -> tuple[str, int]:
    return frame.file, frame.line


def _lines(op: TrieOp) -> list[Frame]:
    """The lines that led to the op, innermost first."""
    return [frame for frame in op.stack or () if frame.source.origin is not Origin.FRAMEWORK]


def _branch(before: Sequence[TrieOp], sides: Sequence[TrieOp]) -> Frame | None:
    """The clause that holds one way and not the other, or else the loop that one way repeats."""
    ways = [_lines(op) for op in (*sides, *before[-1:])][:2]
    around = [{_place(clause) for frame in way for clause in _clauses(frame)} for way in ways]
    shared = around[0] & around[1] if len(ways) > 1 else set()
    for clause in _suspects(ways, len(sides)):
        if _place(clause) not in shared:
            return _opening(clause)
    for way in ways[: len(sides)]:
        if way and " if " in way[0].text and " else " in way[0].text:
            return way[0]
    for op, way in zip(sides, ways, strict=False):
        places = list(map(_place, way))
        if any(
            other.op == op.op and list(map(_place, _lines(other))) == places for other in before
        ):
            clauses = (clause for frame in way for clause in _clauses(frame))
            return next((clause for clause in clauses if clause.text.startswith(_LOOPS)), None)
    return None


def _suspects(ways: list[list[Frame]], sides: int) -> Iterator[Frame]:
    """The clauses that may have decided, likeliest first."""
    first, later = ways[0], []
    if sides == 2:
        for depth, pair in enumerate(zip(*(way[::-1] for way in ways), strict=False), 1):
            if _place(pair[0]) != _place(pair[1]):
                # The way that is earlier in the source does the extra work. The other may run in
                # every step, so the clauses inside what it calls decide nothing.
                first, second = ways if pair[0].line < pair[1].line else ways[::-1]
                later = [second[-depth]]
                break
    if len(ways) == 1:
        first, later = [], first
    for frame in first:
        yield from _clauses(frame)
    for frame in later:  # a `for` here is most likely the watched loop
        yield from (clause for clause in _clauses(frame) if not clause.text.startswith("for "))


def _clauses(site: Frame) -> Iterator[Frame]:
    """The clauses of its function that hold a line, innermost first, by their indentation."""
    if not site.text:
        return
    if site.text.startswith(_LOOPS):
        yield site
    indent = _indent(site)
    for number in range(site.line - 1, 0, -1):
        above = site._replace(line=number)
        if not indent:
            return
        if above.text and not above.text.startswith(("#", ")")) and _indent(above) < indent:
            if above.text.startswith(("def ", "class ", "async def ")):
                return
            indent = _indent(above)
            if above.text.startswith(_CLAUSES):
                yield above


def _opening(clause: Frame) -> Frame:
    """For an `else`, the line with its condition."""
    if not clause.text.startswith("else:"):
        return clause
    above = (clause._replace(line=number) for number in range(clause.line - 1, 0, -1))
    level = (line for line in above if _indent(line) == _indent(clause))
    return next((line for line in level if line.text.startswith(_CLAUSES)), clause)


def _indent(frame: Frame) -> int:
    text = frame.source.lines[frame.line - 1]
    return len(text) - len(text.lstrip())
