import pytest
import torch

import jitviz as jv
from benchmarks import models


@pytest.mark.parametrize("name", ["GPT-2", "ResNet-50"])
def test_a_small_file_guards_a_pretrained_model(name, tmp_path):
    model, sample, path = models.load(name), models.sample(name)[:1], tmp_path / "model.jvt"

    def one_logit_off(sample):
        result = model(sample)
        result.logits[..., 7] += 0.1
        return result

    with torch.no_grad():
        jv.testing.assert_matches(jv.trace(model, sample), path, update=True)
        print(name, path.stat().st_size)
        assert path.stat().st_size < 80_000
        # Other kernels round as another CPU would.
        with (
            torch.backends.mkldnn.flags(enabled=False),
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        ):
            jv.testing.assert_matches(jv.trace(model, sample), path)
        with pytest.raises(AssertionError, match=r"test_reference_files\.py:\d+: result\.logits"):
            jv.testing.assert_matches(jv.trace(one_logit_off, sample), path)
