"""The guard stops what a test has no marker for. Mocks stand behind it, so nothing is reached."""

import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import jitviz as jv
from tests.outside import Guard


def connect(host):
    socket.socket.connect(Mock(type=socket.SOCK_STREAM), (host, 443))


def start(*command):
    subprocess.Popen.__init__(Mock(), command)


@pytest.fixture
def guarded(monkeypatch):
    """Runs an action as a test with these markers, and says whether it got past the guard."""

    def run(action, *markers):
        behind, guard = Mock(), Guard()
        guard.markers = set(markers)
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", behind)
            patch.setattr(socket.socket, "connect", behind)
            patch.setattr(subprocess.Popen, "__init__", behind)
            patch.setattr(Path, "read_text", behind)
            guard.install(patch)
            action()
        return behind.called

    return run


@pytest.mark.parametrize(
    ("action", "marker"),
    [
        (lambda: socket.getaddrinfo("models.invalid", 443), "pretrained"),
        (lambda: connect("models.invalid"), "pretrained"),
        (lambda: start("/usr/bin/chromium", "--headless"), "browser"),
        (lambda: start(Path("playwright/driver/node"), "cli.js"), "browser"),
        (lambda: start(sys.executable, "-m", "ipykernel_launcher"), "kernel"),
        (lambda: start(sys.executable, "-m", "pip", "wheel"), "package_build"),
        (lambda: Path("jitviz/views/static/views.js").read_text(), "front_end"),
    ],
)
def test_each_need_takes_its_marker(guarded, action, marker):
    with pytest.raises(pytest.fail.Exception, match=f"folder {marker}/"):
        guarded(action, "slow")
    assert guarded(action, marker)


@pytest.mark.parametrize(
    "action",
    [
        lambda: socket.getaddrinfo("localhost", 0),
        lambda: connect("127.0.0.1"),
        lambda: start(sys.executable, "-c", "import node"),
        lambda: Path("jitviz/views/page.html").read_text(),
    ],
)
def test_what_is_local_needs_no_marker(guarded, action):
    assert guarded(action)


def test_the_guard_is_on():
    with pytest.raises(pytest.fail.Exception, match="needs the built front end"):
        (Path(jv.__file__).parent / "views" / "static" / "views.js").read_text()
