"""The ipywidgets host of a feed."""

from __future__ import annotations

import logging
import operator
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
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
from jitviz.views.displays import DISPLAYS, running_cell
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
        self._cells: dict[object, object] = {}  # the run of each cell that made or shows this view
        self._output: tuple[object, Data] | None = None  # the feed's state, and its static output
        self._published: object = None  # the feed's state when its outputs were last written
        super().__init__(_esm=front_end("loader.js"), _kind=feed.kind, _bundle=_Bundle.reference())
        self.on_msg(self._receive)
        _open_views.append(self)
        DISPLAYS.add(self.model_id)
        _follow_cells(get_ipython())
        self._claim_cell()
        self._refresh()

    def close(self) -> None:
        if self.comm is None:
            return
        pump.stop(self._poll)
        if self in _open_views:
            _open_views.remove(self)
        DISPLAYS.remove(self.model_id)
        with self._lock:
            super().close()
        self.layout.close()
        del self._repr_mimebundle_  # ipywidgets blanks it, but a closed view still has a picture

    def __repr__(self) -> str:
        return self._feed.summary()

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        self._refresh()
        if self.comm is None:
            return self._static_output(), {}
        self._claim_cell()
        self._output = None  # not every change has a version: a name may have changed
        if not DISPLAYS.has_any(self.model_id):
            self._published = self._state()
        return self._output_bundle()

    def _state(self) -> tuple[bool, object]:
        # Read in this order, the last change is not missed.
        return self._feed.running, self._feed.version()

    def _static_output(self) -> Data:
        with self._lock:
            state = self._state()
            if self._output is None or self._output[0] != state:
                self._output = state, static_output(self._feed)
            return self._output[1]

    def _output_bundle(self) -> tuple[Data, Data]:
        """The data and metadata of an output that shows this view as it is now."""
        output = self._static_output()
        self._stored = output.get(STORED_MIME)
        widget, metadata = super()._repr_mimebundle_() or ({}, {})
        return widget | output, metadata

    def _update_outputs(self) -> None:
        if self.comm is None:
            return
        self._refresh()
        if DISPLAYS.has_any(self.model_id) and (state := self._state()) != self._published:
            DISPLAYS.update(self.model_id, *self._output_bundle())
            self._published = state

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
            running, _ = version = self._state()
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
        if (run := running_cell()) is None:
            return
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


def open_views() -> dict[str, LiveView]:
    """By their widgets' model ids. Any thread may ask."""
    return {comm.comm_id: view for view in _open_views.copy() if (comm := view.comm)}


@lru_cache(maxsize=1)
def _follow_cells(shell: Any) -> None:
    if shell is not None:
        DISPLAYS.follow(shell)
        shell.events.register("post_run_cell", _update_all_outputs)


def _update_all_outputs(_result: object) -> None:
    for view in _open_views.copy():
        try:
            view._update_outputs()
        except Exception:
            logging.getLogger("jitviz").exception("a view's saved output is out of date")


@contextmanager
def displayed(view: LiveView) -> Iterator[None]:
    """Show `view` during the block, then give its output the final picture and data."""
    display(view, display_id=DISPLAYS.new_id(view.model_id))
    try:
        yield
    finally:
        view._update_outputs()
