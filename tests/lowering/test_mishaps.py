"""Interrupts and a full disk cost no file, and leave PyTorch and the module usable."""

import gc
import inspect
import logging
import resource
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz import lite
from jitviz.lowering.debug import file as debug_file
from jitviz.lowering.module import lowering_of
from tests.lowering import sample
from tests.lowering.models import error_of, randn

OWN_FOLDER = str(Path(jv.__file__).parent)


def interrupted(run, at):
    """Whether `run` got as far as its `at`th call of a jitviz function, and was stopped there."""
    calls = count()

    def profile(frame, event, argument):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # its finaliser loses errors
        is_own = frame.f_code.co_filename.startswith(OWN_FOLDER)
        if event == "call" and is_own and not is_generator and next(calls) == at:
            raise KeyboardInterrupt

    gc.disable()
    sys.setprofile(profile)
    try:
        run()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
        gc.enable()
    return False


@contextmanager
def disk_full_after(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_interrupted_save_leaves_the_old_pair(conv_low, tmp_path):
    low = sample.lowered()
    conv_low.save(tmp_path / "m.jvm")
    before, at = contents(tmp_path), 0
    while interrupted(lambda: low.save(tmp_path / "m.jvm"), at):
        assert contents(tmp_path) == before
        at += 1
    assert at > 50
    assert lite.load(tmp_path / "m.jvm")(*sample.arguments(3, 4))["best"] == 23
    assert (
        debug_file.read_table(tmp_path / "m.jvdebug").module_id == lowering_of(low).table.module_id
    )


@pytest.mark.slow
def test_an_interrupted_lowering_leaves_pytorch_as_it_was():
    def state():
        modes = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        flags = torch.is_grad_enabled(), torch.compiler.is_compiling()
        return modes, flags, logging.getLogger("torch").level

    net, x = torch.nn.Linear(3, 3), randn(2, 3)
    traced, expected = jv.trace(net, x), net(x)
    jv.lower(traced)
    before, at = state(), 0
    while interrupted(lambda: jv.lower(traced, precision="fp16"), at):
        assert state() == before and torch.equal(net(x), expected)
        at += 20 + at // 3
    assert at > 100
    assert error_of(jv.lower(traced)(x), expected) < 1e-6


@pytest.mark.parametrize("size", [0, 100])
def test_a_full_disk_is_named_and_costs_nothing(conv_low, tagger_low, images, tmp_path, size):
    tagger_low.save(tmp_path / "m.jvm")
    tagger_low.to_onnx(tmp_path / "m.onnx")
    before, traced = contents(tmp_path), jv.trace(np.matmul, (np.eye(2), np.eye(2)))
    for run, message in [
        (lambda: conv_low.save(tmp_path / "m.jvm"), r"cannot write .*m\.jv"),
        (lambda: conv_low.to_onnx(tmp_path / "m.onnx"), r"cannot write .*m\.onnx"),
        (lambda: conv_low.profile(images[0]), "disk is full"),
        (lambda: jv.lower(traced), "disk is full"),
    ]:
        with pytest.raises(jv.JitvizError, match=message), disk_full_after(size):
            run()
    assert contents(tmp_path) == before
    assert len(conv_low.profile(images[0])) == len(conv_low.kernels())
