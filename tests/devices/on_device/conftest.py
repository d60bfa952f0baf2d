"""These tests are collected only with `--device`, which is then PyTorch's default device."""

import pytest
import torch


@pytest.fixture
def device():
    return torch.empty(0).device


@pytest.fixture
def module(device):
    """`torch.cuda` or its like."""
    return torch.get_device_module(device)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
