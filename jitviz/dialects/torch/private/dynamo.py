"""Dynamo's private names: compiling apart from the user's caches, and hearing of each graph."""

import copy
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
from torch import fx
from torch._dynamo import convert_frame, eval_frame, exc, output_graph, pgo
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from jitviz.dialects.torch import private
from jitviz.dialects.torch.compiled import (
    ACTIVE,
    Build,
    Call,
    DynamoGraph,
    Failure,
    Hook,
    Place,
    Refused,
)
from jitviz.ir import Origin
from jitviz.ir.files import origin_of

# A key in a node's `meta["custom"]`, which passes to all that is made from the node.
CALL_TAG = "jitviz_call"
_FRAME = re.compile(r'^\s*File "(.*)", line (\d+), in ', re.MULTILINE)
_frames = torch._C._dynamo.eval_frame


def new_build() -> Build:
    """It starts from the sizes that Dynamo has seen change, as the user's next compile would."""
    region = next(eval_frame._next_isolate_recompiles_id)
    return Build(region=region, shapes_seen=copy.deepcopy(pgo.get_code_state()))


@contextmanager
def compiling_into(build: Build) -> Iterator[None]:
    """With the hooks in place, all that this thread compiles or looks up is `build`'s own."""
    region, shapes, outer = (
        _frames.get_eval_frame_isolate_recompiles_id(),
        pgo._CODE_STATE,
        ACTIVE.build,
    )
    shapes_seen: Any = build.shapes_seen if build.may_compile else copy.deepcopy(build.shapes_seen)
    try:
        ACTIVE.build, pgo._CODE_STATE = build, shapes_seen
        yield
    finally:
        ACTIVE.build, pgo._CODE_STATE = outer, shapes
        _frames.set_eval_frame_isolate_recompiles_id(region)


def hooks() -> list[Hook]:
    return [
        (eval_frame, "set_eval_frame_isolate_recompiles_id", _in_own_region),
        (eval_frame, "_callback_from_stance", _with_own_callback),
        (convert_frame, "put_code_state", _unsaved),
        (output_graph.OutputGraph, "call_user_compiler", _noting_graph),
        (*private.graph_break_reporter(), _noting_break),
    ]


def _in_own_region(choose: Callable[[int], int]) -> Callable[[int], int]:
    return lambda region: choose(ACTIVE.build.region if ACTIVE.build else region)


