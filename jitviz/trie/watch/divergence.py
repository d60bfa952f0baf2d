"""Where a new step left the trie, why, and the usual mend."""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import islice

from jitviz.dialects import op_info
from jitviz.ir import Stack
from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import STEP_INPUT, TrieOp, file_and_line
from jitviz.trie.watch import differences as causes
from jitviz.trie.watch.branches import Read, decision, line_of, runs_in
from jitviz.trie.watch.compile_log import CompileLog
from jitviz.trie.watch.differences import Difference, short_name, type_difference

END = "the end of the step"
_SIBLINGS_TRIED = 8
_COMPILED_BACKWARD = "torch/_functorch/_aot_autograd/"

_STATIC_CACHE = (
    "Use a static cache: allocate it once at full length and write into it "
    "(StaticCache in transformers)."
)
_MASK = "Keep the full shape and mask with where(), or pad to a fixed size."
_PAD_SIZE = "This number sets a shape. Pad to a few fixed sizes, or index with a tensor."
_WARM_UP = "No mend is needed if this is warm-up: an optimiser builds its state at first."

_MEND_BY_CAUSE = {
    causes.SHAPE: "Pad to a few fixed shapes. If this is the last batch, pad it or drop it "
    "(drop_last=True).",
    causes.DTYPE: "Convert the input to one dtype before the step.",
    causes.DEVICE: "Move the input to one device before the step.",
    causes.SCALAR: "Keep the number in a tensor: a tensor learning rate, position or index.",
    causes.CONTROL_FLOW: "Run the same ops in every step: compute both outcomes and choose with "
    "where(), or move the rare work out of the step.",
    causes.RECOMPILE: "The compiled function ran other code. recompiles() has the reason.",
    causes.EVICTED: "Raise the trie's limit.",
}


@dataclass(slots=True)
class Divergence:
    step: int
    cause: str
    op: str
    scope: str
    stack: Stack | None
    change: Difference
    node: int  # the id of the node where the step left
    after: str = ""  # the read or branch before a change of control flow
    shape_change: str = ""  # what follows a change of a scalar
    note: str = ""  # a cache that grows, or a shape that data decides
    mend: str = ""

    @property
    def group(self) -> Hashable:
        """The same for repeats of one cause."""
        site = self.stack.site if self.stack else None
        return self.cause, self.op, self.change.what, file_and_line(site)

    @property
    def detail(self) -> str:
        change = self.change.describe(self.op)
        if self.cause == causes.EVICTED:
            change = f"{short_name(self.op)} follows a node whose branches were dropped"
        after = self.after and f"after {self.after}"
        shape = self.shape_change and f"the first change of shape: {self.shape_change}"
        return "; ".join(filter(None, [change + place_of(self.stack), after, shape, self.note]))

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
    recent = islice(reversed(fork._children.values()), _SIBLINGS_TRIED)
    others = [node for node in recent if node is not miss]
    if miss is None:  # it stopped short of where earlier steps did
        sides = [(others[0] if others else end)._op]
        found = Difference(causes.CONTROL_FLOW, "", short_name(sides[0].op), END)
    elif not others:
        sides = [miss._op]
        cause = causes.EVICTED if fork._lost else causes.CONTROL_FLOW
        found = Difference(cause, "", "unknown" if fork._lost else END, short_name(miss._op.op))
    else:
        others.sort(key=lambda node: causes.distance(node._op, miss._op))
        sides = [miss._op, others[0]._op]
        found = causes.difference(others[0]._op, miss._op)
    replaced_graph = compiles.has_replaced_a_graph(step)
    if replaced_graph and found.cause == causes.CONTROL_FLOW and any(map(_is_compiled, sides)):
        found = found._replace(cause=causes.RECOMPILE)
    op, node = sides[0], (miss or end).unique_id
    result = Divergence(step, found.cause, op.op, op.scope.path, op.stack, found, node)
    result.mend = _mend_for(found, sides)
    path = end._path()
    before = [node._op for node in path[: fork._depth]]
    if found.cause == causes.CONTROL_FLOW and result.mend != _WARM_UP:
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
            result.mend = _MASK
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
        if node._ended and node._newest and _last_end(node._newest) < node._ended:
            return
        node = node._newest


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


