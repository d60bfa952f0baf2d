"""Keeping outputs up to date with their views, by Jupyter's display ids.

This serves every host that follows the protocol, nbclient among them. JupyterLab updates no
cell's result, and forgets the ids on a reload, so there the extension also asks for what changed.
"""

import secrets

from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, InteractiveShell
from IPython.display import publish_display_data

from jitviz.views.feed import Data

WIDGET_MIME = "application/vnd.jupyter.widget-view+json"


def running_cell() -> ExecutionInfo | None:
    shell = get_ipython()
    result = shell.displayhook.exec_result if shell else None
    return result.info if result else None


def cell_of(run: ExecutionInfo | None) -> str | None:
    """What is the same for every run of one cell."""
    return (run.cell_id or run.raw_cell) if run else None


class Displays:
    """The outputs that show each widget, by the widget's model id."""

    def __init__(self) -> None:
        self._displays: dict[str, dict[str, object]] = {}  # each output's id, and its cell's run
        self.are_asked_for = False  # by the extension, which then asks before each save too

    def follow(self, shell: InteractiveShell) -> None:
        """Give an id to each output that has none. Only a kernel has the hooks for that."""
        for publisher in (shell.display_pub, shell.displayhook):
            if hasattr(publisher, "register_hook"):
                publisher.register_hook(self._note)

    def add(self, model_id: str) -> None:
        self._displays[model_id] = {}

    def remove(self, model_id: str) -> None:
        self._displays.pop(model_id, None)

    def new_id(self, model_id: str) -> str:
        display_id = secrets.token_hex(8)
        self._displays[model_id][display_id] = running_cell()
        return display_id

    def has_any(self, model_id: str) -> bool:
        return bool(self._displays.get(model_id))

    def is_in(self, model_id: str, run: object) -> bool:
        return any(shown is run for shown in list(self._displays.get(model_id, {}).values()))

    def update(self, model_id: str, data: Data, metadata: Data) -> None:
        for display_id in list(self._displays[model_id]):
            publish_display_data(data, metadata, transient={"display_id": display_id}, update=True)

    def _note(self, message: Data) -> Data:
        content = message["content"]
        if message["msg_type"] == "clear_output":
            # JupyterLab would write an update over whatever output has taken that place.
            run = running_cell()
            for displays in self._displays.values():
                for display_id in [key for key, shown in list(displays.items()) if shown is run]:
                    displays.pop(display_id, None)
        elif not content.get("transient"):  # an output with an id is its owner's to update
            widget = content.get("data", {}).get(WIDGET_MIME)
            if isinstance(widget, dict) and (model_id := widget.get("model_id")) in self._displays:
                content["transient"] = {"display_id": self.new_id(model_id)}
        return message


DISPLAYS = Displays()
