"""The suite on each device, in a process of its own, since PyTorch cannot forget a device."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.devices.suite import STANDIN, SUITE

ROOT = Path(__file__).parents[2]
REAL = [kind for kind in ("cuda", "mps") if getattr(torch, kind).is_available()]


@pytest.mark.slow
@pytest.mark.parametrize("device", [STANDIN, *REAL])
def test_the_suite_passes_on(device):
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "not slow", "--device", device]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{name}" for name in SUITE)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5_000:]
