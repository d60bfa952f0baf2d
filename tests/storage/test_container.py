import errno
import os

import pytest

from jitviz import FormatError, container
from jitviz.container import Format

FORM = Format("jvt", 2, "trace")
PARTS = {"text": b"abc" * 100, "raw": bytes(range(70)), "empty": b"", "é": b"1"}
DATA = container.pack(FORM, PARTS, compress=["text"])


def test_parts_come_back_from_a_file_and_from_bytes(tmp_path):
    container.write(tmp_path / "a b é.JVT", FORM, PARTS, compress=["text"])
    for found in (container.read(tmp_path / "a b é.JVT", FORM), container.unpack(DATA, FORM)):
        assert {name: bytes(part) for name, part in found.parts.items()} == PARTS
        assert found.version == 2


def test_every_cut_is_called_truncated():
    for length in range(1, len(DATA)):
        with pytest.raises(FormatError, match="truncated"):
            container.unpack(DATA[:length], FORM)


def test_every_flipped_bit_is_refused():
    for bit in range(len(DATA) * 8):
        data = bytearray(DATA)
        data[bit // 8] ^= 1 << bit % 8
        with pytest.raises(FormatError):
            container.unpack(data, FORM)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>", "is not a jitviz trace"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (DATA.replace(b"\r\n", b"\n"), "copied as text"),
        (DATA + b"more", "damaged"),
        (container.pack(Format("jvt", 3, "trace"), {}), "newer jitviz"),
        (container.pack(Format("jvm", 1, "lowered module"), {}), "is a jitviz lowered module"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "t.jvt").write_bytes(content)
    with pytest.raises(FormatError, match=f"t.jvt .*{cause}"):
        container.read(tmp_path / "t.jvt", FORM)


def test_a_missing_file_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="cannot read") as raised:
        container.read(tmp_path / "none.jvt", FORM)
    assert isinstance(raised.value, FormatError)
    with pytest.raises(FormatError, match="cannot write"):
        container.write(tmp_path / "none" / "t.jvt", FORM, PARTS)
    with pytest.raises(FormatError, match="directory"):
        container.write(tmp_path, FORM, PARTS)


def test_limits_hold_for_writing_and_reading(monkeypatch):
    small = FORM._replace(max_bytes=100)
    for attempt in (lambda: container.pack(small, PARTS), lambda: container.unpack(DATA, small)):
        with pytest.raises(FormatError, match="past the limit of 100"):
            attempt()
    monkeypatch.setattr(container, "MAX_INFLATED_BYTES", 299)
    with pytest.raises(FormatError, match="decompresses to 300 bytes"):
        container.unpack(DATA, FORM)


def test_a_part_that_understates_its_size_is_refused(monkeypatch):
    entry = container._Entry
    with monkeypatch.context() as patch:
        patch.setattr(container, "_Entry", lambda name, size, _, sum: entry(name, size, 10, sum))
        data = container.pack(FORM, {"zeros": bytes(10**7)}, compress=["zeros"])
    with pytest.raises(FormatError, match="not of the size that it states"):
        container.unpack(data, FORM)


@pytest.mark.parametrize("step", ["fsync", "replace"])
@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch, step, fault):
    def fail(*args):
        raise fault

    (tmp_path / "t.jvt").write_bytes(b"old")
    monkeypatch.setattr(os, step, fail)
    with pytest.raises(type(fault)):
        container.write(tmp_path / "t.jvt", FORM, PARTS)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"t.jvt": b"old"}


def test_replacing_keeps_links_and_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    container.write_atomically(link, "né")
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == ("né".encode(), 0o640)
