"""The inputs that a lowering is checked and calibrated on."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jitviz.capture.sample import as_call
from jitviz.capture.trace import Trace
from jitviz.errors import ReplayError, UsageError
from jitviz.lowering.backend import Inputs
from jitviz.lowering.entry import as_samples
from jitviz.lowering.program import as_numpy
from jitviz.lowering.source import Source


def traced_inputs(trace: Trace | None) -> Inputs | None:
    """As they are now: an input that has changed since is as good a sample."""
    if trace is None or trace.state.graph is None:
        return None
    originals = trace._record.recall.originals
    values = [node.outputs[0] for node in trace.graph.inputs]
    if not all(value in originals for value in values):
        return None
    arrays = [as_numpy(value, originals[value]) for value in values]
    for value, array in zip(values, arrays, strict=True):
        shape = value.type.shape
        if shape and all(type(length) is int for length in shape) and array.shape != shape:
            return None
    return arrays


def first_samples(sources: Mapping[str, Source], calibration: Any) -> dict[str, Inputs]:
    """The first sample that fits each method. Only int8 insists that they fit."""
    found: dict[str, Inputs] = {}
    for name, source in sources.items():
        given = calibration.get(name, ()) if isinstance(calibration, Mapping) else calibration
        with suppress(UsageError):
            for call in map(as_call, as_samples(given)):
                with suppress(ReplayError):
                    found[name] = source.bind(call.args, call.kwargs).numpy_inputs()
                    break
    return found


def calibration_samples(sources: Mapping[str, Source], calibration: Any) -> dict[str, list[Inputs]]:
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
