"""Fails a test that reaches for the network, a browser or the front end without a marker."""

import ipaddress
import os
import re
import socket
import subprocess
from functools import wraps
from pathlib import Path

import pytest

# Each need, and the markers that allow it.
ALLOWED_BY = {
    "the network": ("pretrained", "package_build"),
    "a browser or Node": ("browser", "package_build"),
    "a kernel": ("kernel", "browser"),
    "a package build": ("package_build",),
    "the built front end": ("front_end", "browser", "kernel"),
}
_NEEDS_BY_COMMAND = {
    r"(chromium|google-chrome|firefox|xdg-open|node|npm|npx)\b": "a browser or Node",
    r"python\S* (\S+ )*-m (ipykernel|jupyterlab)": "a kernel",
    r"pip\b|python\S* -m (pip|build)\b": "a package build",
}


class Guard:
    """`markers` are those of the running test. Between tests it is None, and all is allowed."""

    markers = None

    def install(self, patch):
        for owner, name, need_of in [
            (socket, "getaddrinfo", _need_of_host),
            (socket.socket, "connect", _need_of_connection),
            (socket.socket, "connect_ex", _need_of_connection),
            (subprocess.Popen, "__init__", _need_of_command),
            (Path, "read_text", _need_of_file),
        ]:
            patch.setattr(owner, name, self._guarded(getattr(owner, name), need_of))

    def _guarded(self, function, need_of):
        @wraps(function)
        def guarded(*args, **kwargs):
            need = self.markers is not None and need_of(*args, **kwargs)
            if need and self.markers.isdisjoint(ALLOWED_BY[need]):
                # This is no `Exception`, so a library that falls back on errors cannot hide it.
                pytest.fail(f"This test needs {need}: put it in a folder {ALLOWED_BY[need][0]}/")
            return function(*args, **kwargs)

        return guarded


def _need_of_host(host, *_, **__):
    name = os.fsdecode(host or "localhost")
    try:
        address = ipaddress.ip_address(name)
        is_local = address.is_loopback or address.is_unspecified
    except ValueError:
        is_local = name in ("localhost", socket.gethostname())
    return None if is_local else "the network"


def _need_of_connection(connection, address):
    # Dask connects a datagram socket, which sends nothing, to learn this machine's address.
    is_tcp = connection.type == socket.SOCK_STREAM and isinstance(address, tuple)
    return _need_of_host(address[0]) if is_tcp else None


def _need_of_command(process, args, *_, **__):
    words = args if isinstance(args, list | tuple) else os.fsdecode(args).split()
    command = " ".join(os.path.basename(os.fsdecode(word)) for word in words)
    return next((need for sign, need in _NEEDS_BY_COMMAND.items() if re.match(sign, command)), None)


def _need_of_file(path, *_, **__):
    return "the built front end" if path.parts[-3:-1] == ("views", "static") else None
