"""Lowered modules that tests share, since each export takes a second or so."""

import pytest
import torch

import jitviz as jv
from tests.lowering.models import ConvNet, Overflowing, Tagger, randn, seeded


@pytest.fixture(scope="session")
def conv_net():
    return seeded(ConvNet)


@pytest.fixture(scope="session")
def images():
    return [randn(2, 3, 8, 8, seed=seed) for seed in range(4)]


@pytest.fixture(scope="session")
def conv_trace(conv_net, images):
    return jv.trace(conv_net, images[0])


@pytest.fixture(scope="session")
def conv_low(conv_trace):
    return jv.lower(conv_trace)


@pytest.fixture(scope="session")
def conv_int8(conv_trace, images):
    return jv.lower(conv_trace, precision="int8", calibration=images)


@pytest.fixture(scope="session")
def overflowing():
    return seeded(Overflowing)


@pytest.fixture(scope="session", params=["onnxruntime", "interpreter"])
def overflowing_fp16(request, overflowing):
    return jv.lower(jv.trace(overflowing, randn(3, 8)), request.param, precision="fp16")


@pytest.fixture(scope="session")
def tagger():
    return seeded(Tagger)


@pytest.fixture(scope="session")
def ids():
    return torch.tensor([[1, 2, 3], [7, 8, 99]])


@pytest.fixture(scope="session")
def tagger_low(tagger, ids):
    return jv.lower(jv.trace_module(tagger, {"forward": jv.Args(ids, scale=2.0), "embed": ids}))
