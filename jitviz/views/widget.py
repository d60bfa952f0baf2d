"""The ipywidgets host of a feed."""

from __future__ import annotations

import logging
import operator
import threading
import uuid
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
from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display

from jitviz.errors import UsageError
from jitviz.views.feed import Data, Feed, Json, refusal_text
from jitviz.views.hosts import pump
from jitviz.views.hosts.displays import DISPLAYS, cell_of, running_cell
from jitviz.views.hosts.platforms import can_share_code
from jitviz.views.hosts.subscription import Subscription, state_of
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


def _code_traits() -> Data:
    if can_share_code():
        return {"_esm": front_end("loader.js"), "_bundle": _Bundle.reference()}
    return {"_esm": front_end("views.js")}


class LiveView(anywidget.AnyWidget):
    """A view that follows its object. `selection` is a list of ids, synced both ways."""

    selection: traitlets.List[int] = traitlets.List().tag(sync=True)
    _esm = traitlets.Unicode().tag(sync=True)
    _id = traitlets.Unicode().tag(sync=True)  # anywidget does not tell a front end its model's id
    _kind = traitlets.Unicode().tag(sync=True)
    _bundle = traitlets.Dict().tag(sync=True)
    _stored: Any = traitlets.Dict(None, allow_none=True).tag(sync=True)

    def __init__(self, feed: Feed, subject: object = None) -> None:
        self._feed = feed
        self._subject = subject
        self._lock = threading.RLock()
        self._subscription = Subscription(feed)
        self._cells: dict[object, object] = {}  # the run of each cell that made or shows this view
        self._output: tuple[object, Data] | None = None  # the feed's state, and its static output
        self._published: object = None  # the feed's state when its outputs were last written
        own_id = uuid.uuid4().hex
        super().__init__(model_id=own_id, _id=own_id, _kind=feed.kind, **_code_traits())
        self.on_msg(self._receive)
        for view in _open_views.copy():
            if view._is_abandoned:
                view.close()
            elif subject is not None and view._subject is subject:
                self.selection = view.selection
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

    @property
    def _is_abandoned(self) -> bool:
        """marimo closes a widget's comm, and does not tell the widget."""
        return getattr(self.comm, "_closed", True)

    def __repr__(self) -> str:
        return self._feed.summary()

    def _repr_mimebundle_(self, **kwargs: object) -> tuple[Data, Data]:
        self._refresh()
        if self.comm is None:
            return self._static_output(), {}
        self._claim_cell()
        self._output = None  # not every change has a version: a name may have changed
        if not DISPLAYS.has_any(self.model_id):
            self._published = state_of(self._feed)
        return self._output_bundle()

    def _static_output(self) -> Data:
        with self._lock:
            state = state_of(self._feed)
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
        # Other hosts, such as nbclient, may save and leave as soon as the cell has ended.
        if DISPLAYS.are_asked_for and self._feed.is_large:
            pump.start(self._publish)
        else:
            self._publish()

    def _publish(self) -> bool:
        self._refresh()
        with self._lock:
            is_shown = self.comm is not None and DISPLAYS.has_any(self.model_id)
            if is_shown and (state := state_of(self._feed)) != self._published:
                DISPLAYS.update(self.model_id, *self._output_bundle())
                self._published = state
        return False

    @traitlets.validate("selection")
    def _check_selection(self, proposal: traitlets.Bunch) -> list[int]:
        try:
            ids = [operator.index(item) for item in proposal.value]
        except TypeError as error:
            raise UsageError(f"a selection is a list of integer ids: {error}") from None
        self._feed.check_selection(ids)
        return ids

    @traitlets.observe("selection")
    def _share_selection(self, change: traitlets.Bunch) -> None:
        """In marimo an object has a widget for each cell that shows it."""
        for view in _open_views.copy():
            is_twin = view is not self and view._subject is self._subject is not None
            if is_twin and not view._is_abandoned:
                view.selection = change.new

    def _refresh(self) -> None:
        """Send what is new now, and keep doing so while the feed runs."""
        if self._poll():
            pump.start(self._poll)

    def _poll(self) -> bool:
        with self._lock:
            return not self._is_abandoned and self._subscription.poll(self._send_update)

    def _send_update(self, data: Data, fresh: bool) -> None:
        sequence = self._subscription.sequence
        self._post({"type": "update", "sequence": sequence, "fresh": fresh}, data)

    def _post(self, message: Data, data: Json) -> None:
        self.send(message, [msgspec.json.encode(data)])

    def _receive(self, _widget: object, message: Data, _buffers: object) -> None:
        if message["type"] == "snapshot":
            with self._lock:
                self._subscription.restart()
        elif message["type"] == "request":
            reply = {"type": "reply", "id": message["id"]}
            try:
                self._post(reply, self._feed.answer(message["name"], message["args"]))
            except Exception as error:
                self.send(reply | {"error": refusal_text(error)})
        self._refresh()

    def _claim_cell(self) -> None:
        """Close the views that only an earlier run of the running cell showed."""
        if (run := running_cell()) is None:
            return
        cell = cell_of(run)
        self._cells[cell] = run
        for view in list(_open_views):
            if view._cells.get(cell, run) is not run:
                del view._cells[cell]
                if not view._cells:
                    view.close()


def open_view_of(obj: object) -> LiveView | None:
    for view in _open_views:
        if view._subject is obj and obj is not None and not view._is_abandoned:
            view._refresh()
            return view
    return None


def open_views() -> dict[str, LiveView]:
    """By their widgets' model ids. Any thread may ask."""
    return {comm.comm_id: view for view in _open_views.copy() if (comm := view.comm)}


@lru_cache(maxsize=1)
def _follow_cells(shell: InteractiveShell | None) -> None:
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
