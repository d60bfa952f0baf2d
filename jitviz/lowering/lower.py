"""`jv.lower`."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jitviz.capture.trace import Trace
from jitviz.errors import BackendError, JitvizWarning, LoweringError, ReplayError, UsageError
from jitviz.lowering import obstacles
from jitviz.lowering.backend import Backend, Inputs
from jitviz.lowering.backends import backend_named
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import BackendDebugInfoRecorder, Place
from jitviz.lowering.interpreted import Interpreted, InterpreterBackend
from jitviz.lowering.module import LoweredModule, Recipe
from jitviz.lowering.samples import calibration_samples, first_samples, traced_inputs
from jitviz.lowering.selection import as_targets, matching
from jitviz.lowering.source import Source
from jitviz.lowering.translation import Untranslatable
from jitviz.lowering.verification import SourceFailed, failure, verify
from jitviz.runtime.method import Method
from jitviz.runtime.module import Module
from jitviz.runtime.replay import Replay

_GIVE_A_SAMPLE = "Give it a sample to check on: jv.lower(..., calibration=[sample])."


def lower(
    source: Trace | Module | Method,
    backend: str | Backend = "onnxruntime",
    *,
    precision: str = "fp32",
    keep_fp32: Iterable[int | str] = (),
    calibration: Iterable[Any] | Mapping[str, Iterable[Any]] = (),
    providers: Any = None,
    threads: int | None = None,
) -> LoweredModule:
    """Compile a trace or module for a back end, with its weights as they are now.

    `precision` is "fp32", "fp16" or "int8". `keep_fp32` holds handles and scope globs that stay
    in full precision. `calibration` holds samples, which int8 needs; a module with several
    methods may have them by name. `providers` and `threads` are ONNX Runtime's.

    The fp32 translation is run once against the source, and refused if a kernel is wrong.
    """
    if (providers or threads) and backend != "onnxruntime":
        raise UsageError("providers and threads are options of the onnxruntime back end")
    chosen = backend if isinstance(backend, Backend) else backend_named(backend, providers, threads)
    if precision not in chosen.precisions:
        offered = ", ".join(chosen.precisions)
        raise UsageError(
            f"the {chosen.name} back end has no precision {precision!r}: it has {offered}"
        )
    traced = _traced(source)
    targets = as_targets(keep_fp32)
    recipe, sources = _number(traced, chosen, precision)
    recipe = replace(recipe, caller=(sys._getframe(1).f_code, sys._getframe(1).f_lasti))
    keep = frozenset[int]().union(*(matching(target, recipe.places) for target in targets))
    if any(item.reasons for item in sources.values()):
        raise _refusal(chosen, sources)
    examples = {name: traced_inputs(traced.traces[name]) for name in sources}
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
            methods[name] = CompiledMethod(name, item, precision, own, build, keep)
            if reason := _check(chosen, methods[name], examples[name] or next(iter(own), None)):
                unchecked[name] = reason
        except Untranslatable as error:
            refusals.append(obstacles.refusal(item.graph.name, _in_source(item, error)))
    if refusals:
        raise LoweringError("\n\n".join(map(str, refusals)))
    for name, reason in unchecked.items():
        message = f"{sources[name].graph.name} was lowered, but not checked: {reason}"
        warnings.warn(message, JitvizWarning, stacklevel=2)
    return LoweredModule(replace(recipe, unchecked=tuple(unchecked)), methods, targets)


def _check(backend: Backend, method: CompiledMethod, inputs: Inputs | None) -> str | None:
    """Raises `Untranslatable` for a wrong translation. Returns why it could not look, if so."""
    program = method.source.program
    if type(backend) is InterpreterBackend:  # it translates nothing
        return None
    if inputs is None:
        is_onnx = any(node.op.startswith("onnx.") for node in program.graph.nodes)
        if is_onnx and backend.name == "onnxruntime":  # it is its own translation
            return None
        return f"its trace holds no inputs. {_GIVE_A_SAMPLE}"
    if "fp32" not in backend.precisions:
        return f"the {backend.name} back end has no fp32 to check it in."
    try:
        is_full = method.precision == "fp32"
        build = method.build if is_full else backend.prepare(program, "fp32", ())
        verify(program, method.executable if is_full else build(frozenset()), inputs)
    except SourceFailed as error:
        return f"the source fails on the inputs at hand ({error}) {_GIVE_A_SAMPLE}"
    except BackendError as error:
        if not error.handles:
            raise
        raise failure(program, error.handles, error) from error
    except Untranslatable:
        if not _takes(method.source, inputs):
            return f"the inputs at hand do not pass its guards. {_GIVE_A_SAMPLE}"
        raise
    return None


def _takes(source: Source, inputs: Inputs) -> bool:
    try:
        if source.program.checks:
            source.check_guards(Interpreted(source.program).run(inputs))
    except (ReplayError, BackendError):
        return False
    return True


@dataclass
class _Traced:
    type_name: str
    main: str | None
    replays: dict[str, Replay]
    traces: dict[str, Trace | None]


def _traced(source: Any) -> _Traced:
    if isinstance(source, Trace):
        if source.error is not None:
            name = type(source.error).__name__
            raise LoweringError(f"this trace cannot be lowered: the traced code raised {name}")
        return _Traced(
            source.graph.name, "forward", {"forward": source._replayer()}, {"forward": source}
        )
    if isinstance(source, Method):
        return _of_methods(source.owner._type_name, source.name, {source.name: source})
    if not isinstance(source, Module):
        raise UsageError(
            f"jv.lower takes a Trace or Module, not a {type(source).__name__}. "
            "Trace it first: jv.lower(jv.trace(model, args))"
        )
    methods = dict(source.named_methods())
    if not methods:
        raise UsageError(f"{source._type_name} has no traced method to lower")
    main = next(iter(methods)) if len(methods) == 1 else None
    with suppress(UsageError):
        main = source._main_method()
    return _of_methods(source._type_name, main, methods)


def _of_methods(type_name: str, main: str | None, methods: Mapping[str, Method]) -> _Traced:
    replays: dict[str, Replay] = {name: method.get_executor() for name, method in methods.items()}
    traces = {name: method.function._trace for name, method in methods.items()}
    return _Traced(type_name, main, replays, traces)


def _number(traced: _Traced, backend: Backend, precision: str) -> tuple[Recipe, dict[str, Source]]:
    recorder = BackendDebugInfoRecorder()
    graphs = [replay.graph for replay in traced.replays.values()]
    state = {node.label for graph in graphs for node in graph.parameters if node.label}
    places: dict[int, Place] = {}
    sources = {}
    for name, replay in traced.replays.items():
        graph = replay.graph
        sources[name] = Source(graph, len(places), replay._surroundings, replay._fallback, state)
        handles = recorder.generate_debug_handles(graph)
        places |= {handle: Place(name, node) for node, handle in handles.items()}
    return Recipe(traced.type_name, traced.main, backend.name, precision, places), sources


def _refusal(backend: Backend, sources: Mapping[str, Source]) -> LoweringError:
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
    return LoweringError("\n\n".join(map(str, refusals)))


def _in_source(source: Source, error: Untranslatable) -> obstacles.Reasons:
    handle_of = source.program.handle_of
    return [(source.node_of(handle_of(node)), reason) for node, reason in error.reasons]
