"""Inductor's private names: which nodes each kernel computes, and probes around its launch.

C++, Triton and the templates all announce a kernel by `codegen_comment` and then launch it by
`generate_kernel_call`, so one pair of hooks serves them. The kernels themselves are untouched.
"""

import ast
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import getitem
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._functorch import config as autograd_config
from torch._inductor import compile_fx, config, exc, ir, scheduler
from torch._inductor.codegen import cpp, triton, wrapper
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from jitviz.dialects.torch import private
from jitviz.dialects.torch.compiled import ACTIVE, Hook, Launch, Program
from jitviz.dialects.torch.private.steps import is_view, link_to_steps

# A cached graph comes without its nodes. The caches of compiled C++ and Triton stay on.
_NO_GRAPH_CACHE = {"fx_graph_cache": False, "fx_graph_remote_cache": False}
_NO_AUTOGRAD_CACHE = {"enable_autograd_cache": False, "enable_remote_autograd_cache": False}
# These launch the same kernels, but from where no probe can stand between them.
_OTHER_LAUNCHERS = ("triton.cudagraphs", "cpp_wrapper", "fx_wrapper")
_BEGIN, _END = "jitviz_launch_begins", "jitviz_launch_ends"
_BETWEEN_PROBES = re.compile(
    rf"^ *{_BEGIN}\(\)\n(.*?)^ *{_END}\((\d+)\)$", re.MULTILINE | re.DOTALL
)
_CHECKS = ("#", "assert_size_stride(", "assert_alignment(")
_COMPUTE_NO_TENSOR = (
    *(ir.MultiOutput, ir.AssertScalar, ir.DynamicScalar),
    *(ir.DynamicSelectStorageOffset, ir.DynamicSliceSize),
)


@dataclass
class _Writing:
    lowering: GraphLowering
    program: Program
    announced: list[Any] = field(default_factory=list)  # the scheduler's nodes of the next kernel


class _State(threading.local):
    writing: _Writing | None = None
    is_configured = False


_STATE = _State()


def hooks() -> list[Hook]:
    schedulings = (scheduler.BaseScheduling, cpp.CppScheduling, triton.TritonScheduling)
    externs = (scheduler.ExternKernelSchedulerNode, scheduler.FusedExternTritonKernelSchedulerNode)
    return [
        (compile_fx, "compile_fx", _configured),
        (GraphLowering, "compile_to_module", _noting_program),
        *((cls, "codegen_comment", _noting_nodes) for cls in schedulings),
        (wrapper.PythonWrapperCodegen, "generate_kernel_call", _probing_generated),
        *((cls, "codegen", _probing_extern) for cls in externs),
    ]


@contextmanager
def without_graph_caches() -> Iterator[None]:
    """Also for a user's back end, which may hold `compile_fx` from before it was replaced."""
    with config.patch(_NO_GRAPH_CACHE), autograd_config.patch(_NO_AUTOGRAD_CACHE):
        yield


def lacks_compiler(error: BaseException) -> bool:
    return isinstance(error, exc.InvalidCxxCompiler)