def _with_own_callback(from_stance: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A region also takes the user's graphs that have its back end. A `partial` counts as none."""

    def choose(callback: Any) -> Any:
        build = ACTIVE.build
        if build is None or not callable(callback):
            return from_stance(callback)
        if eval_frame._stance.stance == "force_eager":  # as in a trace
            return None
        if id(callback) not in build.callbacks:
            is_default = eval_frame._stance.stance == "default"  # the others put compiling off
            own = partial(from_stance(callback) if is_default else callback)
            build.callbacks[id(callback)] = build.callbacks[id(own)] = own, callback
        return build.callbacks[id(callback)][0]

    return choose


def _unsaved(save: Callable[[], None]) -> Callable[[], None]:
    return lambda: None if ACTIVE.build else save()


def _noting_graph(compile_graph: Callable[..., Any]) -> Callable[..., Any]:
    def note(output: Any, module: fx.GraphModule, inputs: Any) -> Any:
        build = ACTIVE.build
        if build is None:
            return compile_graph(output, module, inputs)
        if not build.may_compile:
            raise Refused
        first = len(build.calls)
        graph = _tagged(build, module, _name_of(output.compiler_fn))
        outer, build.compiling = build.compiling, graph
        try:
            compiled = compile_graph(output, module, inputs)
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            start = next((call.places for call in build.calls[first:] if call.places), ())
            build.failures.append(failure_of(error, start))
            raise
        finally:
            build.compiling = outer

        def run(*args: Any) -> Any:
            listener = ACTIVE.listener
            return listener.call_graph(graph, compiled, args) if listener else compiled(*args)

        return run

    return note


def _tagged(build: Build, module: fx.GraphModule, backend: str) -> DynamoGraph:
    code = module.graph.python_code("self").src.strip()
    identity = code, *map(_facts_of, module.graph.nodes)
    _tag(build, module)
    copied = copy.deepcopy(module.graph)
    for node in copied.nodes:
        node.meta = {"custom": node.meta.get("custom", {})}
    outputs = [call_of(build, node.meta) if node else None for node in copied.output_node().args[0]]  # type: ignore[union-attr]
    return DynamoGraph(module, copied, backend, code, identity, outputs=outputs)


def _facts_of(node: fx.Node) -> object:
    """What a graph's code does not tell: a call's line, and the type of an input."""
    if node.op != "placeholder":
        return _places_of(node)[:1]
    item = node.meta.get("example_value")
    if not isinstance(item, torch.Tensor) or item.is_nested or item.layout is not torch.strided:
        return None
    return str((item.dtype, item.device, item.shape, item.stride()))


def _tag(build: Build, module: fx.GraphModule, shared: int | None = None) -> None:
    """A checkpoint has calls inside. A custom function is one call, with its backward graph."""
    for node in module.graph.nodes:
        if not node.op.startswith("call_"):
            continue
        index = len(build.calls) if shared is None else shared
        if shared is None:
            build.calls.append(Call(_places_of(node)))
        node.meta["custom"] = node.meta.get("custom", {}) | {CALL_TAG: index}
        is_custom = node.target is torch.ops.higher_order.autograd_function_apply
        for source in node.all_input_nodes:
            inner = attrgetter(source.target)(module) if source.op == "get_attr" else None
            if isinstance(inner, fx.GraphModule):
                _tag(build, inner, index if is_custom else shared)


def _places_of(node: fx.Node) -> tuple[Place, ...]:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    return tuple((file, int(line)) for file, line in reversed(frames))


def call_of(build: Build, meta: dict[str, Any]) -> Call | None:
    index = (meta.get("custom") or {}).get(CALL_TAG)
    return None if index is None else build.calls[index]


def _noting_break(log_break: Callable[..., Any]) -> Callable[..., Any]:
    def note(*args: Any, **kwargs: Any) -> Any:
        if build := ACTIVE.build:
            call = inspect.signature(log_break).bind(*args, **kwargs).arguments
            file, line, function, reason = private.graph_break_of(call)
            traced = getattr(call.get("exc"), "real_stack", None) or ()
            frames = [*traceback.extract_stack(), *traced]
            places = [(frame.filename, frame.lineno or 0) for frame in reversed(frames)]
            # Dynamo meets a break again when it starts a function over, and in each caller.
            build.breaks.setdefault((file, line), (function, reason.strip(), places))
        return log_break(*args, **kwargs)

    return wraps(log_break)(note)


def is_compile_error(error: BaseException) -> bool:
    """Whether the compiler raised this, and not the code that it compiled."""
    return isinstance(error, exc.TorchDynamoException)


def failure_of(error: Exception, otherwise: tuple[Place, ...] = ()) -> Failure:
    """The innermost cause, and the lines of the node that the compiler was working on."""
    places: tuple[Place, ...] = ()
    while True:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_code.co_name == "run_node" and isinstance(frame.f_locals.get("n"), fx.Node):
                places = _places_of(frame.f_locals["n"]) or places
        stack = getattr(error, "real_stack", None) or ()
        places = places or tuple((at.filename, at.lineno or 0) for at in reversed(stack))
        inner = getattr(error, "inner_exception", None)
        if not isinstance(inner, Exception):
            return Failure(error, places or otherwise, bool(places))
        error = inner


def is_compiled(fn: Any) -> bool:
    """Whether a call of it goes into what `torch.compile` gave."""
    while isinstance(fn, partial):
        fn = fn.func
    if isinstance(fn, torch.nn.Module):
        is_wrapped = isinstance(fn, eval_frame.OptimizedModule)
        return is_wrapped or fn._compiled_call_impl is not None or is_compiled(fn.forward)
    # Another decorator may stand over it, such as `torch.no_grad`.
    function = getattr(fn, "__func__", fn)
    if type(function) is FunctionType:
        function = inspect.unwrap(function, stop=_is_wrapper)
    return _is_wrapper(function)


def _is_wrapper(fn: Any) -> bool:
    return type(fn) is FunctionType and private.is_compile_wrapper(fn.__code__)


def uncompiled(fn: Any) -> Any:
    """The module inside a compiled one, so that scopes have the user's own paths."""
    return fn._orig_mod if isinstance(fn, eval_frame.OptimizedModule) else fn


def with_own_code(fn: Any) -> Any:
    """Dynamo keeps its graphs on code objects, so those of a copy leave no mark on the original."""
    if _is_wrapper(fn):
        variables = inspect.getclosurevars(fn).nonlocals
        inner = with_own_code(variables["fn"])
        return fn if inner is variables["fn"] else variables["self"](inner)
    if type(fn) is not FunctionType or origin_of(fn.__code__.co_filename) is Origin.FRAMEWORK:
        return fn
    code = fn.__code__.replace()
    twin = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    twin.__kwdefaults__, twin.__dict__ = fn.__kwdefaults__, fn.__dict__.copy()
    return twin


def rehearse(graph: DynamoGraph, args: Sequence[Any], mode: Any) -> Iterator[tuple[Call, Any]]:
    """Run a graph as eager PyTorch would, on tensors without data, so that `mode` sees its ops.

    Returns each call with its result, or with the error for want of data.
    """
    build, results = ACTIVE.build, []
    assert build is not None

    fakes = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True)

    def faked(item: Any) -> Any:
        is_real = isinstance(item, torch.Tensor) and not is_fake(item)
        return fakes.from_tensor(item) if is_real else item

    class NoRealTensors(private.TorchDispatchMode):
        """The fake mode would really run an op on small tensors that a graph holds by itself."""

        supports_higher_order_operators = True

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if op is not torch.ops.aten.lift_fresh.default:
                args, kwargs = fx.node.map_aggregate((args, kwargs), faked)
            return op(*args, **kwargs or {})

    class Rehearsal(fx.Interpreter):
        def run_node(self, n: fx.Node) -> Any:
            try:
                result = super().run_node(n)
                result = faked(result) if n.op == "get_attr" else result
            except Exception as error:  # go on, so that each context that was entered is left
                result = error
            if build and (call := call_of(build, n.meta)):
                results.append((call, result))
            return result

    with (
        private.modes_disabled(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
        fx_traceback.preserve_node_meta(),
    ):
        inputs = []
        for item in args:
            try:
                inputs.append(faked(item))
            except RuntimeError:  # the calls that read it then fail
                inputs.append(None)
        with fakes, NoRealTensors(), mode:
            Rehearsal(graph.module, graph=graph.graph).run(*inputs)
    return iter(results)


def rehearsed_call() -> Call | None:
    """The innermost call that a rehearsal is in."""
    return call_of(ACTIVE.build, fx_traceback.get_current_meta()) if ACTIVE.build else None


def _name_of(compiler: Any) -> str:
    backend = eval_frame.innermost_backend(compiler)
    return str(getattr(backend, "compiler_name", None) or getattr(backend, "__name__", "backend"))
