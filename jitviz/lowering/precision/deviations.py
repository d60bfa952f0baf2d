"""Whether a kernel's result is wrong, or differs from the source's only by rounding or ties."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from jitviz.dialects import arrays_in, dialect_named
from jitviz.errors import JitvizError
from jitviz.ir import Array, Graph, Node, Value, map_leaves
from jitviz.lowering.core.backend import Inputs, Outputs
from jitviz.lowering.core.program import Program, as_numpy, in_library, is_portable
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Interpreter, Step

_SINGLE = 2.0**-23  # an op may have no float64 kernel, so nothing is held to less
_COARSE = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_TOLERANCE, _LONG_SUM_TOLERANCE = 1e-3, 0.05
_UNDERFLOW, _MASK = 1e-37, -1e37
_SAMPLED = 1024  # elements that give an array's typical size
_TRIALS = 6  # pairs of opposite sign, so that a value on an edge falls to both sides
# A kernel may skip a term whose weight is zero, or let it spread a NaN that it was given.
_WEIGHING = re.compile(r"convol|upsample|grid_sampler|fft")
_RANKING = re.compile(r"sort|topk|partition|kthvalue|median|mode|max|min", re.IGNORECASE)


@dataclass(eq=False)
class Deviation:
    """`indices` are the flat positions at which `found` is not `wanted`."""

    found: np.ndarray
    wanted: np.ndarray
    indices: np.ndarray | None  # None if the shapes differ
    precision: float

    def __str__(self) -> str:
        if self.indices is None:
            return f"it gives the shape {self.found.shape}, and the source {self.wanted.shape}"
        found, wanted = self.elements(self.found), self.elements(self.wanted)
        at = self.indices[np.nan_to_num(np.abs(found - wanted), nan=np.inf).argmax()]
        worst = f"it gives {self.found.flat[at]!s} where the source gives {self.wanted.flat[at]!s}"
        count = f"{len(self.indices):,} of {self.found.size:,}"
        return f"on the sample {worst}, and {count} elements are off"

    def elements(self, array: np.ndarray) -> np.ndarray:
        return array.ravel()[self.indices].astype(np.float64)


def precisions_of(graph: Graph) -> list[float]:
    """By node id, the epsilon of the coarsest float type that its values have passed through."""
    found: list[float] = []
    for node in graph.nodes:
        own = (_COARSE.get(value.type.dtype, _SINGLE) for value in node.outputs)
        found.append(max([_SINGLE, *own, *(found[maker] for maker in node.inputs)]))
    return found


def deviation_of(found: np.ndarray, wanted: np.ndarray, precision: float) -> Deviation | None:
    """Integers must be equal. Floats may be off by a part of their own and the typical size."""
    found = np.asarray(found)
    if found.size != wanted.size:
        return Deviation(found, wanted, None, precision)
    found = found.reshape(wanted.shape)
    if wanted.dtype.kind == "f":
        indices = np.flatnonzero(~_is_close(found, wanted, max(_TOLERANCE, 4 * precision)))
    else:
        indices = np.flatnonzero(found.astype(wanted.dtype, copy=False) != wanted)
    return Deviation(found, wanted, indices, precision) if len(indices) else None


def _is_close(found: np.ndarray, wanted: np.ndarray, tolerance: float) -> np.ndarray:
    sizes = np.abs(wanted, dtype=np.promote_types(wanted.dtype, np.float32))
    some = sizes.ravel()[:: sizes.size // _SAMPLED | 1]
    some = some[(some > 0) & (some < -_MASK)]
    typical = np.median(some) if len(some) else 0
    is_finite = np.isfinite(wanted)
    close = is_finite & (np.abs(found - wanted) <= tolerance * (sizes + typical) + _UNDERFLOW)
    if close.all():
        return close
    # Whether an infinity survives a sum or turns into NaN depends on the order of its terms.
    both_broken = ~is_finite & ~np.isfinite(found) & (found != -wanted)
    return close | both_broken | (wanted <= np.float32(_MASK)) & (found <= np.float32(_MASK))


def unexplained(
    program: Program, inputs: Inputs, found: dict[Value, Deviation], fused: dict[Value, list[Node]]
) -> list[Value]:
    """The values whose deviations are due neither to rounding nor to ties.

    The source runs again, and the ops in `fused` also run on operands that are off in their last
    bits. An ill-conditioned op then strays by itself as far as its kernel did.
    """
    interpreter = Interpreter(program.graph)
    watched = {node.id for nodes in fused.values() for node in nodes}
    hidden = {v for nodes in fused.values() for node in nodes[:-1] for v in node.outputs}
    hidden = {value for value in hidden if value.buffer not in interpreter.written}
    precisions = precisions_of(program.graph)
    trials: list[Arrays] = [{} for _ in range(_TRIALS)]
    wrong = []

    def examine(step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        node = step.node
        if node.id in watched:
            operands = [as_numpy(v, arrays[v]) for v in node.operands if is_portable(v)]
            results = [
                _disturbed(step, arrays | trial, evaluate, precisions[node.id], number)
                for number, trial in enumerate(trials)
            ]
            for value in found.keys() & node.outputs:
                others = [as_numpy(value, made[value]) for made in results if value in made]
                is_explained = _is_explained(found[value], node, operands, others)
                if not (is_explained or _is_more_exact(found[value], value, step, arrays)):
                    wrong.append(value)
            for trial, made in zip(trials, results, strict=True):
                trial.update({value: made[value] for value in made.keys() & hidden})
        evaluate(step, arrays)
        for value in step.frees:
            for trial in trials:
                trial.pop(value, None)

    interpreter.start(program.enter(inputs), Hooks(around=examine)).run_through(max(watched))
    return wrong


def _disturbed(step: Step, arrays: Arrays, evaluate: Evaluate, size: float, trial: int) -> Arrays:
    """The op's outputs on copies of its operands with some noise, if it takes those."""
    node, local = step.node, {}
    rng = np.random.default_rng([node.id, trial // 2])
    for value in dict.fromkeys(node.operands):
        local[value] = arrays[value]
        if is_portable(value):
            data = np.array(as_numpy(value, arrays[value]), order="C")
            if data.dtype.kind == "f":
                noise = rng.integers(-3, 4, data.shape, np.int8) * np.float32(size)
                data *= 1 + (noise if trial % 2 else -noise)
            local[value] = in_library(value, data)
        elif value in node.writes:
            return {}
        elif "complex" in value.type.dtype:
            local[value] = _with_complex_noise(value, arrays[value], rng, (-1) ** trial * size)
    with suppress(JitvizError):
        evaluate(step, local)
        return {value: local[value] for value in node.outputs if value in local}
    return {}


def _with_complex_noise(value: Value, array: Array, rng: Generator, size: float) -> Array:
    """An FFT's rounding scales with its whole result, so it can flip a small element's phase."""
    data = as_numpy(value, array)
    real, imaginary = rng.integers(-3, 4, (2, *data.shape), np.int8)
    scale = np.abs(data[np.isfinite(data)]).sum() / max(data.size, 1)
    noisy = data + (real + 1j * imaginary) * size * scale
    return in_library(value, np.array(noisy, data.dtype))


def _is_more_exact(deviation: Deviation, value: Value, step: Step, arrays: Arrays) -> bool:
    """Whether the kernel agrees with the op in float64, as when NumPy's own sum has drifted."""
    if step.node.writes or deviation.indices is None or deviation.wanted.dtype.kind != "f":
        return False

    def widened(leaf: object) -> object:
        if type(leaf) is not Value:
            return leaf
        if "float" not in leaf.type.dtype:
            return arrays[leaf]
        wide = leaf.type._replace(dtype="float64")
        return dialect_named(wide.library).from_numpy(as_numpy(leaf, arrays[leaf]), wide)

    try:
        args, kwargs = map_leaves((step.args, dict(step.kwargs)), widened)
        exact = as_numpy(value, arrays_in(step.function(*args, **kwargs))[value.index])
    except Exception:  # the op does not take float64
        return False
    return deviation_of(deviation.found, exact, deviation.precision) is None


def _is_explained(deviation: Deviation, node: Node, operands: Inputs, others: Outputs) -> bool:
    """`others` are the source's results on disturbed operands."""
    if deviation.indices is None:
        return False
    if operands and _RANKING.search(node.op) and _ranks_alike(deviation, node, operands[0]):
        return True
    found, wanted = deviation.elements(deviation.found), deviation.elements(deviation.wanted)
    strays = [deviation.elements(other) for other in others if other.size == deviation.wanted.size]
    # At the edge of overflow or of a domain, anything may come out.
    on_edge = np.any([np.isfinite(stray) != np.isfinite(wanted) for stray in strays], axis=0)
    if _WEIGHING.search(node.op) and not all(np.isfinite(array).all() for array in operands):
        on_edge = on_edge | ~np.isfinite(found) | ~np.isfinite(wanted)
    spread = np.max([np.zeros_like(wanted), *(np.abs(stray - wanted) for stray in strays)], axis=0)
    error = np.abs(found - wanted)
    if deviation.wanted.dtype.kind != "f":
        if "upsample" in node.op and "nearest" not in node.op and error.max() <= 1:
            return True  # PyTorch's own kernels round a level of a picture either way
        error = np.maximum(error, 1)  # float64 may not tell two integers apart
    else:
        error = np.maximum(error - _slack(deviation, operands), 0)
    error, spread = np.where(on_edge, 0, error), np.where(on_edge, 0, spread)
    if not np.isfinite(error).all():
        return False
    # A kernel rounds many times over, but in float32 even where its operands are coarser.
    roundings = 64 if deviation.precision == _SINGLE else 4
    return bool(error.sum() <= roundings * spread.sum())


def _slack(deviation: Deviation, operands: Inputs) -> np.ndarray:
    """What approximations lose in the tails, as `gelu` does, and what long sums lose."""
    floats = [array for array in operands if array.dtype.kind == "f"]
    sizes = (float(np.nanmax(np.abs(array), initial=0)) for array in floats or operands)
    largest = max(sizes, default=0)
    terms = max((array.size for array in floats), default=0) / deviation.wanted.size
    relative = min(terms * _SINGLE / 2, _LONG_SUM_TOLERANCE)
    return 16 * _SINGLE * min(largest, 1) + relative * np.abs(deviation.elements(deviation.wanted))


def _ranks_alike(deviation: Deviation, node: Node, ranked: np.ndarray) -> bool:
    """Whether the two only break ties differently, or differ in an order that is left open."""
    pair = [deviation.found, deviation.wanted]
    is_sorted = node.kwargs.get("sorted", (*node.args, *[1] * 5)[4])
    is_open = "partition" in node.op or ("topk" in node.op.lower() and not is_sorted)
    picks = [pair, *_picked(ranked, pair)] if pair[1].dtype.kind in "iu" else [pair]
    if is_open:
        picks = [[np.sort(first, None), np.sort(second, None)] for first, second in picks]
    return any(np.array_equal(first, second, equal_nan=True) for first, second in picks)


def _picked(ranked: np.ndarray, pair: Sequence[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """What two arrays of indices pick: along any axis, or in the last axes taken as one."""
    for axis in range(ranked.ndim):
        before, after = math.prod(ranked.shape[:axis]), math.prod(ranked.shape[axis + 1 :])
        for shape in ((before, -1, after), (before, -1, 1)):
            with suppress(IndexError, ValueError):
                table = ranked.reshape(shape)
                yield [np.take_along_axis(table, indices.reshape(shape), 1) for indices in pair]
