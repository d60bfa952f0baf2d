"""Each function that inspecting replaces is there, is called, and is put back."""

import functools
import subprocess
import sys

import pytest
import torch

import jitviz as jv
from jitviz.lowering.torch_compile.subject import hooks
from tests.compiled.programs import broken, randn

HOOKS = [(owner, name) for owner, name, _ in hooks()]
# test_triton.py has the first. The others serve GPUs' templates and users' own Triton kernels.
NOT_ON_A_CPU = {"TritonScheduling", "BaseScheduling", "FusedExternTritonKernelSchedulerNode"}


@pytest.fixture(scope="module")
def called():
    found = set()

    def spy(owner, name):
        original = vars(owner)[name]

        @functools.wraps(original)
        def note(*args, **kwargs):
            found.add((owner, name))
            return original(*args, **kwargs)

        return note

    with pytest.MonkeyPatch.context() as patch:
        spies = {hook: spy(*hook) for hook in HOOKS}
        for (owner, name), note in spies.items():
            patch.setattr(owner, name, note)
        args = randn(3, 4), randn(4, 4, seed=1)
        jv.inspect_compiled(lambda x, weight: broken(x.clone() @ weight, weight), args)
        torch.compile(lambda x: -x, backend="eager")(args[0])
        assert all(vars(owner)[name] is note for (owner, name), note in spies.items())
    return found


@pytest.mark.parametrize("hook", HOOKS, ids=lambda hook: f"{hook[0].__name__}.{hook[1]}")
def test_a_compile_goes_through(hook, called):
    assert (hook in called) != (hook[0].__name__ in NOT_ON_A_CPU)


def test_a_release_that_lacks_one_is_refused_in_a_line(monkeypatch):
    monkeypatch.delattr(*HOOKS[0])
    with pytest.raises(jv.JitvizError, match=rf"^jv.inspect_compiled needs .*{HOOKS[0][1]}.*$"):
        jv.inspect_compiled(torch.sin, torch.ones(2))


def test_they_are_looked_up_only_when_it_is_called():
    code = "import sys, jitviz; jitviz.inspect_compiled; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
