"""Matching each op that checkpointing repeats to its original, by their lines."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from operator import eq
from types import FrameType

from jitviz.capture.frames import outwards
from jitviz.capture.recorder import Recorder
from jitviz.ir import Kind, Node, Stack

_Line = tuple[str, int]


# How many of the next ops from the same line are compared by their callers.
_LOOK_AHEAD = 16


@dataclass
class Recomputation:
    """Follows a checkpoint's repeat of the forward ops, by their lines and in their order.

    The ops themselves may differ, since a reentrant checkpoint first ran without gradients.
    """

    _recorder: Recorder
    _lines: "ForwardLines"
    _next: int  # the first forward op that it has not yet repeated
    function_id: int | None
    last: Node | None = None

    def original_of(self, op: str, frame: FrameType) -> Node | None:
        code_of = self._recorder.locator.code_of
        shown = (f for f in outwards(frame) if not (code_of(f).hidden or code_of(f).calls_module))
        lines = list(_lines((f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in shown))
        candidates = self._lines.ops_from(lines[0], self._next) if lines else []
        last = self.last
        depth = max((_shared(node.stack, lines) for node in candidates), default=0)
        depth_of_last = _shared(last.stack, lines) if last else 0
        if depth >= depth_of_last and candidates:
            best = [node for node in candidates if _shared(node.stack, lines) == depth]
            same_call = (n for n in best if n.scope is best[0].scope and n.stack is best[0].stack)
            if twin := next((node for node in same_call if node.op == op), None):
                self.last, self._next = twin, twin.id + 1
            elif depth > depth_of_last:
                self.last, self._next = best[0], best[0].id
        return self.last if depth or depth_of_last else None


class ForwardLines:
    """The forward ops by their innermost line. They are listed only once a repeat asks."""

    def __init__(self, recorder: Recorder) -> None:
        self._graph = recorder.graph
        self._checkpoints = recorder.locator.checkpoints
        self._ids: defaultdict[_Line, list[int]] = defaultdict(list)
        self._listed = 0

    def ops_from(self, line: _Line, first: int) -> list[Node]:
        nodes = self._graph.nodes
        for node in nodes[self._listed :]:
            is_forward = not node.stage and node.kind is Kind.OP
            if is_forward and (innermost := next(_lines_in(node.stack), None)):
                self._ids[innermost].append(node.id)
            self._listed += 1
        start = bisect_left(self._ids[line], first)
        return [nodes[index] for index in self._ids[line][start : start + _LOOK_AHEAD]]

    def start_of_checkpoint(self, node: Node, function_id: int | None) -> int:
        """The first id in a call of `checkpoint` around `node`, or else its own.

        The call is the one that ran the function with this id, or else the innermost.
        """
        callers, stack = set(), node.stack
        while stack is not None:
            stack = stack.caller
            callers.add(stack)
        count = bisect_right(self._checkpoints, node.id, key=lambda call: call.first_node)
        around = [call for call in self._checkpoints[:count] if call.site in callers]
        around = [call for call in around if call.function_id == function_id] or around
        return around[-1].first_node if around else node.id


def _lines(frames: Iterable[tuple[str, int, str]]) -> Iterator[_Line]:
    """From each frame's file, line and function, without the detours through function modes.

    A mode such as `torch.set_default_device` is on in the forward pass, and off in a repeat.
    """
    has_handed_over = False
    for file, line, function in frames:
        hands_over = function == "handle_torch_function"
        if not (hands_over or has_handed_over or function.endswith("__torch_function__")):
            yield file, line
        has_handed_over = hands_over


def _lines_in(stack: Stack | None) -> Iterator[_Line]:
    return _lines((frame.file, frame.line, frame.function) for frame in stack or ())


def _shared(stack: Stack | None, lines: list[_Line]) -> int:
    """How many of the innermost frames are at the same lines."""
    return sum(takewhile(bool, map(eq, _lines_in(stack), lines)))
