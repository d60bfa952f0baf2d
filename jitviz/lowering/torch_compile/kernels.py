"""The handle table of a compiled run: its kernels with their handles, and each op's fate."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

from torch import fx

from jitviz.dialects.torch.compiled import Launch, Program, Step
from jitviz.ir import Graph, Kind, Node
from jitviz.lowering.core.handles import GeneratedCode, NamedKernel
from jitviz.lowering.torch_compile.linking import Links, is_only_view
from jitviz.lowering.torch_compile.matching import BY_LINE, EXACT, computes
from jitviz.lowering.torch_compile.running import GraphCall, Launched, Run, is_quiet

_PRECISIONS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_POINTER = re.compile(r"\b(?:in_out|in|out)_ptr\d+\b")


class Placement:
    """`kernels` and `launches` are in step."""

    def __init__(self, graph: Graph, run: Run, links: Links) -> None:
        self._graph, self._links = graph, links
        self._repeated = defaultdict(list)
        for repeat, original in links.repeats.items():
            self._repeated[original].append(repeat)
        # A graph of another back end may hold no op of the trace, and is then no kernel to show.
        own = {at: self._handles_of(launched) for at, launched in enumerate(run.launches)}
        self.positions = [at for at, found in own.items() if found or run.launches[at].launch]
        self.launches = [run.launches[at] for at in self.positions]
        self._own = [own[at] for at in self.positions]
        self.kernels: list[NamedKernel] = []
        self.code: dict[str, GeneratedCode] = {}
        self._numbers = {
            g: n for n, g in enumerate(dict.fromkeys(c.graph for c in run.graph_calls))
        }
        self.leaders: dict[tuple[int, ...], int] = {}
        self._uses = Counter[str]()
        self._latest: dict[int, int] = {}  # the position of the last kernel so far with each handle
        for launched, handles in zip(self.launches, self._own, strict=True):
            self._add(launched, handles)

    def fates(self) -> dict[int, str]:
        nodes = self._graph.nodes
        fates = {node.id: self._fate_without_kernel(node) for node in nodes}
        fates |= dict.fromkeys(self._links.eager, "eager")
        fates |= {handle: "kernel" for handles in self._own for handle in handles}
        for launched, handles in zip(self.launches, self._own, strict=True):
            for node in (nodes[handle] for handle in handles):
                if launched.stage and not node.stage and computes(node):
                    fates[node.id] = "recomputed"
        return fates

    def _fate_without_kernel(self, node: Node) -> str:
        """Only what the compiler was given can it have removed."""
        if node.kind in (Kind.INPUT, Kind.CONSTANT):
            return "input"
        is_given = self._links.matches.get(node.id) == EXACT
        # No log has these views, which need no kernel on any path.
        return "removed" if is_given or is_quiet(node.op) else "unmatched"

    def shares(self) -> dict[int, list[int]]:
        """The positions of the kernels that replace each eager op: not those that only help."""
        found = defaultdict(list)
        for position, handles in enumerate(self._own):
            for handle in handles:
                found[handle].append(position)

        def rank(handle: int, position: int) -> tuple[bool, bool]:
            launched = self.launches[position]
            is_library = launched.launch is not None and not launched.launch.is_generated
            return launched.stage == self._graph.nodes[handle].stage, is_library

        best = {handle: max(rank(handle, at) for at in found[handle]) for handle in found}
        return {h: [at for at in found[h] if rank(h, at) == best[h]] for h in found}

    def _handles_of(self, launched: Launched) -> set[int]:
        graph_call, program, launch = launched.graph_call, launched.program, launched.launch
        if program is None or launch is None:
            return set(self._links.inside.get((graph_call, launched.stage), ()))
        handles = self._of_steps(graph_call, _steps_of(program, launch.nodes))
        if launched.stage:
            handles |= {repeat for handle in handles for repeat in self._repeated.get(handle, ())}
        return handles

    def _of_steps(self, graph_call: GraphCall, steps: Iterable[Step]) -> set[int]:
        known = self._links.handles
        return {h for step in steps if step.op for h in known.get((graph_call, step.op), ())}

    def _nearest(self, launched: Launched) -> set[int]:
        """For work that eager PyTorch does not do: the ops that it is done for."""
        graph_call, links = launched.graph_call, self._links
        assert launched.program is not None and launched.launch is not None
        steps = _steps_of(launched.program, launched.launch.nodes)
        calls = {step.op.call for step in steps if step.op and step.op.call}
        found = {handle for call in calls for handle in links.forward.get((graph_call, call), ())}
        for neighbours in (attrgetter("users"), attrgetter("inputs")):
            found = found or self._search(graph_call, steps, neighbours)
        found = found or links.inside.get((graph_call, 0), set())
        return found or set(self.kernels[-1].handles if self.kernels else [0])

    def _search(
        self, graph_call: GraphCall, steps: list[Step], neighbours: Callable[[Step], list[Step]]
    ) -> set[int]:
        seen = set(steps)
        while steps:
            steps = [*{other for step in steps for other in neighbours(step)} - seen]
            seen.update(steps)
            if found := self._of_steps(graph_call, steps):
                return found
        return set()

    def _add(self, launched: Launched, own: set[int]) -> None:
        handles = tuple(sorted(own or self._nearest(launched)))
        nodes = [self._graph.nodes[handle] for handle in handles]
        ways = {self._links.matches.get(node.id) for node in nodes if not is_only_view(node)}
        match = "nearest" if not own else EXACT if ways <= {EXACT} else BY_LINE
        graph, launch = launched.graph_call.graph, launched.launch
        number = self._numbers[graph]
        texts: tuple[str, str, dict[str, tuple[int, ...]]]
        if launch is None:
            op_type = graph.backend + "_backward" * launched.stage
            name, texts = f"{op_type}_{number}", ("" if launched.stage else graph.code, "", {})
        else:
            name, op_type = launch.name, _op_type(launch)
            texts = launch.definition, launch.call, self._outputs(launched, launch)
        self._uses[name] += 1
        name += f"#{self._uses[name]}" if self._uses[name] > 1 else ""
        self.code[name] = GeneratedCode(number, launched.stage, match, *texts)
        own_stage = [node.id for node in nodes if computes(node) and node.stage == launched.stage]
        if fresh := [handle for handle in own_stage if handle not in self._latest] or own_stage:
            self.leaders.setdefault(handles, fresh[0])
        reads = self._reads(nodes)
        self._latest |= dict.fromkeys(handles, len(self.kernels))
        self.kernels.append(NamedKernel(name, op_type, handles, _precision(nodes), reads))

    def _outputs(self, launched: Launched, launch: Launch) -> dict[str, tuple[int, ...]]:
        """The definition's first pointers are its parameters, in the order of the arguments."""
        assert launched.program is not None
        signature = re.search(r"(?:void|def)\s+\w+\((.*?)\)", launch.definition, re.DOTALL)
        parameters = _POINTER.findall(signature[1]) if signature else []
        found = {}
        for parameter, argument in zip(parameters, launch.arguments, strict=False):
            steps = _steps_of(launched.program, launch.outputs.get(argument, ()))
            if "out" in parameter and (handles := self._of_steps(launched.graph_call, steps)):
                found[parameter] = tuple(sorted(handles))
        return found

    def _reads(self, nodes: Sequence[Node]) -> tuple[int, ...]:
        """The earlier kernels that lead here, directly or through ops that are in no kernel."""
        latest, own = self._latest, {node.id for node in nodes}
        found = {latest[node.id] for node in nodes if node.id in latest and not node.is_view}
        seen, pending = set(own), [source for node in nodes for source in node.inputs]
        while pending:
            if (handle := pending.pop()) in seen:
                continue
            seen.add(handle)
            if handle in latest and not self._graph.nodes[handle].is_view:
                found.add(latest[handle])
            else:
                pending += self._graph.nodes[handle].inputs
        return tuple(sorted(found))


def _steps_of(program: Program, nodes: Iterable[fx.Node]) -> list[Step]:
    return [step for node in nodes for step in program.covers.get(node, ())]


def _op_type(launch: Launch) -> str:
    """`cpp_fused_add_mul` for `cpp_fused_add_mul_3`, and `mm` for `extern_kernels.mm`."""
    if launch.is_generated:
        return re.sub(r"_\d+$", "", launch.name)
    parts = launch.name.removeprefix("torch.ops.").split(".")
    return parts[:2][-1]


def _precision(nodes: Sequence[Node]) -> str:
    dtypes = [value.type.dtype for node in reversed(nodes) for value in node.outputs[:1]]
    return next(
        (_PRECISIONS[dtype] for dtype in dtypes if dtype in _PRECISIONS), "".join(dtypes[:1])
    )
