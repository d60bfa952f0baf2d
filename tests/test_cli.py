"""The command line, in processes of its own."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import jitviz as jv
import jitviz.lite
from jitviz import cli
from tests.importers.models import Outer
from tests.importers.test_load import LAZY

SCRIPT = """\
import os, sys
from numpy import ones
from neighbour import SIZE

def layer(x):
    return x @ x

if __name__ == "__main__":
    os.chdir("..")
    y = layer(ones((SIZE, SIZE)))
    print(sys.argv[1:])
"""


@pytest.fixture
def run(tmp_path):
    def command(*words, stdin=b""):
        words = [sys.executable, "-m", "jitviz", *map(str, words)]
        done = subprocess.run(words, cwd=tmp_path, input=stdin, capture_output=True)
        return done.returncode, done.stdout.decode(), done.stderr.decode()

    return command


@pytest.fixture
def script(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text("SIZE = 2")
    path = tmp_path / "code" / "mon script.py"
    path.write_text("\ufeff" + SCRIPT, encoding="utf-8", newline="\r\n")
    return path


def test_help_and_version(run):
    assert run("--version") == (0, f"jitviz {jv.__version__}\n", "")
    status, text, _ = run("--help")
    assert status == 0
    assert all(command in text for command in ("view", "trace", "symbolicate"))


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ([], 2, "required"),
        (["draw"], 2, "invalid choice"),
        (["view", "none.jvt"], 1, "No such file"),
        (["view", "code/neighbour.py"], 1, "not a file that jitviz reads"),
        (["view", "code/neighbour.py", "-o", "code/neighbour.py"], 1, "would be lost"),
        (["view", "code/neighbour.py", "-o", "graph.SVG"], 1, "writes a .html file"),
        (["view", "cut.dot"], 1, "syntax error in line 3"),
        (["trace", "code/neighbour.py", "--n", "3"], 2, "--n 3; put the script's own after --"),
        (["trace", "none.py"], 1, "no such file"),
        (["trace", "code/neighbour.py", "-o", "none/t.jvt"], 1, "no folder"),
        (["trace", LAZY / "steady.dot"], 1, "invalid syntax"),
        (["symbolicate", "none.jvdebug", "none.log"], 1, "No such file"),
    ],
)
def test_an_error_is_one_line(run, script, tmp_path, words, status, cause):
    (tmp_path / "cut.dot").write_text('digraph G {\n0 -> 1\n1[label="aten')
    found, output, errors = run(*words)
    assert (found, output, errors.count("\n")) == (status, "", 1)
    assert cause in errors


@pytest.mark.front_end
def test_a_script_is_traced_and_its_trace_viewed(run, script, tmp_path):
    assert run("trace", script, "--stats", "--", "-o", "x")[:2] == (0, "['-o', 'x']\n")
    trace = jv.load(tmp_path / "mon script.jvt")
    row = trace.to_frame().iloc[-1]
    assert (row.op, row.scope, row.file, row.line) == ("numpy.matmul", "layer", str(script), 6)
    assert row["max"] == 2
    assert trace()["y"].tolist() == [[2, 2], [2, 2]]
    assert run("view", "mon script.jvt", "-o", "page.html") == (0, "page.html\n", "")
    assert "<title>mon script.jvt" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "text"),
    [
        ("y + ones(3)", 1, "ValueError"),
        ("sys.exit(3)", 3, "saved"),
        ("sys.exit('bye')", 1, "bye"),
        ("raise KeyboardInterrupt", 130, "saved"),
        ("raise GeneratorExit", 1, "saved"),
    ],
)
def test_a_script_that_stops_early_leaves_its_trace(run, script, tmp_path, ending, status, text):
    script.write_text(SCRIPT + f"    {ending}\n")
    found, _, errors = run("trace", script, "-o", "t.jvt")
    assert found == status
    assert text in errors
    assert "numpy.matmul" in list(jv.load(tmp_path / "t.jvt").to_frame().op)


def test_arrays_that_a_script_reads_are_its_inputs(run, script, tmp_path):
    np.savez(tmp_path / "a.npz", w=np.eye(2))
    (tmp_path / "x.csv").write_text("1,2")
    script.write_text(
        "import numpy as np\ny = np.loadtxt('x.csv', delimiter=',') @ np.load('a.npz')['w']"
    )
    assert run("trace", script, "-o", "t.jvt")[0] == 0
    trace = jv.load(tmp_path / "t.jvt")
    assert list(trace.to_frame().op) == ["input", "input", "numpy.matmul"]
    assert trace(input1=2 * np.eye(2))["y"].tolist() == [2, 4]


def test_a_script_that_fails_at_once_leaves_the_old_trace(run, script, tmp_path):
    script.write_text("import nothing_of_that_name")
    (tmp_path / "t.jvt").write_bytes(b"old")
    assert run("trace", script, "-o", "t.jvt")[0] == 1
    assert (tmp_path / "t.jvt").read_bytes() == b"old"


@pytest.mark.front_end
def test_view_asks_for_trust_and_opens_a_browser(tmp_path, capsys, monkeypatch):
    opened = []
    monkeypatch.setattr(cli.webbrowser, "open", opened.append)
    monkeypatch.setattr(cli, "mkdtemp", lambda prefix: tmp_path)
    torch.jit.script(Outer()).save(tmp_path / "m.pt")
    assert cli.main(["view", str(tmp_path / "m.pt")]) == 1
    assert "pass --trust" in capsys.readouterr().err
    for words in ([tmp_path / "m.pt", "--trust"], [LAZY / "steady.dot"]):
        assert cli.main(["view", *map(str, words)]) == 0
        assert opened.pop() == Path(capsys.readouterr().out.strip()).as_uri()


@pytest.mark.front_end
def test_a_log_is_symbolicated(run, tmp_path):
    def lookup(table, rows):
        return table[rows] * 2

    table = np.ones((3, 2), np.float32)
    jv.lower(jv.trace(lookup, (table, np.array([0])))).save(tmp_path / "m.jvm")
    with pytest.raises(jv.BackendError) as raised:
        jitviz.lite.load(tmp_path / "m.jvm")(table, np.array([7]))
    log = b"\xff starting\r\n" + str(raised.value).encode()
    (tmp_path / "run.log").write_bytes(log)

    for status, text, _ in (
        run("symbolicate", "m.jvdebug", "run.log"),
        run("symbolicate", "m.jvdebug", stdin=log),
    ):
        assert status == 0
        assert "return table[rows] * 2  <--- HERE" in text
    assert run("symbolicate", "m.jvdebug", stdin=b"all is well")[0] == 1
    assert run("view", "m.jvdebug", "-o", "page.html")[0] == 0
    assert "view the .jvdebug" in run("view", "m.jvm")[2]
