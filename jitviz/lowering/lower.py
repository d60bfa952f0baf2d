"""`jv.lower`."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress

from jitviz.dialects import LIBRARIES
from jitviz.errors import BackendError, JitvizWarning, LoweringError, ReplayError, UsageError
from jitviz.ir import Graph
from jitviz.ir.nesting import all_nodes
from jitviz.lite.engine import Providers
from jitviz.lowering.backends import backend_named
from jitviz.lowering.core import obstacles
from jitviz.lowering.core.backend import Backend, Inputs, Untranslatable
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.handles import as_targets, matching_any, numbered, with_names_as_handles
from jitviz.lowering.core.lowering import CompiledMethod, Lowering
from jitviz.lowering.dynamic.axes import Dynamic
from jitviz.lowering.dynamic.general import General, generalised
from jitviz.lowering.dynamic.probing import Prober
from jitviz.lowering.interpreter.backend import Interpreted, InterpreterBackend
from jitviz.lowering.module import LoweredModule
from jitviz.lowering.precision.samples import calibration_samples, first_samples, traced_inputs
from jitviz.lowering.precision.verification import SourceFailed, failure, verify
from jitviz.runtime.module import Method, Module, main_method_of, parts_of
from jitviz.runtime.replay import Replay
from jitviz.traces.trace import Trace, data_of

_GIVE_A_SAMPLE = "Give it a sample to check on: jv.lower(..., calibration=[sample])."


def lower(
    source: Trace | Module | Method,
    backend: str | Backend = "onnxruntime",
    *,
    dynamic: Dynamic | None = None,
    precision: str = "fp32",
    keep_fp32: Iterable[int | str] = (),
    calibration: Iterable[object] | Mapping[str, Iterable[object]] = (),
    providers: Providers | None = None,
    threads: int | None = None,
) -> LoweredModule:
    """Compile a trace or module for a back end, with its weights as they are now.

    `dynamic` names the axes that take any size, as in `{"ids": {0: "batch", 1: "length"}}`.
    `precision` is "fp32", "fp16", "int8" or "int8-dynamic". `keep_fp32` holds handles and scope
    globs that stay in full precision. `calibration` holds samples, which "int8" needs; a module
    with several methods may have them by name.
    `providers` and `threads` are ONNX Runtime's.

    The fp32 translation is run once against the source, and refused if a kernel is wrong.

    >>> jv.lower(jv.trace(np.negative, np.ones(2)))(np.array([2.0, 3.0]))
    array([-2., -3.])
    """
    if (providers or threads) and backend != "onnxruntime":
        raise UsageError("providers and threads are options of the onnxruntime back end")
    chosen = backend if isinstance(backend, Backend) else backend_named(backend, providers, threads)
    if precision not in chosen.precisions:
        fault = f"the {chosen.name} back end has no precision {precision!r}"
        raise UsageError(f"{fault}: it has {', '.join(chosen.precisions)}")
    title, main, replays, traces = _traced(source)
    _require_lowerable(replay.graph for replay in replays.values())
    targets = as_targets(keep_fp32)
    general = generalised(dynamic, replays, traces)
    replays |= {name: item.replay for name, item in general.items()}
    places = numbered({name: replay.graph for name, replay in replays.items()})
    sources = _frozen(replays, general)
    targets = with_names_as_handles(targets, places)
    keep = matching_any(targets, places)
    if any(item.reasons for item in sources.values()):
        raise _refusal(chosen, sources)
    examples = {name: traced_inputs(traces[name]) for name in sources}
    samples = {}
    if precision == "int8":
        samples = calibration_samples(sources, calibration)
    elif None in examples.values():
        examples |= first_samples(sources, calibration)
    methods, refusals, unchecked = {}, [], {}
    for name, item in sources.items():
        own = samples.get(name, ())
        try:
            build = chosen.prepare(item.program, precision, own)
            methods[name] = CompiledMethod(name, item, precision, own, build, keep, examples[name])
            example = examples[name] or next(iter(own), None)
            if reason := _check(chosen, methods[name], example, general.get(name)):
                unchecked[name] = f"{item.graph.name} was lowered, but not checked: {reason}"
        except Untranslatable as error:
            refusals.append(obstacles.refusal(item.graph.name, _in_source(item, error)))
    if refusals:
        raise LoweringError("\n\n".join(refusals))
    for message in unchecked.values():
        warnings.warn(message, JitvizWarning, stacklevel=2)
    caller = (sys._getframe(1).f_code, sys._getframe(1).f_lasti)
    facts = (title, main, chosen.name, precision, places, caller, tuple(unchecked))
    lowering = Lowering(*facts, methods, targets)
    for caveat in {method.executable.caveat for method in methods.values()} - {""}:
        warnings.warn(caveat, JitvizWarning, stacklevel=2)
    return LoweredModule(lowering)


def _check(
    backend: Backend, method: CompiledMethod, inputs: Inputs | None, general: General | None
) -> str | None:
    """Raises `Untranslatable` for a wrong translation. Returns why it could not look, if so."""
    program = method.source.program
    prober = Prober(method.source, general, inputs) if general and inputs else None
    if prober:
        prober.check_sample()
    if type(backend) is InterpreterBackend:  # it translates nothing
        return prober.check_other_sizes(None) if prober else None
    if inputs is None:
        if backend.name == "onnxruntime":
            from jitviz.lowering.ort.routes import route_of

            if any(route_of(node).is_verbatim for node in program.graph):
                return None  # it is its own translation
        return f"its trace holds no inputs. {_GIVE_A_SAMPLE}"
    if "fp32" not in backend.precisions:
        return f"the {backend.name} back end has no fp32 to check it in."
    try:
        is_full = method.precision == "fp32"
        build = method.build if is_full else backend.prepare(program, "fp32", ())
        full = method.executable if is_full else build(frozenset())
        verify(program, full, inputs)
    except SourceFailed as error:
        return f"the source fails on the inputs at hand ({error}) {_GIVE_A_SAMPLE}"
    except BackendError as error:
        if not error.handles:
            raise
        raise failure(program, error.handles, error) from error
    except Untranslatable:
        try:
            if program.checks:
                method.source.check_guards(Interpreted(program).run(inputs))
        except (ReplayError, BackendError):
            return f"the inputs at hand do not pass its guards. {_GIVE_A_SAMPLE}"
        raise
    return prober.check_other_sizes(full) if prober else None


def _traced(source: object) -> tuple[str, str | None, dict[str, Replay], dict[str, Trace | None]]:
    """The name of its type, its main method, and each method's replay and trace."""
    if isinstance(source, Trace):
        data_of(source).require_unpatched("lowered")
        if source.error is not None:
            name = type(source.error).__name__
            raise LoweringError(f"this trace cannot be lowered: the traced code raised {name}")
        replay = data_of(source).replay()
        return source.graph.name, "forward", {"forward": replay}, {"forward": source}
    main: str | None
    if isinstance(source, Method):
        module, main, methods = source.owner, source.name, {source.name: source}
    elif isinstance(source, Module):
        module, methods = source, dict(source.named_methods())
        if not methods:
            raise UsageError(f"{parts_of(source).type_name} has no traced method to lower")
        main = next(iter(methods)) if len(methods) == 1 else None
        with suppress(UsageError):
            main = main_method_of(source)
    else:
        mend = "Trace it first: jv.lower(jv.trace(model, args))"
        raise UsageError(f"jv.lower takes a Trace or Module, not a {type(source).__name__}. {mend}")
    replays: dict[str, Replay] = {name: method.get_executor() for name, method in methods.items()}
    traces = {name: method.function.trace for name, method in methods.items()}
    return parts_of(module).type_name, main, replays, traces


