"""Real debuggers and coverage tools see what they would have, and change no scope."""

import io
import json
import pdb
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import coverage
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.capture import debugged

SOURCE = Path(debugged.__file__).read_text().splitlines()
BREAKPOINT = next(at for at, text in enumerate(SOURCE, 1) if text.endswith("# breakpoint"))


@pytest.fixture(autouse=True)
def _keep_the_trace_function():
    before = sys.gettrace()
    yield
    sys.settrace(before)


def debugger(commands):
    options = {"readrc": False, "nosigint": True, "skip": ["jitviz.*", "numpy.*"]}
    return pdb.Pdb(stdin=io.StringIO("\n".join(commands) + "\n"), stdout=io.StringIO(), **options)


def stops_of(session):
    return re.findall(r"debugged\.py\((\d+)\)", session.stdout.getvalue())


@pytest.mark.parametrize("commands", ["c", "n c", "n n n c", "s s s s c", "r c", "r n n c"])
@pytest.mark.parametrize("pauses", [{0}, {1}, {2}, {6}, {7}, {1, 5}])
def test_pdb_started_inside_a_trace(commands, pauses):
    def run(program):
        calls, stops = count(), []

        def pause():
            if next(calls) in pauses:
                stops.append(session := debugger(commands.split()))
                session.set_trace(sys._getframe(1))

        return program(pause), [stops_of(session) for session in stops]

    run(debugged.observe)  # Python 3.13 may make a process's first such stop at the next line
    _, untraced_stops = run(lambda pause: debugged.program(debugged.np.ones(2), pause))
    found, stops = run(debugged.observe)
    assert found == debugged.observe()
    if "s" not in commands:  # a step would go into the stand-ins' own code
        assert stops == untraced_stops


def test_pdb_stops_at_breakpoints_and_steps_out():
    def run(program, *args):
        session = debugger([f"b {debugged.__file__}:{BREAKPOINT}", *"ccrnn", *"c" * 10])
        try:
            return session.runcall(lambda: program(*args)), stops_of(session)
        finally:
            session.clear_all_breaks()

    _, untraced_stops = run(debugged.program, debugged.np.ones(2), lambda: None)
    found, stops = run(debugged.observe)
    assert found == debugged.observe()
    assert stops == untraced_stops and len(stops) > 8


def test_pdb_in_one_of_several_like_modules():
    class Layer(nn.Module):
        def forward(self, x):
            if debugging:
                debugger(["n", "c"]).set_trace()
            x = x.sin()
            if debugging:
                debugger(["c"]).set_trace()
            return x.cos()

    def calls():
        nodes = jv.trace(model, torch.ones(2)).graph.nodes
        return [(node.scope.id, node.scope.path) for node in nodes]

    model, debugging = nn.Sequential(nn.Sequential(Layer(), Layer()), Layer()), False
    expected, debugging = calls(), True
    assert calls() == expected


@pytest.mark.parametrize("core", ["ctrace", "pytrace"])
def test_coverage_measures_the_same_lines_and_keeps_no_locals(core):
    def measure(program, *args):
        tool = coverage.Coverage(None, branch=True, config_file=False, include=debugged.__file__)
        tool.set_option("run:core", core)
        with tool.collect():
            result = program(*args)
        assert dict(tool.sys_info())["core"] == {"ctrace": "CTracer", "pytrace": "PyTracer"}[core]
        return result, set(tool.get_data().arcs(debugged.__file__))

    _, untraced = measure(debugged.program, debugged.np.ones(2), lambda: None)
    found, arcs = measure(debugged.observe)
    assert found == debugged.observe() and found[1]
    assert untraced <= arcs


class Adapter:
    """The editor's side of the Debug Adapter Protocol."""

    def __init__(self, process):
        self._process, self._numbers = process, count(1)

    def send(self, command, **arguments):
        message = {"seq": next(self._numbers), "type": "request", "command": command}
        body = json.dumps(message | {"arguments": arguments}).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._process.stdin.flush()

    def wait_for(self, *names):
        while True:
            length = int(self._process.stdout.readline().split()[-1])
            message = json.loads(self._process.stdout.read(length + 2))
            assert message.get("success", True), message
            if message.get("event", message.get("command")) in names:
                return message


@pytest.mark.slow
def test_debugpy_stops_and_steps(tmp_path):
    output, pipe, stops = tmp_path / "found.json", subprocess.PIPE, []
    steps = iter(["continue", "next", "next", "stepOut", "next", "next"])
    command = [sys.executable, "-m", "debugpy.adapter"]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as process:
        adapter = Adapter(process)
        adapter.send("initialize", adapterID="test")
        adapter.wait_for("initialize")
        adapter.send("launch", program=debugged.__file__, args=[str(output)])
        adapter.wait_for("initialized")
        source = {"path": debugged.__file__}
        adapter.send("setBreakpoints", source=source, breakpoints=[{"line": BREAKPOINT}])
        adapter.send("configurationDone")
        while (event := adapter.wait_for("stopped", "terminated"))["event"] == "stopped":
            thread = event["body"]["threadId"]
            adapter.send("stackTrace", threadId=thread)
            stops.append(adapter.wait_for("stackTrace")["body"]["stackFrames"][0]["name"])
            adapter.send(next(steps, "continue"), threadId=thread)
        adapter.send("disconnect")

    assert tuple(json.loads(output.read_text())) == debugged.observe()
    assert stops[:7] == ["scale"] * 4 + ["layer"] * 2 + ["program"]
