"""Inductor's real Triton code generator, aimed at the CPU. Its kernels are generated, not run."""

from types import SimpleNamespace

import torch
from torch._inductor import async_compile, scheduler
from torch._inductor.codegen import triton, wrapper

import jitviz as jv
from tests.compiled.programs import ops_of, randn


def normalised(x, weight):
    hidden = (x.sin() * 2) @ weight
    return (hidden - hidden.amax(dim=-1, keepdim=True)).exp()


def test_triton_kernels_map_as_cpp_ones_do(monkeypatch):
    launched = []

    def load(self, name, source, **options):
        return SimpleNamespace(run=lambda *args, **kwargs: launched.append(name))

    monkeypatch.setattr(async_compile.AsyncCompile, "triton", load)
    monkeypatch.setattr(
        scheduler.Scheduler, "create_backend", lambda self, _: triton.TritonScheduling(self)
    )
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "none")
    monkeypatch.setattr(wrapper.PythonWrapperCodegen, "write_triton_header_once", lambda self: None)

    c = jv.inspect_compiled(
        normalised, (randn(4, 8), randn(8, 8)), options={"cpu_backend": "triton"}
    )

    kernels = c.kernels()
    assert [ops_of(c, handles) for handles in kernels.handles] == [
        ["sin", "mul"],
        ["mm"],
        ["amax", "sub", "exp"],
    ]
    assert kernels.kernel[::2].tolist() == launched
    assert all("@triton.jit" in code and ".run(" in code for code in kernels.code[::2])
