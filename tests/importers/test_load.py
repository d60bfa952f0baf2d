"""What `jv.load` makes of trie dumps, and of files that it cannot read."""

import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save as safetensors_bytes

import jitviz as jv

LAZY = Path(__file__).parent / "lazy"
EXPECTED = json.loads((LAZY / "expected.json").read_text())["dumps"]
STEADY = (LAZY / "steady.dot").read_bytes()


@pytest.mark.parametrize("name", EXPECTED)
def test_a_trie_dump_gives_its_counts_and_is_written_back_the_same(name, tmp_path):
    cache = jv.load(LAZY / name)
    frame = cache.to_frame()
    counts = {
        "nodes": len(cache),
        "forks": (frame.parent.value_counts() > 1).sum(),
        "total_hits": frame.hit_counter.sum(),
    }
    assert isinstance(cache, jv.TrieCache)
    assert counts == {key: EXPECTED[name][key] for key in counts}
    cache.dump_to_dot_file(tmp_path / "again.dot")
    assert (tmp_path / "again.dot").read_bytes() == (LAZY / name).read_bytes()


@pytest.mark.slow
def test_a_dump_fresh_from_pytorch_opens(tmp_path):
    script = """if True:
        import torch
        from torch._lazy import config, ir_cache, mark_step, ts_backend

        ts_backend.init()
        config.set_reuse_ir(True)
        for _ in range(3):
            y = torch.ones(2).to("lazy").relu()
            mark_step()
        ir_cache.dump("trie.dot")
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert list(jv.load(tmp_path / "trie.dot").to_frame().iloc[-1][["op", "hit_counter"]]) == [
        "aten::relu",
        2,
    ]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + STEADY.replace(b"\n", b"\r\n"),
        b"// from the cluster\n" + STEADY.replace(b"\n", b";\n", 3).replace(b"{;", b"{"),
        STEADY.replace(b"[label=", b" [shape=box, label = ").rstrip(),
    ],
)
def test_a_dump_reads_the_same_however_it_was_saved(content, tmp_path):
    (tmp_path / "mon trie é.DOT").write_bytes(content)
    found = jv.load(tmp_path / "mon trie é.DOT").to_frame()
    assert found.equals(jv.load(LAZY / "steady.dot").to_frame())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("m.pt", b"version https://git-lfs.github.com/spec/v1\r\n", "Git LFS pointer"),
        ("m.onnx", b"\n<!DOCTYPE html><html>", "a web page"),
        ("m.onnx", gzip.compress(b"model"), "gzip"),
        ("m.jvt", b"hello", "not a file that jitviz reads"),
        ("m.jvt", b"\x89JV", "truncated"),
        ("m.jvt", pickle.dumps({}), "a pickle"),
        ("m.onnx", b"<\n   ir_version: 10,", "ONNX as text"),
        ("m.pt2", b"PK\x03\x04", "truncated"),
        ("m.safetensors", safetensors_bytes({"w": np.ones(2)}), "weights and no graph"),
        ("t.dot", STEADY[:-20], "truncated"),
        ("t.dot", STEADY.decode().encode("utf-16"), "UTF-16"),
        ("t.dot", b"digraph { a -> b }", "not a trie dump"),
        ("t.dot", STEADY.replace(b"2 -> 3", b"4 -> 3"), "not connected to the root"),
        ("t.dot", STEADY.replace(b"}", b"1 -> 5 }"), "needs one parent"),
    ],
)
def test_a_wrong_file_is_named(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(jv.FormatError, match=f"{name} .*{cause}"):
        jv.load(tmp_path / name, trust=True)


def test_a_checkpoint_and_a_plain_archive_are_named(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "weights.pt")
    with pytest.raises(jv.FormatError, match=r"checkpoint.*no graph"):
        jv.load(tmp_path / "weights.pt", trust=True)
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.writestr("README", "")
    with pytest.raises(jv.FormatError, match="zip archive with no model"):
        jv.load(tmp_path / "m.zip")


def test_a_file_is_known_by_its_content(tmp_path):
    jv.trace(np.sin, np.ones(2)).save(tmp_path / "misnamed.onnx")
    assert jv.load(tmp_path / "misnamed.onnx").graph.nodes[-1].op == "numpy.sin"


def test_wrong_arguments_are_named():
    with pytest.raises(jv.JitvizError, match=r"not a Linear.*jv\.trace"):
        jv.load(torch.nn.Linear(1, 1))
    with pytest.raises(jv.JitvizError, match="etdump= does not apply to a trie dump"):
        jv.load(LAZY / "steady.dot", etdump="x")
