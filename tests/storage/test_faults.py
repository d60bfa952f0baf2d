"""Saving and loading when the machine is against it: interrupts, a full disk, little memory."""

import resource
import subprocess
import sys
import zlib
from itertools import count

import msgspec
import numpy as np
import pytest

import jitviz as jv
from jitviz import container
from jitviz.storage import COMPRESSED
from jitviz.storage.records import MAX_NODES
from jitviz.traces.file_format import FORMAT
from tests.interrupts import interrupted


@pytest.mark.slow
def test_an_interrupt_at_any_line_of_a_save_leaves_one_whole_file(tmp_path):
    path, x = tmp_path / "t.jvt", np.ones(2)
    trace = jv.trace(np.sin, x)
    trace.save(path)
    new, found = path.read_bytes(), set()
    for step in count():
        path.write_bytes(b"old")
        if not interrupted(lambda: trace.save(path), step):
            break
        found.add(path.read_bytes())
        assert list(tmp_path.iterdir()) == [path]
    assert found == {b"old", new}
    assert trace(x).tolist() == np.sin(x).tolist()


def run_limited(limit, amount, script, folder):
    """What the script prints in a process that may have only so much more of something."""
    preamble = f"""if True:
        import numpy as np, psutil, resource, jitviz as jv, jitviz.traces.saving
        used = psutil.Process().memory_info().vms * {limit == resource.RLIMIT_AS}
        resource.setrlimit({limit}, (used + {amount},) * 2)
        try:
            {script}
        except jv.FormatError as error:
            print(error)
    """
    return subprocess.check_output([sys.executable, "-c", preamble], cwd=folder, text=True)


def test_a_disk_that_fills_in_mid_write_leaves_the_old_file(tmp_path):
    (tmp_path / "t.jvt").write_bytes(b"old")
    script = "jv.trace(np.sin, np.ones(10**5)).save('t.jvt')"
    assert "cannot write t.jvt" in run_limited(resource.RLIMIT_FSIZE, 10**5, script, tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"t.jvt": b"old"}


def with_nodes(number):
    nodes = msgspec.Raw(b"\xdd" + number.to_bytes(4) + b"\x90" * number)
    tables = [[], [], [], [], [], [["g", [], nodes, {}, {}, [], {}, None, [], {}, []]]]
    return container.pack(FORMAT, {"tables": msgspec.msgpack.encode(tables)}, COMPRESSED)


def stating(size):
    """A small file that says its tables decompress to this size."""
    entry = container._Entry
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(container, "_Entry", lambda name, own, _, sum: entry(name, own, size, sum))
        patch.setattr(container, "MAX_INFLATED_BYTES", size)
        return container.pack(FORMAT, {"tables": zlib.compress(bytes(10**7))})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "size", "cause"),
    [
        (with_nodes, 10 * MAX_NODES, "past the limit of 4,000,000 items"),
        (with_nodes, MAX_NODES, "not enough memory"),
        (stating, 2**40, "past the limit of 536,870,912"),
        (stating, 2**29, "not enough memory"),
    ],
)
def test_a_huge_file_is_refused_within_100_megabytes(make, size, cause, tmp_path):
    (tmp_path / "t.jvt").write_bytes(make(size))
    assert cause in run_limited(resource.RLIMIT_AS, 10**8, "jv.load('t.jvt')", tmp_path)