def _require_lowerable(graphs: Iterable[Graph]) -> None:
    for graph in graphs:
        names = {value.type.library for node in graph.nodes for value in node.outputs}
        for name in sorted(names - {key for key, item in LIBRARIES.items() if item.is_lowerable}):
            raise LoweringError(f"{graph.name} cannot be lowered: no back end takes {name} arrays")


def _frozen(
    replays: Mapping[str, Replay], general: Mapping[str, General]
) -> dict[str, FrozenMethod]:
    graphs = [replay.graph for replay in replays.values()]
    state = obstacles.state_names(graphs)
    sources, first = {}, 0
    for name, replay in replays.items():
        limits = general[name].limits if name in general else None
        sources[name] = FrozenMethod(replay.convention, first, state, limits)
        first += len(all_nodes(replay.graph))
    return sources


def _refusal(backend: Backend, sources: Mapping[str, FrozenMethod]) -> LoweringError:
    """Ask the back end what it lacks too, so that one round of mending is enough."""
    refusals = []
    for item in sources.values():
        reasons = list(item.reasons)
        with suppress(Exception):  # an obstacle may well break the back end in other ways
            try:
                backend.prepare(item.program, backend.precisions[0], ())
            except Untranslatable as error:
                reasons += _in_source(item, error)
        if reasons:
            refusals.append(obstacles.refusal(item.graph.name, reasons))
    return LoweringError("\n\n".join(refusals))


def _in_source(source: FrozenMethod, error: Untranslatable) -> obstacles.Reasons:
    handle_of = source.program.handle_of
    return [(source.node_of(handle_of(node)), reason) for node, reason in error.reasons]
