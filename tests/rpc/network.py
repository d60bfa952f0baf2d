"""Hosts on a private switch, each a network namespace, and a Dask cluster with TLS across them.

This process is the client's host. It must be in a namespace of its own: see test_network.py.
"""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import distributed

from tests.rpc.models import wait_until

ADDRESSES = {
    "client": "10.9.0.1",
    "scheduler": "10.9.0.2",
    "worker1": "10.9.0.3",
    "worker2": "10.9.0.4",
}
SCHEDULER = f"tls://{ADDRESSES['scheduler']}:8786"


def ip(words, enter=()):
    subprocess.run([*enter, "ip", *words.split()], check=True)


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is no new namespace"
        self.folder = folder
        self.security = distributed.Security.temporary()
        (folder / "cert.pem").write_text(self.security.tls_client_cert)
        (folder / "key.pem").write_text(self.security.tls_client_key)
        self._enter = {"client": ()}
        ip("link add switch type bridge")
        ip("link set switch up")
        for host in ADDRESSES:
            self._plug_in(host)

    def _plug_in(self, host):
        pid = os.getpid()
        if host != "client":
            pid = self._spawn(["unshare", "--net", "cat"], stdin=subprocess.PIPE).pid
            wait_until(
                lambda: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net")
            )
            self._enter[host] = ("nsenter", f"--net=/proc/{pid}/ns/net")
        ip(f"link add {host} type veth peer name eth0 netns {pid}")
        ip(f"link set {host} master switch up")
        for words in (
            f"addr add {ADDRESSES[host]}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            ip(words, self._enter[host])

    def _spawn(self, command, **options):
        process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process

    def start(self, host):
        """Start the host's part of the cluster, by Dask's own command."""
        role = ["worker", SCHEDULER, "--nthreads", "1", "--no-nanny"]
        command = [
            *(*self._enter[host], sys.executable, "-m", "dask"),
            *(["scheduler"] if host == "scheduler" else role),
            *("--host", ADDRESSES[host], "--protocol", "tls", "--no-dashboard"),
            *("--tls-ca-file", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"),
        ]
        with (self.folder / f"{host}.log").open("a") as log:
            return self._spawn(command, cwd=self.folder, stderr=log)

    def connections_of(self, host):
        command = [*self._enter[host], "ss", "-Htn", "state", "established"]
        return subprocess.check_output(command, text=True)

    @contextmanager
    def cut_off(self, host):
        """The switch drops the host's packets, and neither end is told."""
        ip(f"link set {host} nomaster")
        try:
            yield
        finally:
            ip(f"link set {host} master switch")
