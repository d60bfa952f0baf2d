"""The inputs that a lowering is checked and calibrated on."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from jitviz.capture.sample import Args, as_call
from jitviz.dialects import dialect_of
from jitviz.errors import ReplayError, UsageError
from jitviz.lowering.core.backend import Inputs
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.program import as_numpy, copied
from jitviz.traces.trace import Trace, data_of


def as_calls(samples: object) -> Iterator[Args]:
    lone = isinstance(samples, Args | dict) or dialect_of(samples) is not None
    if lone or not isinstance(samples, Iterable):
        raise UsageError(f"expected a list of samples, not one {type(samples).__name__}: pass [x]")
    return map(as_call, samples)


def traced_inputs(trace: Trace | None) -> Inputs | None:
    """The arrays that the trace was made with, if it holds them. Their contents may be newer."""
    if trace is None or trace.state.graph is None:
        return None
    originals = data_of(trace).value_store.originals
    values = [node.outputs[0] for node in trace.graph.inputs]
    if not all(value in originals for value in values):
        return None
    arrays = [as_numpy(value, originals[value]) for value in values]
    for value, array in zip(values, arrays, strict=True):
        shape = value.type.shape
        if shape and all(type(length) is int for length in shape) and array.shape != shape:
            return None
    return arrays


def first_samples(sources: Mapping[str, FrozenMethod], calibration: object) -> dict[str, Inputs]:
    """The first sample that fits each method. Only int8 insists that they fit."""
    found: dict[str, Inputs] = {}
    for name, source in sources.items():
        given = calibration.get(name, ()) if isinstance(calibration, Mapping) else calibration
        with suppress(UsageError):
            for call in as_calls(given):
                with suppress(ReplayError):
                    found[name], _ = source.bind(call.args, call.kwargs)
                    break
    return found


def calibration_samples(
    sources: Mapping[str, FrozenMethod], calibration: object
) -> dict[str, list[Inputs]]:
    """Without names, a sample calibrates each method that it fits."""
    found: dict[str, list[Inputs]] = {name: [] for name in sources}
    if isinstance(calibration, Mapping):
        if unknown := calibration.keys() - sources.keys():
            takes = "calibration takes a list of samples, or such lists by method"
            raise UsageError(f"{takes}, and there is no method {unknown.pop()!r}")
        groups = [([name], samples) for name, samples in calibration.items()]
    else:
        groups = [(list(sources), calibration)]
    for names, samples in groups:
        for call in as_calls(samples):
            misfits = []
            for name in names:
                try:
                    inputs, _ = sources[name].bind(call.args, call.kwargs)
                    found[name].append(list(map(copied, inputs)))
                except ReplayError as error:
                    misfits.append(error)
            if len(misfits) == len(names):
                raise misfits[0]
    if lacking := [name for name, samples in found.items() if not samples]:
        which = f" for {', '.join(lacking)}" if len(sources) > 1 else ""
        raise UsageError(
            f"int8 needs calibration samples{which}, to learn the range of each activation: "
            "jv.lower(trace, precision='int8', calibration=[x1, x2, ...]). "
            "precision='int8-dynamic' needs none."
        )
    return found