def raised(error: BaseException) -> bool:
    """Whether the error came up through Inductor's code."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(str(at.f_globals.get("__name__")).startswith("torch._inductor") for at in frames)


def _configured(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def configure(*args: Any, config_patches: Any = None, **kwargs: Any) -> Any:
        build = ACTIVE.build
        if build is None or _STATE.is_configured:  # it calls itself, once the patches hold
            return compile_graph(*args, config_patches=config_patches, **kwargs)
        given = dict(config_patches or {})
        build.overridden |= {
            key for key in _OTHER_LAUNCHERS if given.get(key, getattr(config, key))
        }
        # As patches, they also hold for a backward graph, which is compiled when it first runs.
        patches = given | _NO_GRAPH_CACHE | dict.fromkeys(_OTHER_LAUNCHERS, False)
        try:
            _STATE.is_configured = True
            with without_graph_caches():
                return compile_graph(*args, config_patches=patches, **kwargs)
        finally:
            _STATE.is_configured = False

    return configure


def _noting_program(compile_to_module: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def note(lowering: Any) -> Any:
        build = ACTIVE.build
        if build is None or _STATE.writing:  # autotuning compiles its candidates on the way
            return compile_to_module(lowering)
        program = Program(lowering.module, int(lowering.is_backward))
        try:
            _STATE.writing = _Writing(lowering, program)
            module = compile_to_module(lowering)
        finally:
            _STATE.writing = None
        link_to_steps(build, program)
        _add_code(program, Path(module.__file__).read_text(encoding="utf-8"))
        call = module.call

        def run(inputs: list[Any]) -> Any:
            listener = ACTIVE.listener
            return listener.call_program(program, call, inputs) if listener else call(inputs)

        vars(module).update({_BEGIN: _launch_begins, _END: _launch_ends, "call": run})
        return module

    return note


def _launch_begins() -> None:
    if listener := ACTIVE.listener:
        listener.launch_begins()


def _launch_ends(position: int) -> None:
    if listener := ACTIVE.listener:
        listener.launch_ends(position, sys._getframe(1))


def _writing() -> _Writing | None:
    """None in a subgraph, such as a branch of `torch.cond`, which counts as one kernel."""
    writing = _STATE.writing
    return writing if writing and V.graph is writing.lowering else None


def _noting_nodes(comment: Callable[..., None]) -> Callable[..., None]:
    def note(scheduling: Any, node_schedule: Sequence[Any], kernel_name: Any = None) -> None:
        if writing := _writing():
            # A reduction's schedule has markers among its nodes.
            nodes = [
                item for item in node_schedule if isinstance(item, scheduler.BaseSchedulerNode)
            ]
            writing.announced = [part for node in nodes for part in node.get_nodes()]
        comment(scheduling, node_schedule, kernel_name)

    return note


def _probing_generated(generate: Callable[..., None]) -> Callable[..., None]:
    def probe(code: Any, kernel_name: str, call_args: Any, **options: Any) -> None:
        writing = _writing()
        if not (writing and writing.announced):
            return generate(code, kernel_name, call_args, **options)
        launch = _launch_of(kernel_name, writing.announced, is_generated=True)
        launch.arguments = [str(argument) for argument in call_args]
        launch.buffers = {k: v for k, v in launch.buffers.items() if k in launch.arguments}
        writing.announced = []
        code.writeline(f"{_BEGIN}()")
        generate(code, kernel_name, call_args, **options)
        return _end(code, writing.program, launch)

    return probe


def _probing_extern(generate: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    def probe(node: Any, code: Any) -> None:
        if not (writing := _writing()):
            return generate(node, code)
        kernel = node.get_nodes()[0].node
        name = kernel.python_kernel_name or type(kernel).__name__
        launch = _launch_of(name, node.get_nodes(), is_generated=False)
        launch.is_kernel = not isinstance(kernel, _COMPUTE_NO_TENSOR)
        writing.announced = []
        code.writeline(f"{_BEGIN}()")
        generate(node, code)
        return _end(code, writing.program, launch)

    return probe


def _end(code: Any, program: Program, launch: Launch) -> None:
    code.writeline(f"{_END}({len(program.launches)})")
    program.launches.append(launch)


def _launch_of(name: str, scheduled: Iterable[Any], *, is_generated: bool) -> Launch:
    graph, launch = V.graph, Launch(name, is_generated, True, [], {})
    made: dict[str, list[fx.Node]] = {}
    for item in scheduled:
        reads = [read.name for read in item.read_writes.reads]
        nodes = _nodes_of(item.node, reads)
        launch.nodes += nodes
        behind = [*nodes, *(node for read in reads for node in made.get(read, ()))]
        for buffer in item.node.get_outputs():
            variable = buffer.get_name()
            made[variable] = list(dict.fromkeys(behind))
            for target in (variable, *buffer.get_mutation_names()):
                launch.outputs[target] = made[variable]
            # A buffer that is written later has the node of its last state.
            is_stable = variable not in graph.mutated_buffers and not buffer.get_mutation_names()
            if buffer.origin_node and is_stable and variable not in graph.removed_buffers:
                launch.buffers[variable] = buffer.origin_node
    launch.nodes = list(dict.fromkeys(launch.nodes))
    return launch


def _nodes_of(operation: Any, reads: Iterable[str]) -> list[fx.Node]:
    """Its `origins` also name what was still to be fused when it was lowered, and then was not."""
    origins = dict.fromkeys(operation.origins)
    # Taking one of an op's results makes nothing new, so no origin names it.
    origins |= {user: None for node in origins for user in node.users if user.target is getitem}
    stored = {getattr(V.graph.try_get_buffer(name), "origin_node", None) for name in reads}
    is_extern = isinstance(operation, ir.ExternKernel | ir.TemplateBuffer)
    made = {node for node in origins if node.target is not getitem}
    last = [node for node in sorted(made) if made.isdisjoint(_readers_of(node))]
    last = [max(last)] if is_extern and last else last
    found = dict.fromkeys(last)
    while last:
        for source in last.pop().all_input_nodes:
            is_inside = is_view(source.target) if is_extern else source not in stored
            if source in origins and source not in found and is_inside:
                found[source] = None
                last.append(source)
    return [node for node in found if node.op == "call_function"]


def _readers_of(node: fx.Node) -> list[fx.Node]:
    parts = [user for user in node.users if user.target is getitem]
    return [reader for source in (node, *parts) for reader in source.users]


def _add_code(program: Program, source: str) -> None:
    """Each kernel is defined at the top of the module as `name = async_compile.how("its code")`."""
    definitions = {}
    for statement in ast.parse(source).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=arguments)):
                texts = [item.value for item in arguments if isinstance(item, ast.Constant)]
                definitions[name] = max(map(str, texts), key=len, default="").strip()
    for text, position in _BETWEEN_PROBES.findall(source):
        launch = program.launches[int(position)]
        lines = [line.strip() for line in text.splitlines()]
        launch.call = "\n".join(line for line in lines if line and not line.startswith(_CHECKS))
        called = re.findall(r"^(\w+)(?:\.run)?\(", launch.call, re.MULTILINE)
        launch.definition = "\n\n".join(definitions[n] for n in called if definitions.get(n))


def written_inputs(program: Program) -> dict[fx.Node, int]:
    """The nodes whose values the program leaves in its inputs, with those inputs' positions."""
    graph = program.module.graph
    positions = {node: at for at, node in enumerate(graph.find_nodes(op="placeholder"))}
    copies = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    return {
        node.args[1]: positions[node.args[0]]
        for node in copies
        if node.args[0] in positions and isinstance(node.args[1], fx.Node)
    }


def writes_operand(target: Any) -> bool:
    return isinstance(target, private.OpOverload) and private.schema_of(target).is_mutable
