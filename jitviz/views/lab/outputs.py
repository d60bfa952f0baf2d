"""What a notebook's outputs should hold now. The extension asks before each save."""

import sys
from typing import Any

from jitviz.views.displays import DISPLAYS, running_cell
from jitviz.views.feed import Data
from jitviz.views.stored import STORED_MIME


def changed_outputs(endings: list[tuple[str, str]]) -> dict[str, Data]:
    """For each widget's model id and the end of its stored data, a newer output if there is one.

    Gzip ends with a checksum, so the end stands for the whole.
    """
    views, changed = _open_views(), {}
    for model_id, ending in endings:
        if model_id in views:
            data, _ = views[model_id]._output_bundle()
            if not ending or not data.get(STORED_MIME, {}).get("data", "").endswith(ending):
                changed[model_id] = data
    return changed


def running_outputs() -> Data:
    """The views of the running cell, which a page that was reloaded may never have saved."""
    run = running_cell()
    cell = run.cell_id if run else None
    views = {key: view for key, view in _open_views().items() if DISPLAYS.is_in(key, run)}
    return {"cell": cell, "outputs": {key: view._output_bundle()[0] for key, view in views.items()}}


def _open_views() -> dict[str, Any]:
    widget = sys.modules.get("jitviz.views.widget")
    return getattr(widget, "open_views", dict)()
