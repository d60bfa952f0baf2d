"""Keeping outputs up to date with their views, by Jupyter's display ids.

This serves every host that follows the protocol, nbclient among them. JupyterLab updates no
cell's result, and forgets the ids on a reload, so there the extension also asks for what changed.
"""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo
from IPython.display import publish_display_data

from jitviz.views.feed import Data

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


class _Display(NamedTuple):
    id: str
    run: object  # of the cell that has the output


def running_cell() -> ExecutionInfo | None:
    shell = get_ipython()
    result = shell.displayhook.exec_result if shell else None
    return result.info if result else None


class Displays:
    """The outputs that show each widget, by the widget's model id."""

    def __init__(self) -> None:
        self._displays: dict[str, list[_Display]] = {}

    def follow(self, shell: Any) -> None:
        """Give an id to each output that has none. Only a kernel has the hooks for that."""
        for publisher in (shell.display_pub, shell.displayhook):
            if hasattr(publisher, "register_hook"):
                publisher.register_hook(self._note)

    def add(self, model_id: str) -> None:
        self._displays[model_id] = []

    def remove(self, model_id: str) -> None:
        self._displays.pop(model_id, None)

    def new_id(self, model_id: str) -> str:
        display = _Display(secrets.token_hex(8), running_cell())
        self._displays[model_id].append(display)
        return display.id

    def has_any(self, model_id: str) -> bool:
        return bool(self._displays.get(model_id))

    def is_in(self, model_id: str, run: object) -> bool:
        return any(display.run is run for display in self._displays.get(model_id, ()))

    def update(self, model_id: str, data: Data, metadata: Data) -> None:
        for display in self._displays[model_id]:
            publish_display_data(data, metadata, transient={"display_id": display.id}, update=True)

    def _note(self, message: Data) -> Data:
        content = message["content"]
        if message["msg_type"] == "clear_output":
            # JupyterLab would write an update over whatever output has taken that place.
            run = running_cell()
            for displays in self._displays.values():
                displays[:] = [display for display in displays if display.run is not run]
        elif not content.get("transient"):  # an output with an id is its owner's to update
            widget = content.get("data", {}).get(WIDGET_MIME)
            if isinstance(widget, dict) and (model_id := widget.get("model_id")) in self._displays:
                content["transient"] = {"display_id": self.new_id(model_id)}
        return message


DISPLAYS = Displays()
