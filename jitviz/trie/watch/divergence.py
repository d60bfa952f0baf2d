"""Where a new step left the trie, and why, in a sentence."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitviz.ir import Frame, Kind, Origin, Stack
from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import STEP_INPUT, TrieOp
from jitviz.trie.watch import differences as causes
from jitviz.trie.watch.differences import Difference, difference, short_name, type_difference

END = "the end of the step"
_JOINS = ("aten.cat", "aten.concat", "numpy.concatenate", "numpy.vstack", "numpy.append")
_BRANCHES = ("if ", "elif ", "else:", "while ", "case ")
_SIBLINGS_TRIED = 8

_MENDS = {
    causes.SHAPE: "Pad to a few fixed shapes. If this is the last batch, pad it or drop it "
    "(drop_last=True).",
    causes.DTYPE: "Convert the input to one dtype before the step.",
    causes.DEVICE: "Move the input to one device before the step.",
    causes.SCALAR: "Keep the number in a tensor: a tensor learning rate, position or index.",
    causes.CONTROL_FLOW: "Run the same ops in every step: compute both outcomes and choose with "
    "where(), or move the rare work out of the step.",
    causes.EVICTED: "Raise the trie's limit.",
}
_STATIC_CACHE = (
    "Use a static cache: allocate it once at full length and write into it "
    "(StaticCache in transformers)."
)
_OPTIMISER_STATE = "None is needed if this is warm-up: an optimiser builds its state at first."


class Read(NamedTuple):
    """Python looked at data after this many ops of the step."""

    position: int
    what: str
    stack: Stack | None


@dataclass(slots=True)
class Divergence:
    step: int
    cause: str
    op: str
    scope: str
    stack: Stack | None
    what: str
    was: str
    now: str
    node: int  # the id of the node where the step left
    after: str = ""  # the read or branch before a change of control flow
    shape_change: str = ""  # what follows a change of a scalar
    growth: str = ""  # a cache that grows
    mend: str = ""

    @property
    def group(self) -> tuple[Any, ...]:
        """The same for repeats of one cause."""
        site = self.stack and self.stack.site
        return self.cause, self.op, self.what, site and (site.file, site.line)

    @property
    def detail(self) -> str:
        if self.cause == causes.EVICTED:
            change = f"{short_name(self.op)} follows a node whose branches were dropped"
        elif self.what:
            change = f"{self.what} of {short_name(self.op)} was {self.was}, is {self.now}"
        else:
            change = f"the next op was {self.was}, is {self.now}"
        notes = [
            f"{change}{place_of(self.stack)}",
            self.after and f"after {self.after}",
            self.shape_change and f"the first change of shape: {self.shape_change}",
            self.growth,
        ]
        return "; ".join(filter(None, notes))

    def __str__(self) -> str:
        return f"step {self.step}, {self.cause}: {self.detail}"


def line_of(frame: Frame) -> str:
    return f"{frame.source.title}:{frame.line}"


def place_of(stack: Stack | None) -> str:
    """`, at train.py:17`, with the user's line too where that is another."""
    if stack is None or stack.site is None:
        return ""
    user = stack.user_site
    called = f" (from {line_of(user)})" if user and user is not stack.site else ""
    return f", at {line_of(stack.site)}{called}"


def explain(step: int, cache: TrieCache, read: Read | None) -> Divergence:
    """Why the step that ends at the cursor is new."""
    miss, end = cache._first_miss, cache._current
    fork = (miss and miss._parent) or end
    others = [node for node in _recent(fork) if node is not miss]
    if miss is None:  # it stopped short of where earlier steps did
        op = (others[0] if others else end)._op
        found = Difference(causes.CONTROL_FLOW, "", short_name(op.op), END)
    elif not others:
        op = miss._op
        cause = causes.EVICTED if fork._lost else causes.CONTROL_FLOW
        found = Difference(cause, "", "unknown" if fork._lost else END, short_name(op.op))
    else:
        op = miss._op
        others.sort(key=lambda node: node._op.op != op.op)
        found = difference(others[0]._op, op)
    node = (miss or end).unique_id
    result = Divergence(step, found.cause, op.op, op.scope.path, op.stack, *found[1:], node)
    result.mend = _MENDS[found.cause]
    path = end._path()
    if found.cause == causes.CONTROL_FLOW:
        stacks = [op.stack, *(other._op.stack for other in others[:1])]
        result.after = _decision(path[: fork._depth], read, stacks)
        if all(map(_is_optimisers, stacks)):
            result.after, result.mend = "", _OPTIMISER_STATE
    elif others and found.cause in (causes.SCALAR, causes.SHAPE):
        _follow(result, list(_pairs(others[0], path[fork._depth :])))
    return result


