"""Files under Windows' rules, simulated on Linux: what is open, mapped or read-only stays put."""

import errno
import gc
import io
import os
import stat
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import jitviz as jv
from jitviz import cli
from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.lowering.core.handles import stack_at
from jitviz.lowering.ort.export import files

WEIGHT = np.random.default_rng(0).normal(size=(96, 96)).astype(np.float32)
X = np.ones((2, 96), np.float32)


def layer(x):
    return np.tanh(x @ WEIGHT)  # 层


def in_use(path):
    """Whether this process has it open or mapped, also from compiled code."""
    held = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            held.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return path in held or f" {path}\n".encode() in Path("/proc/self/maps").read_bytes()


@pytest.fixture
def folder(monkeypatch, tmp_path):
    """The working folder, and that of temporary files."""
    unlink, replace = os.unlink, os.replace

    def refuse_if_held(path, dir_fd=None, may_be_read_only=False):
        parent = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        path = os.path.realpath(os.path.join(parent, path))
        if os.path.isfile(path):
            is_writable = os.stat(path).st_mode & stat.S_IWRITE
            if in_use(path) or not (is_writable or may_be_read_only):
                error = PermissionError(errno.EACCES, "Access is denied", path)
                error.winerror = 5
                raise error

    def strict_unlink(path, *, dir_fd=None):
        refuse_if_held(path, dir_fd)
        unlink(path, dir_fd=dir_fd)

    def strict_replace(source, target):
        refuse_if_held(source, may_be_read_only=True)
        refuse_if_held(target)
        replace(source, target)

    def temporary_file(**_):
        """Windows deletes one itself, once nothing has it open or mapped."""
        descriptor, path = tempfile.mkstemp()
        unlink(path)
        return open(descriptor, "w+b")

    for name in ("unlink", "remove"):
        monkeypatch.setattr(os, name, strict_unlink)
    for name in ("replace", "rename"):
        monkeypatch.setattr(os, name, strict_replace)
    monkeypatch.setattr("jitviz.lowering.ort.running.fusion.TemporaryFile", temporary_file)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def lowered():
    return jv.lower(jv.trace(layer, X))


def test_the_simulation_keeps_a_mapped_file(folder):
    WEIGHT.tofile("weights")
    mapped = np.memmap("weights", mode="r")
    with pytest.raises(PermissionError):
        os.unlink("weights")
    del mapped
    os.unlink("weights")


def test_a_lowering_leaves_no_file_behind_while_it_lives(folder):
    module = jv.lower(jv.trace(layer, X))
    assert module.compare(X).error.max() < 1e-4  # this reads the optimised model's weights
    module.profile(X)
    assert not list(folder.glob("jitviz-*"))


@pytest.mark.parametrize("name", ["m.jvt", "m.jvm", "m.onnx"])
def test_a_file_that_was_loaded_can_be_saved_over_and_deleted(name, lowered, folder, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_WEIGHTS", 0)
    saves = {"m.jvt": jv.trace(layer, X).save, "m.jvm": lowered.save, "m.onnx": lowered.to_onnx}
    gc.disable()  # a file that only the collector closes stays locked for a while
    try:
        saves[name](name)
        loaded = [jv.load(path) for path in folder.glob("m.*") if path.suffix != ".data"]
        saves[name](name)
        np.testing.assert_allclose(jv.load(name)(X), layer(X), atol=1e-5)
        for path in folder.glob("m.*"):
            path.unlink()
    finally:
        gc.enable()
    assert loaded


@pytest.mark.parametrize("held", ["m.jvm", "m.jvdebug"])
def test_no_file_of_a_pair_is_replaced_while_one_is_open(held, lowered, folder):
    for name in ("m.jvm", "m.jvdebug"):
        Path(name).write_text("old")
    with open(held, "rb"), pytest.raises(jv.FormatError, match=f"{held}.*open in some program"):
        lowered.save("m.jvm")
    assert [path.read_text() for path in folder.iterdir()] == ["old", "old"]


def test_a_read_only_file_stays_and_nothing_is_left_beside_it(folder):
    Path("m.jvt").write_text("old")
    Path("m.jvt").chmod(stat.S_IREAD)
    with pytest.raises(jv.FormatError, match="read-only"):
        jv.trace(layer, X).save("m.jvt")
    assert [path.read_text() for path in folder.iterdir()] == ["old"]


def test_powershells_log_is_read_and_a_code_page_gets_what_it_can_hold(
    lowered, folder, monkeypatch
):
    lowered.save("m.jvm")
    handle = jv.load("m.jvdebug").to_frame().index[-1]
    log = f"{jv.BackendError('it failed', [handle])}\n".replace("\n", "\r\n")
    Path("run.log").write_bytes(log.encode("utf-16"))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert cli.main(["symbolicate", "m.jvdebug", "run.log"]) == 0
    assert rb"np.tanh(x @ WEIGHT)  # \u5c42" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize("path", [r"C:\work\nets\model.py", "/work/nets/model.py"])
def test_a_line_is_named_with_either_slash(path):
    stack = Stack(Frame(SourceFile(path, "model.py", Origin.USER, []), 7, "forward"))
    for file in (path, path.replace("\\", "/"), "nets/model.py", r".\nets\model.py"):
        assert stack_at(f"{file}:7", stack) is stack
    assert stack_at("ets/model.py:7", stack) is None
