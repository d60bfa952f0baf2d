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
from typing import TYPE_CHECKING, Any

import comm
import msgspec

from jitviz.errors import UsageError
from jitviz.views.base.source_table import clean
from jitviz.views.feed import Data, Json, refusal_text
from jitviz.views.hosts import pump
from jitviz.views.hosts.displays import DISPLAYS, running_cell
from jitviz.views.lab import PROTOCOL, REPLY, REQUEST, objects
from jitviz.views.lab.listing import listing
from jitviz.views.lab.tabs import Tabs
from jitviz.views.stored import STORED_MIME

if TYPE_CHECKING:
    from jitviz.views.widget import LiveView

Handlers = dict[str, Callable[..., Json]]


@cache
def serve() -> None:
    """Start answering, if this process is a kernel."""
    kernel_class = sys.modules["ipykernel.kernelbase"].Kernel
    if not kernel_class.initialized():
        return
    kernel = kernel_class.instance()
    tabs = Tabs()
    looking: Handlers = {
        "list": listing,
        "read": tabs.read,
        "close": tabs.close,
        "outputs": _changed_outputs,
        "running": _running_outputs,
        "source": _source,
        "cancel": _cancel,
    }
    acting: Handlers = {"ask": tabs.ask, "select": tabs.select}
    kernel.control_handlers[REQUEST] = partial(_handle, kernel, looking)
    kernel.shell_handlers[REQUEST] = partial(_handle, kernel, acting)
    kernel.shell.events.register("pre_run_cell", objects.outdate)
    kernel.shell.events.register("pre_run_cell", lambda _info: tabs.drop_unread())
    kernel.shell.events.register("post_run_cell", objects.note_makers)
    # A comm that is never opened. The extension sees it in `comm_info`, and only then asks.
    marker = comm.create_comm(target_name="jitviz", primary=False)
    comm.get_comm_manager().register_comm(marker)


def _cancel(cluster: str) -> int:
    """It runs no op, and has to reach the very cell that waits for the calls."""
    from jitviz.rpc.caller import CALLERS

    return CALLERS[cluster].dispatcher.cancel_all()


def _source(path: str) -> str:
    """A cell's text as it ran, or a Python file that the server does not serve."""
    lines = linecache.getlines(path) if path.endswith(".py") or path in linecache.cache else []
    return clean("".join(lines))


def _changed_outputs(endings: list[tuple[str, str]]) -> dict[str, Data]:
    """For each widget's model id and the end of its stored data, a newer output if there is one.

    The extension asks before each save. Gzip ends with a checksum, so the end stands for the whole.
    """
    DISPLAYS.are_asked_for = True
    views, changed = _open_views(), {}
    for model_id, ending in endings:
        if model_id in views:
            data, _ = views[model_id]._output_bundle()
            if not ending or not data.get(STORED_MIME, {}).get("data", "").endswith(ending):
                changed[model_id] = data
    return changed


def _running_outputs() -> Data:
    """The views of the running cell, which a page that was reloaded may never have saved."""
    run = running_cell()
    cell = run.cell_id if run else None
    views = {key: view for key, view in _open_views().items() if DISPLAYS.is_in(key, run)}
    return {"cell": cell, "outputs": {key: view._output_bundle()[0] for key, view in views.items()}}


def _open_views() -> dict[str, "LiveView"]:
    return getattr(sys.modules.get("jitviz.views.widget"), "open_views", dict)()


async def _handle(
    kernel: Any, handlers: Handlers, stream: object, ident: list[bytes], message: Data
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
        buffers.append(msgspec.json.encode(handlers[request["name"]](**request["args"])))
    except (Exception, KeyboardInterrupt) as error:
        reply = {"status": "error", "evalue": refusal_text(error)}
    reply["rest"] = pump.rest_after(time.thread_time() - started)
    kernel.session.send(stream, REPLY, reply, message, ident, buffers=buffers)