def _recent(fork: TrieNode) -> list[TrieNode]:
    newest_first = reversed(fork._children.values())
    return [node for node, _ in zip(newest_first, range(_SIBLINGS_TRIED), strict=False)]


def _is_optimisers(stack: Stack | None) -> bool:
    return stack is not None and "/torch/optim/" in stack.frame.file.replace("\\", "/")


def _decision(before: list[TrieNode], read: Read | None, stacks: list[Stack | None]) -> str:
    """The last read of data before a fork, and the branch that holds either side of it."""
    # An optimiser reads its step count, and does not branch on it.
    guards = (node._op for node in reversed(before) if node._op.kind is Kind.GUARD)
    guard = next((op for op in guards if not _is_optimisers(op.stack)), None)
    if guard and (read is None or read.position <= guard.id):
        is_item = guard.op.startswith(("aten._local_scalar_dense", "aten.item", "aten.is_nonzero"))
        read = Read(guard.id, ".item()" if is_item else short_name(guard.op), guard.stack)
    sites = [stack.site for stack in stacks if stack and stack.site]
    # Far apart in a library, the nearest `if` is seldom the one that decided.
    near = len({(site.file, site.function) for site in sites}) == 1
    sites = [site for site in sites if near or site.source.origin is Origin.USER]
    branch = next(filter(None, map(_branch_around, sites)), None)
    parts = []
    if read and read.stack and (site := read.stack.site):
        parts.append(f"the {read.what} at {line_of(site)}, `{site.text}`")
        if branch and (branch.file, branch.line) == (site.file, site.line):
            branch = None
    if branch:
        parts.append(f"the branch at {line_of(branch)}, `{branch.text}`")
    return " and ".join(parts)


def _branch_around(site: Frame) -> Frame | None:
    """The innermost `if` or `while` that holds the op's line, by indentation."""
    if not site.text:
        return None
    if " if " in site.text and " else " in site.text:
        return site
    lines = site.source.lines
    indent = len(lines[site.line - 1]) - len(lines[site.line - 1].lstrip())
    for number in range(site.line - 1, 0, -1):
        text = lines[number - 1].lstrip()
        own = len(lines[number - 1]) - len(text)
        if text and not text.startswith(("#", ")")) and own < indent:
            if text.startswith("else:"):
                indent = own + 1  # go on to its `if`
            elif text.startswith(_BRANCHES):
                return site._replace(line=number)
            elif text.startswith(("def ", "class ", "async def ")):
                break
            else:
                indent = own
    return None


def _pairs(other: TrieNode | None, own: list[TrieNode]) -> Iterator[tuple[TrieOp, TrieOp]]:
    """Match the rest of this step with the other branch: the nth op of a line with its nth."""

    def identity(op: TrieOp) -> tuple[Any, ...]:
        return op.op, op.stack and (op.stack.frame.file, op.stack.frame.line)

    waiting: dict[Any, deque[TrieOp]] = defaultdict(deque)
    while other is not None:
        waiting[identity(other._op)].append(other._op)
        other = other._newest
    for node in own:
        if alike := waiting.get(identity(node._op)):
            yield alike.popleft(), node._op


def _follow(divergence: Divergence, pairs: list[tuple[TrieOp, TrieOp]]) -> None:
    """Add what comes after the first miss, which is often only a symptom."""
    if divergence.cause == causes.SCALAR:
        for old, new in pairs:
            if found := type_difference(old, new, causes.SHAPE):
                divergence.shape_change = _sentence(found, new)
                break
    grown = [(old, new) for old, new in pairs if _has_grown(old, new)]
    if grown:
        old, new = max(grown, key=lambda pair: pair[1].operands[0].type.size)
        found = type_difference(old, new, causes.SHAPE)
        assert found is not None
        sentence = _sentence(found, new)
        is_told = sentence == divergence.shape_change or new is pairs[0][1]
        kind = "a key-value cache" if len(new.operands[0].type.shape or ()) == 4 else "a cache"
        divergence.growth = f"this is {kind} that grows" if is_told else f"{kind} grows: {sentence}"
        divergence.mend = _STATIC_CACHE


def _sentence(found: Difference, op: TrieOp) -> str:
    change = f"{found.what} of {short_name(op.op)} was {found.was}, is {found.now}"
    return change + place_of(op.stack)


def _has_grown(old: TrieOp, new: TrieOp) -> bool:
    """Whether this joins something to an array from before the step, which has got longer."""
    if not new.op.startswith(_JOINS) or not old.operands or not new.operands:
        return False
    was, now = old.operands[0], new.operands[0]
    rest = [[value.type for value in op.operands[1:]] for op in (old, new)]
    is_longer = now.node == STEP_INPUT and now.type.size > was.type.size
    return is_longer and (rest[0] == rest[1] or was.type.size == 0)
