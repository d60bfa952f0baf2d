"""Servers and exports of notebooks other than JupyterLab."""

import os
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from tests.browser.lab import ROOT
from tests.rpc.models import wait_until

CDN = Path(sys.prefix) / "cdn"  # filled by `make test`
COPIES = {
    r"/require\.js/": CDN / "requirejs/require.js",
    r"/html-manager@.*/embed-amd\.js": CDN / "html-manager/dist/embed-amd.js",
    r"/anywidget@.*/dist/index\.js": files("anywidget") / "nbextension/index.js",
}


def _options(folder):
    homes = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    homes += ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME")
    environment = os.environ | {name: str(folder / name) for name in homes}
    environment |= {"PYTHONPATH": str(ROOT), "MARIMO_SERVER_SKIP_UPDATE_CHECK": "1"}
    return {"cwd": folder, "env": environment}


def run(folder, command):
    """Run `python -m` with these words."""
    subprocess.run([sys.executable, "-m", *command.split()], check=True, **_options(folder))


@contextmanager
def serving(folder, command):
    """Like `run`, for a server that takes `--port`. Gives its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        assert server.poll() is None, "the server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    words = [sys.executable, "-m", *command.split(), f"--port={port}"]
    with subprocess.Popen(words, stdin=subprocess.DEVNULL, **_options(folder)) as server:
        try:
            wait_until(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def cut_off_internet(page, copies=None):
    """Refuse every address elsewhere, but for `copies`: patterns, and the files that they get."""

    def answer(route):
        for pattern, path in (copies or {}).items():
            if re.search(pattern, route.request.url):
                return route.fulfill(path=path, headers={"Access-Control-Allow-Origin": "*"})
        return route.abort()

    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), answer)
