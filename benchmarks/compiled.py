"""What inspecting costs, against a cold `torch.compile`, and how many ops it places exactly.

Each compile has a process of its own and an empty cache. It takes some minutes.
"""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

import jitviz as jv
from benchmarks import models
from benchmarks.measure import report

PROGRAMS = ("GPT-2", "ResNet-50", "a training step")


def training_step() -> tuple[Callable[..., Any], tuple[torch.Tensor, ...]]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8))
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x: torch.Tensor, labels: torch.Tensor) -> float:
        loss = nn.functional.cross_entropy(model(x), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        return loss.item()

    return step, (torch.randn(32, 64), torch.randint(8, (32,)))


def cpu_seconds() -> float:
    """With those of the C++ compiler, which runs as a child process."""
    both = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in both)


def measure(name: str, how: str) -> None:
    """Print the seconds, and when inspecting the share of the ops that are placed exactly."""
    is_model = name in models.MODELS
    fn, args = (models.load(name), (models.sample(name),)) if is_model else training_step()
    start = cpu_seconds()
    with torch.set_grad_enabled(not is_model):
        if how == "compile":
            torch.compile(fn)(*args)
            print(cpu_seconds() - start)
            return
        compiled = jv.inspect_compiled(fn, args)
    seconds = cpu_seconds() - start
    computes = [node.kind == "op" and not node.is_view for node in compiled.trace.graph.nodes]
    print(seconds, (compiled.debug_info.to_frame()[computes].match == "exact").mean())


def cold(name: str, how: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        # Precompiled headers are kept in the temporary folder, whatever the cache's is.
        fresh = {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        one_core = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "OMP_NUM_THREADS": "1"}
        code = f"from benchmarks.compiled import measure; measure({name!r}, {how!r})"
        printed = subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | fresh | one_core
        )
    return [float(word) for word in printed.splitlines()[-1].split()]


def main() -> None:
    for name in PROGRAMS:
        (plain,), (seconds, exact) = cold(name, "compile"), cold(name, "inspect")
        report(f"inspect {name}, over a cold torch.compile", seconds / plain, at_most=1.5)
        report(f"ops of {name} that are placed exactly", 100 * exact, at_least=95, unit="%")


if __name__ == "__main__":
    main()
