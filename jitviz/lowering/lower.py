"""`jv.lower`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jitviz.capture.sample import as_call
from jitviz.capture.trace import Trace
from jitviz.errors import LoweringError, ReplayError, UsageError
from jitviz.lowering import obstacles
from jitviz.lowering.backend import Backend, Inputs
from jitviz.lowering.backends import backend_named
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import BackendDebugInfoRecorder, Place
from jitviz.lowering.entry import as_samples
from jitviz.lowering.module import LoweredModule, Recipe
from jitviz.lowering.selection import as_targets, matching
from jitviz.lowering.source import Source
from jitviz.lowering.translation import Untranslatable
from jitviz.runtime.method import Method
from jitviz.runtime.module import Module
from jitviz.runtime.replay import Replay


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
    samples = _calibration(sources, calibration) if precision == "int8" else {}
    methods, refusals = {}, []
    for name, item in sources.items():
        try:
            build = chosen.prepare(item.program, precision, samples.get(name, ()))
        except Untranslatable as error:
            refusals.append(obstacles.refusal(item.graph.name, _in_source(item, error)))
        else:
            methods[name] = CompiledMethod(
                name, item, precision, samples.get(name, ()), build, keep
            )
    if refusals:
        raise LoweringError("\n\n".join(map(str, refusals)))
    return LoweredModule(recipe, methods, targets)


@dataclass
class _Traced:
    type_name: str
    main: str | None
    replays: dict[str, Replay]


def _traced(source: Any) -> _Traced:
    if isinstance(source, Trace):
        if source.error is not None:
            name = type(source.error).__name__
            raise LoweringError(f"this trace cannot be lowered: the traced code raised {name}")
        return _Traced(source.graph.name, "forward", {"forward": source._replayer()})
    if isinstance(source, Method):
        return _Traced(source.owner._type_name, source.name, {source.name: source.get_executor()})
    if not isinstance(source, Module):
        raise UsageError(
            f"jv.lower takes a Trace or Module, not a {type(source).__name__}. "
            "Trace it first: jv.lower(jv.trace(model, args))"
        )
    replays: dict[str, Replay] = {name: m.get_executor() for name, m in source.named_methods()}
    if not replays:
        raise UsageError(f"{source._type_name} has no traced method to lower")
    main = next(iter(replays)) if len(replays) == 1 else None
    with suppress(UsageError):
        main = source._main_method()
    return _Traced(source._type_name, main, replays)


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


def _calibration(sources: Mapping[str, Source], calibration: Any) -> dict[str, list[Inputs]]:
    """Without names, a sample calibrates each method that it fits."""
    found: dict[str, list[Inputs]] = {name: [] for name in sources}
    if isinstance(calibration, Mapping):
        if unknown := calibration.keys() - sources.keys():
            raise UsageError(
                f"calibration takes a list of samples, or such lists by method, and there is no "
                f"method {unknown.pop()!r}"
            )
        groups = [([name], samples) for name, samples in calibration.items()]
    else:
        groups = [(list(sources), calibration)]
    for names, samples in groups:
        for call in map(as_call, as_samples(samples)):
            misfits = []
            for name in names:
                try:
                    inputs = sources[name].bind(call.args, call.kwargs).numpy_inputs()
                    found[name].append([array.copy() for array in inputs])
                except ReplayError as error:
                    misfits.append(error)
            if len(misfits) == len(names):
                raise misfits[0]
    if lacking := [name for name, samples in found.items() if not samples]:
        which = f" for {', '.join(lacking)}" if len(sources) > 1 else ""
        raise UsageError(
            f"int8 needs calibration samples{which}, to learn the range of each activation: "
            "jv.lower(trace, precision='int8', calibration=[x1, x2, ...])"
        )
    return found
