"""Running an exported file as its user will, in a default session, beside the lowered module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime

from jitviz.errors import JitvizError
from jitviz.lite import values
from jitviz.lite.engine import session_options
from jitviz.lowering.core.accuracy import distance
from jitviz.lowering.core.backend import Executable, Inputs
from jitviz.lowering.ort.export.interface import Interface
from jitviz.lowering.ort.running.executable import OrtExecutable

# Two runs that round differently are each about as far from the other as from the source. So a
# file may be off by twice the module's own error, within these bounds: past the upper one the
# module is broken, as by an overflow that the file hides.
_EXPLAINED = {"fp32": (1e-3, 0.05), "fp16": (5e-3, 0.1), "int8": (0.02, 0.5)}
_MADE_UP_LENGTH = 2
_GIVE_SAMPLES = "Give it inputs to run on: to_onnx(path, samples=[x])."
_CAUSES = {
    "fp32": "A default session rewrites the graph more than the lowered module's does.",
    "fp16": (
        "The CPU provider computes fp16 in fp32, and so hides an overflow that low(x) shows, as a "
        "device will. Find it with compare(), or mend it with fit_precision()."
    ),
    "int8": (
        "A default session may quantise more ops, and on x86 without VNNI it saturates on signed "
        "weights of 8 bits, which a model that was quantised before may hold."
    ),
}


def complaint(
    model: bytes,
    beside: Mapping[str, np.ndarray],
    interface: Interface,
    executable: OrtExecutable,
    source: Executable,
    samples: Sequence[Inputs],
) -> str | None:
    """A warning that starts after the file's name, or None if the file agrees on every sample.

    `beside` are the weights that go into a file of their own.
    """
    options, ours = onnxruntime.SessionOptions(), session_options(executable.threads)
    options.log_severity_level = ours.log_severity_level
    options.intra_op_num_threads = ours.intra_op_num_threads
    try:
        weights = list(map(values.ort_value, beside.values()))
        options.add_external_initializers(list(beside), weights)
        session = onnxruntime.InferenceSession(
            model, options, executable.providers, enable_fallback=False
        )
    except Exception as error:
        return f"does not load in a default session of ONNX Runtime: {error}"
    tried, skipped = samples or _made_up(executable), []
    for inputs in tried:
        try:
            lowered = executable.run(inputs)
        except JitvizError as error:
            skipped.append(str(error).splitlines()[0])
            continue
        try:
            found = _run(session, interface, executable, inputs)
        except Exception as error:
            return f"fails in a default session of ONNX Runtime, where low(x) runs: {error}"
        for name, position in interface.positions.items():
            pair = found[name], lowered[position]
            if fault := _departure(executable, source, inputs, position, *pair):
                return f"gives an output, {name}, that {fault}"
    if len(skipped) < len(tried):
        return None
    at_hand = "the inputs at hand" if samples else "made-up inputs"
    why = f"the module fails on {at_hand} ({skipped[0]})" if skipped else "no inputs are at hand"
    return f"loads, but its results were not checked: {why}. {_GIVE_SAMPLES}"


def _run(
    session: onnxruntime.InferenceSession,
    interface: Interface,
    executable: OrtExecutable,
    inputs: Inputs,
) -> dict[str, Any]:
    feeds = {
        entry.name: values.converted(data, port.dtype)
        for entry, port, data in zip(interface.net.inputs, executable.inputs, inputs, strict=True)
    }
    names = [item.name for item in session.get_outputs()]
    return dict(
        zip(names, values.run(session, names, feeds, values.small_outputs(session)), strict=True)
    )


def _departure(
    executable: OrtExecutable,
    source: Executable,
    inputs: Inputs,
    position: int,
    found: object,
    lowered: object,
) -> str | None:
    kinds = {kernel.precision.partition("-")[0] for kernel in executable.kernels} - {"fp32"}
    precision = "fp32" if not kinds else "fp16" if kinds == {"fp16"} else "int8"
    least, most = _EXPLAINED[precision]
    if (gap := _gap(found, lowered)) <= least:
        return None
    if executable.program.random_handles and _gap(executable.run(inputs)[position], lowered):
        return "is random, and so was not checked."
    try:
        own = _gap(lowered, source.run(inputs)[position])
    except JitvizError:
        own = 0
    if gap <= (explained := min(max(2 * own, least), most)):
        return None
    return (
        f"departs from low(x) in a default session of ONNX Runtime: it is off by "
        f"{gap:.2g}, where {precision} explains {explained:.2g}. {_CAUSES[precision]}"
    )


def _gap(found: object, wanted: object) -> float:
    """The relative L2 error of floats, and of anything else the share of elements that differ."""
    ones, others = list(_arrays(found)), list(_arrays(wanted))
    if [one.shape for one in ones] != [other.shape for other in others]:
        return np.inf
    gaps = [
        distance(one, other).error if other.dtype.kind in "fV" else float(np.mean(one != other))
        for one, other in zip(ones, others, strict=True)
        if other.size
    ]
    return max(gaps, default=0)


def _arrays(output: object) -> Iterator[np.ndarray]:
    """An ONNX model may also give sequences and maps."""
    if isinstance(output, Mapping):
        yield np.array([output[key] for key in sorted(output)])
    elif isinstance(output, list):
        for item in output:
            yield from _arrays(item)
    else:
        yield np.asarray(output)


def _made_up(executable: OrtExecutable) -> list[Inputs]:
    """A sample for a model that came with none: noise for floats, and ones for ids and masks."""
    rng, arrays = np.random.default_rng(0), []
    for node, port in zip(executable.program.graph.inputs, executable.inputs, strict=True):
        shape = node.outputs[0].type.shape
        if shape is None or not port.dtype.startswith(("float", "int", "uint", "bool")):
            return []
        lengths = [length if type(length) is int else _MADE_UP_LENGTH for length in shape]
        data = rng.normal(size=lengths) if "float" in port.dtype else np.ones(lengths)
        arrays.append(np.asarray(data, port.dtype))
    return [arrays]
