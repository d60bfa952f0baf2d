"""Where a new step left the trie, and why, in a sentence."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jitviz.ir import Stack
from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import STEP_INPUT, TrieOp
from jitviz.trie.watch import differences as causes
from jitviz.trie.watch import mends
from jitviz.trie.watch.branches import Read, decision, line_of
from jitviz.trie.watch.compile_log import CompileLog
from jitviz.trie.watch.differences import (
    Difference,
    difference,
    distance,
    short_name,
    type_difference,
)

END = "the end of the step"
_JOINS = ("aten.cat", "aten.concat", "numpy.concatenate", "numpy.vstack", "numpy.append")
_SIZED_BY_NUMBERS = ("aten.arange", "aten.topk", "aten.linspace", "aten.repeat", "aten.randperm")
_SIBLINGS_TRIED = 8
_COMPILED_BACKWARD = "torch/_functorch/_aot_autograd/"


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
    note: str = ""  # a cache that grows, or a shape that data decides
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
            self.note,
        ]
        return "; ".join(filter(None, notes))

    def __str__(self) -> str:
        return f"step {self.step}, {self.cause}: {self.detail}"


def place_of(stack: Stack | None) -> str:
    """`, at train.py:17`, with the user's line too where that is another."""
    if stack is None or stack.site is None:
        return ""
    user = stack.user_site
    called = f" (from {line_of(user)})" if user and user is not stack.site else ""
    return f", at {line_of(stack.site)}{called}"


def explain(step: int, cache: TrieCache, read: Read | None, compiles: CompileLog) -> Divergence:
    """Why the step that ends at the cursor is new."""
    miss, end = cache._first_miss, cache._current
    fork = (miss and miss._parent) or end
    others = [node for node in _recent(fork) if node is not miss]
    if miss is None:  # it stopped short of where earlier steps did
        sides = [(others[0] if others else end)._op]
        found = Difference(causes.CONTROL_FLOW, "", short_name(sides[0].op), END)
    elif not others:
        sides = [miss._op]
        cause = causes.EVICTED if fork._lost else causes.CONTROL_FLOW
        found = Difference(cause, "", "unknown" if fork._lost else END, short_name(miss._op.op))
    else:
        others.sort(key=lambda node: distance(node._op, miss._op))
        sides = [miss._op, others[0]._op]
        found = difference(others[0]._op, miss._op)
    replaced_graph = compiles.has_replaced_a_graph(step)
    if replaced_graph and found.cause == causes.CONTROL_FLOW and any(map(_is_compiled, sides)):
        found = found._replace(cause=causes.RECOMPILE)
    op, node = sides[0], (miss or end).unique_id
    result = Divergence(step, found.cause, op.op, op.scope.path, op.stack, *found[1:], node)
    result.mend = mends.mend_for(found, sides)
    path = end._path()
    before = [node._op for node in path[: fork._depth]]
    if found.cause == causes.CONTROL_FLOW and result.mend != mends.WARM_UP:
        own = [node._op for node in path[fork._depth :]]
        other = [node._op for node in _onwards(others[0] if others else None)]
        result.after = decision(before, read, own, other)
        if compiles.recompiles and not result.after and all(map(_is_compiled, sides)):
            # The newest graph that fits wins, also for inputs that an older one ran.
            result.cause, result.mend = causes.RECOMPILE, ""
            result.note = "torch.compile chose another of the graphs that it has compiled"
    elif others and found.cause in (causes.SCALAR, causes.SHAPE):
        _follow(result, list(_pairs(others[0], path[fork._depth :])))
        if found.cause == causes.SHAPE and (maker := _shaped_by_data(op, sides[1], before)):
            result.note = f"data decides the shape of {short_name(maker.op)}{place_of(maker.stack)}"
            result.mend = mends.MASK
    return result


def _is_compiled(op: TrieOp) -> bool:
    """Whether `torch.compile` ran the op, forward or backward, in a graph or between graphs."""
    return any(
        frame.function == "compile_wrapper" or frame.source.title.startswith(_COMPILED_BACKWARD)
        for frame in op.stack or ()
    )


def _onwards(node: TrieNode | None) -> Iterator[TrieNode]:
    """The rest of the last step that went through `node`."""
    while node is not None:
        yield node
        following = node._newest
        node = (
            None if node._ended and following and _last_end(following) < node._ended else following
        )


def _last_end(node: TrieNode) -> int:
    while not node._ended and node._newest:
        node = node._newest
    return node._ended


def _shaped_by_data(new: TrieOp, old: TrieOp, before: list[TrieOp]) -> TrieOp | None:
    """The op that hit, and so had the same types and settings, yet gave another shape."""
    for was, now in zip(old.operands, new.operands, strict=True):
        if was.type.shape != now.type.shape:
            return before[now.node] if 0 <= now.node < len(before) else None
    return None


def _recent(fork: TrieNode) -> list[TrieNode]:
    newest_first = reversed(fork._children.values())
    return [node for node, _ in zip(newest_first, range(_SIBLINGS_TRIED), strict=False)]


def _pairs(other: TrieNode | None, own: list[TrieNode]) -> Iterator[tuple[TrieOp, TrieOp]]:
    """Match the rest of this step with the other branch: the nth op of a line with its nth."""

    def identity(op: TrieOp) -> tuple[Any, ...]:
        return op.op, op.stack and (op.stack.frame.file, op.stack.frame.line)

    waiting: dict[Any, deque[TrieOp]] = defaultdict(deque)
    for node in _onwards(other):
        waiting[identity(node._op)].append(node._op)
    for node in own:
        if alike := waiting.get(identity(node._op)):
            yield alike.popleft(), node._op


def _follow(divergence: Divergence, pairs: list[tuple[TrieOp, TrieOp]]) -> None:
    """Add what comes after the first miss, which is often only a symptom."""
    if divergence.cause == causes.SCALAR:
        for old, new in pairs:
            if found := type_difference(old, new, causes.SHAPE):
                divergence.shape_change = _sentence(found, new)
                if divergence.now.isdigit() and divergence.op.startswith(_SIZED_BY_NUMBERS):
                    divergence.mend = mends.PAD_SIZE
                break
    grown = [(old, new) for old, new in pairs if _has_grown(old, new)]
    if grown:
        old, new = max(grown, key=lambda pair: pair[1].operands[0].type.size)
        found = type_difference(old, new, causes.SHAPE)
        assert found is not None
        sentence = _sentence(found, new)
        is_told = sentence == divergence.shape_change or new is pairs[0][1]
        kind = "a key-value cache" if len(new.operands[0].type.shape or ()) == 4 else "a cache"
        divergence.note = f"this is {kind} that grows" if is_told else f"{kind} grows: {sentence}"
        divergence.mend = mends.STATIC_CACHE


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
