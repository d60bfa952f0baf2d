"""A back end written from docs/lowering.md alone. It computes in fp16 for real."""

import time

import numpy as np
import pytest

import jitviz as jv
from jitviz.lowering import Backend, Executable, Kernel, Run, Untranslatable

OPS = {"numpy.multiply": np.multiply, "numpy.sqrt": np.sqrt, "numpy.add": np.add}


class Tiny(Backend):
    name = "tiny"
    precisions = ("fp32", "fp16")

    def prepare(self, program, precision, calibration):
        ops = [node for node in program.graph.nodes if node.op not in ("input", "constant")]
        if lacking := [(node, "tiny has no such op") for node in ops if node.op not in OPS]:
            raise Untranslatable(lacking)
        return lambda keep: TinyExecutable(program, ops, precision, keep)


class TinyExecutable(Executable):
    kernels = ()

    def __init__(self, program, ops, precision, keep):
        self.graph, self.ops = program.graph, ops
        handles = map(program.handle_of, ops)
        self.kernels = [Kernel("Tiny", (h,), "fp32" if h in keep else precision) for h in handles]

    def start(self, inputs):
        return TinyRun(self, inputs)

    def run(self, inputs):
        run = self.start(inputs)
        for _ in self.kernels:
            run.step()
        return [run.arrays[value] for value in self.graph.outputs]

    def profile(self, inputs):
        run, times = self.start(inputs), []
        for _ in self.kernels:
            start = time.perf_counter()
            run.step()
            times.append((time.perf_counter() - start) * 1e6)
        return times


class TinyRun(Run):
    def __init__(self, executable, inputs):
        graph = executable.graph
        self.work = zip(executable.ops, executable.kernels, strict=True)
        self.arrays = {graph.nodes[at].outputs[0]: array for at, array in graph.arrays.items()}
        self.arrays.update(zip((node.outputs[0] for node in graph.inputs), inputs, strict=True))

    def step(self):
        node, kernel = next(self.work)
        dtype = np.float16 if kernel.precision == "fp16" else np.float32
        with np.errstate(over="ignore"):
            result = OPS[node.op](*(self.arrays.get(arg, arg) for arg in node.args), dtype=dtype)
        self.arrays[node.outputs[0]] = result
        return {node.outputs[0]: result}

    def substitute(self, value, array):
        self.arrays[value] = array


def length(x):
    return np.sqrt(x * x) + np.ones(2, np.float32)


def test_it_gets_compare_the_debugger_and_a_fit():
    x = np.array([3, 300], np.float32)
    low = jv.lower(jv.trace(length, x), Tiny(), precision="fp16")
    assert low(x).tolist() == [4, np.inf]
    frame = low.compare(x)
    assert frame.nonfinite.all() and frame.own_error.iloc[-1] == 0
    debugger = low.debug(x)
    debugger.break_on_nonfinite()
    debugger.resume()
    assert debugger.previous == (frame.handle[0],)
    fitted = low.fit_precision([x], progress=False)
    assert fitted(x).tolist() == [4, 301]
    assert fitted.kernels().precision.tolist() == ["fp32", "fp32", "fp16"]
    assert len(low.profile(x)) == 3


def test_what_it_lacks_is_listed_with_lines():
    with pytest.raises(jv.LoweringError, match=r"numpy.exp: tiny has no such op(.|\n)*np.exp\(x\)"):
        jv.lower(jv.trace(lambda x: np.exp(x), np.ones(2)), Tiny())


class RunsOnly(Executable):
    kernels = ()

    def __init__(self, whole, scale):
        self.whole, self.kernels, self.scale = whole, whole.kernels, scale

    def run(self, inputs):
        return [output * self.scale for output in self.whole.run(inputs)]


class Opaque(Tiny):
    def __init__(self, scale=1):
        self.scale = scale

    def prepare(self, program, precision, calibration):
        build = super().prepare(program, precision, calibration)
        return lambda keep: RunsOnly(build(keep), self.scale)


def test_it_may_leave_out_stepping_and_timing():
    x = np.array([3, 300], np.float32)
    low = jv.lower(jv.trace(length, x), Opaque(), precision="fp16")
    assert low(x).tolist() == [4, np.inf]
    assert low.compare(x).nonfinite.tolist() == [True] * 3
    with pytest.raises(jv.JitvizError, match="cannot run its kernels one at a time"):
        low.debug(x)
    with pytest.raises(jv.JitvizError, match="cannot time its kernels"):
        low.profile(x)


def test_without_stepping_its_results_are_still_checked():
    with pytest.raises(jv.LoweringError, match="translation is wrong"):
        jv.lower(jv.trace(length, np.array([3, 300], np.float32)), Opaque(scale=2))
