import pytest
import torch

import jitviz as jv
from benchmarks import models
from tests.compiled.programs import assert_well_placed


@pytest.mark.parametrize("name", ["GPT-2", "ResNet-50"])
@torch.no_grad()
def test_its_kernels_are_those_of_torch_compile(name):
    model, sample = models.load(name), models.sample(name)
    c = jv.inspect_compiled(model, sample)

    assert_well_placed(c)
    frame = c.compare(sample)
    assert frame.error.notna().all() and frame.error.max() < 1e-4
    assert torch.equal(c(sample).logits, torch.compile(model)(sample).logits)
    torch.compiler.reset()
