import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()
