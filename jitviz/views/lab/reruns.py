"""Which objects were made by an earlier run of a cell that has run again since.

IPython's `Out`, or garbage that Python has yet to collect, may keep them alive for long.
"""

from typing import Any

from jitviz.display import living

_makers: dict[int, object] = {}  # the cell of each object, by the object's number
_OUTDATED = object()


def follow_cells(shell: Any) -> None:
    shell.events.register("pre_run_cell", _outdate)
    shell.events.register("post_run_cell", _note_makers)


def is_outdated(number: int) -> bool:
    return _makers.get(number) is _OUTDATED


def _cell_of(run: Any) -> str | None:
    return run and (run.cell_id or run.raw_cell)


def _outdate(run: Any) -> None:
    cell = _cell_of(run)
    _makers.update({number: _OUTDATED for number, maker in _makers.items() if maker == cell})


def _note_makers(result: Any) -> None:
    global _makers
    cell = _cell_of(result and result.info)
    _makers = {number: _makers.get(number, cell) for number in living()}
