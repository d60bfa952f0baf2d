"""A watch's findings as pandas frames."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from jitviz.ir import Frame, Stack
from jitviz.trie.watch.compile_log import CompileEvent
from jitviz.trie.watch.stepper import Stepper

_PLACE = ("file", "line", "user_file", "user_line")
_COUNTS = {"step": "int64", "steps": "int64", "group": "int64", "first_step": "int64"}
_LINES = {"line": "Int64", "user_line": "Int64"}


def _frame(rows: list[tuple[Any, ...]], *columns: str) -> pd.DataFrame:
    types = {name: kind for name, kind in (_COUNTS | _LINES).items() if name in columns}
    return pd.DataFrame(rows, columns=list(columns)).astype(types)


def _place(stack: Stack | None) -> list[Any]:
    frames: tuple[Frame | None, ...] = (stack.site, stack.user_site) if stack else (None, None)
    return [item for at in frames for item in ((at.file, at.line) if at else (None, None))]


def steps(stepper: Stepper) -> pd.DataFrame:
    log, count = stepper.log, len(stepper.log)
    hits, misses = (np.array(column[:count], np.int64) for column in (log.hits, log.misses))
    recompiles = np.zeros(count, np.int64)
    for step, events in Counter(event.step for event in stepper.compiles.recompiles).items():
        recompiles[step : step + 1] = events
    columns = {"step": np.arange(count), "ops": hits + misses, "hits": hits, "misses": misses}
    return pd.DataFrame(
        columns
        | {
            "new": np.array(log.new[:count], bool),
            "time_us": np.array(log.time_ns[:count]) / 1000,
            "recompiles": recompiles,
        }
    )


def divergences(stepper: Stepper) -> pd.DataFrame:
    groups: dict[Any, int] = {}
    rows = []
    for item in list(stepper.divergences):
        file, line, *user = _place(item.stack)
        group = groups.setdefault(item.group, len(groups))
        head = (item.step, item.cause, item.op, item.scope, file, line, item.was, item.now)
        rows.append((*head, *user, item.after, item.shape_change, group, str(item), item.mend))
    return _frame(
        rows,
        *("step", "cause", "op", "scope", "file", "line", "was", "now", "user_file", "user_line"),
        *("after", "shape_change", "group", "message", "mend"),
    )


def compile_events(events: list[CompileEvent]) -> pd.DataFrame:
    rows = [(*event[:3], event.site.file, event.site.line) for event in list(events)]
    return _frame(rows, "step", "function", "reason", "file", "line")


def changing_floats(stepper: Stepper) -> pd.DataFrame:
    rows = [
        (
            item.op,
            item.argument,
            item.first_step,
            item.steps,
            item.was,
            item.now,
            *_place(item.stack),
        )
        for item in list(stepper.changing.values())
    ]
    return _frame(rows, "op", "argument", "first_step", "steps", "was", "now", *_PLACE)