def name_and_line(op: TrieOp) -> Hashable:
    return op.op, op.stack and file_and_line(op.stack.frame)


def _pairs(other: TrieNode | None, own: list[TrieNode]) -> Iterator[tuple[TrieOp, TrieOp]]:
    """Match the rest of this step with the other branch: the nth op of a line with its nth."""
    waiting: dict[Hashable, deque[TrieOp]] = defaultdict(deque)
    for node in _onwards(other):
        waiting[name_and_line(node._op)].append(node._op)
    for node in own:
        if alike := waiting.get(name_and_line(node._op)):
            yield alike.popleft(), node._op


def _follow(divergence: Divergence, pairs: list[tuple[TrieOp, TrieOp]]) -> None:
    """Add what comes after the first miss, which is often only a symptom."""
    if divergence.cause == causes.SCALAR:
        for old, new in pairs:
            if found := type_difference(old, new, causes.SHAPE):
                divergence.shape_change = found.describe(new.op) + place_of(new.stack)
                if divergence.change.now.isdigit() and op_info(divergence.op).is_sized_by_number:
                    divergence.mend = _PAD_SIZE
                break
    if grown := [(old, new) for old, new in pairs if _has_grown(old, new)]:
        old, new = max(grown, key=lambda pair: pair[1].operands[0].type.size)
        found = type_difference(old, new, causes.SHAPE)
        assert found is not None
        sentence = found.describe(new.op) + place_of(new.stack)
        is_told = sentence == divergence.shape_change or new is pairs[0][1]
        kind = "a key-value cache" if len(new.operands[0].type.shape or ()) == 4 else "a cache"
        divergence.note = f"this is {kind} that grows" if is_told else f"{kind} grows: {sentence}"
        divergence.mend = _STATIC_CACHE


def _has_grown(old: TrieOp, new: TrieOp) -> bool:
    """Whether this joins something to an array from before the step, which has got longer."""
    if not op_info(new.op).joins or not old.operands or not new.operands:
        return False
    was, now = old.operands[0], new.operands[0]
    rest = [[value.type for value in op.operands[1:]] for op in (old, new)]
    is_longer = now.node == STEP_INPUT and now.type.size > was.type.size
    return is_longer and (rest[0] == rest[1] or was.type.size == 0)


def _mend_for(found: Difference, sides: list[TrieOp]) -> str:
    """`sides` has the op that each way takes; just one, if the other way ends."""
    if found.cause == causes.CONTROL_FLOW:
        return _for_control_flow(found, sides)
    if found.cause == causes.SCALAR and op_info(sides[0].op).slices:
        return "Index with a tensor, or slice before the step, as w.each(x.split(size)) does."
    if found.cause == causes.SCALAR and found.now.lstrip("[").startswith(("True", "False")):
        return "Keep modes the same in every step: train() or eval(), and requires_grad."
    return _MEND_BY_CAUSE[found.cause]


def _for_control_flow(found: Difference, sides: list[TrieOp]) -> str:
    in_optimiser = [runs_in(op, "optim") for op in sides]
    if len(sides) == 2 and all(in_optimiser):
        return _WARM_UP
    if any(in_optimiser):
        return "The optimiser runs in some steps only. Let it end each: jv.watch(step=optimizer)."
    if found.what == causes.INPUT_COUNT:
        return "Keep the list at one length, or write into an array of a fixed size."
    adds = [op_info(op.op).accumulates for op in sides]
    if sum(adds) == 1 and len(sides) == 2 and all(runs_in(op, "autograd") for op in sides):
        return (
            "Gradients are new in one step, and added to in the other. "
            "Call zero_grad(set_to_none=False) to keep them in every step."
        )
    if sum(op_info(op.op).converts for op in sides) == 1:
        return (
            "Only some steps convert an array here. Give every step the same dtype and device, "
            "and the same autocast."
        )
    return _MEND_BY_CAUSE[found.cause]
