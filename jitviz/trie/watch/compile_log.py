"""What `torch.compile` did during a watch."""

from array import array
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

from jitviz.ir import Frame


class CompileEvent(NamedTuple):
    """A compile, a recompile or a graph break."""

    step: int
    function: str
    reason: str
    site: Frame
    caller: Frame | None = None  # the user's line that called the function, if not `site`
    in_step: bool = True  # if not, `step` is the one that came next
    cause: str | None = None  # a word or two, where the library's reason is ours to word


@dataclass(slots=True)
class Fallback:
    """A function that is compiled no more, so that calls with no graph run eagerly."""

    event: CompileEvent
    limit: str  # "recompile_limit (8)"; empty if it was reached before the watch
    graphs: int
    steps: "array[int]" = field(default_factory=lambda: array("q"))  # in which it ran eagerly
    error: str = ""  # the back end's, if that was the cause and no limit

    def ran_in(self, step: int) -> bool:
        return bool(self.steps) and self.steps[-1] == step


class CompileLog:
    def __init__(self) -> None:
        self.first_compiles: list[CompileEvent] = []
        self.recompiles: list[CompileEvent] = []
        self.graph_breaks: list[CompileEvent] = []
        # By the id of the function's code, since equal code objects have separate graphs.
        self.fallbacks: dict[int, Fallback] = {}
        self.past_limit: dict[int, tuple[CodeType, int]] = {}  # with its number of graphs
        self.new_graphs: set[object] = set()  # the compile ids of the running step
        self.is_step_busy = False  # whether anything was compiled since the step began

    def begin_step(self) -> None:
        self.new_graphs.clear()
        self.is_step_busy = False

    def abandon_step(self, step: int) -> None:
        """What was compiled since the last step ended belongs to no step."""
        while self.first_compiles and self.first_compiles[-1].step == step:
            self.first_compiles.pop()
        at = len(self.recompiles)
        while (at := at - 1) >= 0 and self.recompiles[at].step == step:
            self.recompiles[at] = self.recompiles[at]._replace(in_step=False)

    def has_replaced_a_graph(self, step: int) -> bool:
        """Whether this, the newest step, ran a recompiled graph or eager code in place of one."""
        recompiled = any(last.step == step and last.in_step for last in self.recompiles[-1:])
        return recompiled or any(fallback.ran_in(step) for fallback in self.fallbacks.values())
