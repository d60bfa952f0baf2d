"""The ipywidgets host of a feed."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import anywidget
import ipywidgets
import msgspec
import traitlets
import xxhash
from IPython import get_ipython
from IPython.display import display

from jitviz.errors import JitvizError, UsageError
from jitviz.views import pump
from jitviz.views.feed import Data, Feed
from jitviz.views.stored import STORED_MIME, front_end, static_output

_open_views: list[LiveView] = []


class _Bundle(ipywidgets.Widget):
    """Carries the views' code to the browser, once for all the widgets of a kernel."""

    code = traitlets.Unicode().tag(sync=True)
    _current: _Bundle | None = None

    @classmethod
    def reference(cls) -> dict[str, str]:
        if cls._current is None or cls._current.comm is None:
            cls._current = cls(code=front_end("views.js"))
        digest = xxhash.xxh64_hexdigest(cls._current.code.encode())
        return {"model": cls._current.model_id, "digest": digest}


class LiveView(anywidget.AnyWidget):
    """A view that follows its object. `selection` is a list of ids, synced both ways."""

    selection: traitlets.List[Any] = traitlets.List().tag(sync=True)
    _esm = traitlets.Unicode().tag(sync=True)
    _kind = traitlets.Unicode().tag(sync=True)
    _bundle = traitlets.Dict().tag(sync=True)
    _stored: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(self, feed: Feed, subject: object = None) -> None:
        self._feed = feed
        self._subject = subject
        self._lock = threading.RLock()
        self._cursor: Any = None
        self._version: object = None
        self._sequence = 0
        self._cells: dict[str, object] = {}  # the run of each cell that made or shows this view
        super().__init__(_esm=front_end("loader.js"), _kind=feed.kind, _bundle=_Bundle.reference())
        self.on_msg(self._receive)
        _open_views.append(self)
        self._claim_cell()
        self._refresh()

    def close(self) -> None:
        if self.comm is None:
            return
        pump.stop(self._poll)
        if self in _open_views:
            _open_views.remove(self)
        with self._lock:
            super().close()
        self.layout.close()
        del self._repr_mimebundle_  # ipywidgets blanks it, but a closed view still has a picture

    def __repr__(self) -> str:
        return self._feed.summary()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        self._refresh()
        with self._lock:
            output = static_output(self._feed)
        if self.comm is None:
            return output, {}
        self._claim_cell()
        self._stored = output.get(STORED_MIME)
        widget, metadata = super()._repr_mimebundle_(**kwargs) or ({}, {})
        return widget | output, metadata

    @traitlets.validate("selection")
    def _check_selection(self, proposal: Any) -> list[int]:
        try:
            ids = [operator.index(item) for item in proposal.value]
        except TypeError as error:
            raise UsageError(f"a selection is a list of integer ids: {error}") from None
        self._feed.check_selection(ids)
        return ids

    def _refresh(self) -> None:
        """Send what is new now, and keep doing so while the feed runs."""
        if self._poll():
            pump.start(self._poll)

    def _poll(self) -> bool:
        with self._lock:
            if self.comm is None:
                return False
            # Read in this order, the last change is sent before polling stops.
            running = self._feed.running
            version = (running, self._feed.version())
            if version != self._version or self._is_behind():
                fresh = self._cursor is None
                data, cursor = self._feed.read(self._cursor)
                # If an interrupt lands before the end, the next message is a snapshot.
                self._cursor = self._version = None
                self._sequence += 1
                self._post({"type": "update", "sequence": self._sequence, "fresh": fresh}, data)
                self._cursor, self._version = cursor, version
            return running or self._is_behind()

    def _is_behind(self) -> bool:
        return self._cursor is not None and self._feed.behind(self._cursor)

    def _post(self, message: Data, data: Any) -> None:
        self.send(message, [msgspec.json.encode(data)])

    def _receive(self, _widget: object, message: Data, _buffers: object) -> None:
        if message["type"] == "snapshot":
            with self._lock:
                self._cursor = self._version = None
        elif message["type"] == "request":
            reply = {"type": "reply", "id": message["id"]}
            try:
                self._post(reply, self._feed.answer(message["name"], message["args"]))
            except Exception as error:
                text = str(error) if isinstance(error, JitvizError) else repr(error)
                self.send(reply | {"error": text})
        self._refresh()

    def _claim_cell(self) -> None:
        """Close the views that only an earlier run of the running cell showed."""
        shell = get_ipython()
        result = shell.displayhook.exec_result if shell else None
        if result is None:
            return
        run = result.info
        cell = run.cell_id or run.raw_cell
        self._cells[cell] = run
        for view in list(_open_views):
            if view._cells.get(cell, run) is not run:
                del view._cells[cell]
                if not view._cells:
                    view.close()


def open_view_of(obj: object) -> LiveView | None:
    for view in _open_views:
        if view._subject is obj and obj is not None:
            view._refresh()
            return view
    return None


@contextmanager
def displayed(view: LiveView) -> Iterator[None]:
    """Show `view` during the block, then give its output the final picture and data."""
    handle = display(view, display_id=True)
    try:
        yield
    finally:
        if handle is not None:
            handle.update(view)
