"""Answers the extension in a kernel. The kernel sends nothing unasked.

Requests that only look come on the control channel, whose thread is free while a cell runs.
Those that may run ops come on the shell channel, and so wait their turn. Comms on a subshell
would be answered mid-cell too, but each of their messages fires IPython's `post_execute`, on
which matplotlib closes the running cell's figures.
"""

import linecache
import sys
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import comm
import msgspec

from jitviz.errors import JitvizError, UsageError
from jitviz.views import pump
from jitviz.views.feed import Data
from jitviz.views.lab import PROTOCOL, REPLY, REQUEST, reruns

_MARKER = "jitviz"


@cache
def serve() -> None:
    """Start answering, if this process is a kernel."""
    kernel_class = sys.modules["ipykernel.kernelbase"].Kernel
    if not kernel_class.initialized():
        return
    kernel = kernel_class.instance()
    kernel.control_handlers[REQUEST] = partial(_handle, kernel, _looking)
    kernel.shell_handlers[REQUEST] = partial(_handle, kernel, _acting)
    reruns.follow_cells(kernel.shell)
    # A comm that is never opened. The extension sees it in `comm_info`, and only then asks.
    marker = comm.create_comm(target_name=_MARKER, primary=False)
    comm.get_comm_manager().register_comm(marker)


@cache
def _tabs() -> Any:
    from IPython import get_ipython

    from jitviz.views.lab.tabs import Tabs

    tabs = Tabs()
    shell: Any = get_ipython()
    shell.events.register("pre_run_cell", lambda _info: tabs.drop_unread())
    return tabs


def _looking() -> dict[str, Callable[..., Any]]:
    from jitviz.views.lab.listing import listing
    from jitviz.views.lab.outputs import changed_outputs, running_outputs

    return {
        "list": listing,
        "read": _tabs().read,
        "close": _tabs().close,
        "outputs": changed_outputs,
        "running": running_outputs,
        "source": _source,
        "cancel": _cancel,
    }


def _acting() -> dict[str, Callable[..., Any]]:
    return {"ask": _tabs().ask, "select": _tabs().select}


def _cancel(cluster: str) -> int:
    """It runs no op, and has to reach the very cell that waits for the calls."""
    from jitviz.rpc.nodes import CLUSTERS

    return CLUSTERS[cluster].cancel()


def _source(path: str) -> str:
    """A cell's text as it ran, or a Python file that the server does not serve."""
    lines = linecache.getlines(path) if path.endswith(".py") or path in linecache.cache else []
    return "".join(lines).encode(errors="replace").decode()


async def _handle(
    kernel: Any,
    handlers: Callable[[], dict[str, Callable[..., Any]]],
    stream: Any,
    ident: Any,
    message: Data,
) -> None:
    request, started = message["content"], time.thread_time()
    reply: Data = {"status": "ok"}
    buffers = []
    try:
        if request.get("protocol") != PROTOCOL:
            raise UsageError(
                "This kernel and JupyterLab have different versions of jitviz: "
                "install the same in both."
            )
        buffers.append(msgspec.json.encode(handlers()[request["name"]](**request["args"])))
    except (Exception, KeyboardInterrupt) as error:
        text = str(error) if isinstance(error, JitvizError) else repr(error)
        reply = {"status": "error", "evalue": text}
    # The answer held the interpreter lock, so a costly one buys the cell a longer rest.
    rest = (time.thread_time() - started) * pump.REST_FACTOR
    reply["rest"] = min(max(pump.INTERVAL, rest), pump.LONGEST_REST)
    kernel.session.send(stream, REPLY, reply, message, ident, buffers=buffers)
