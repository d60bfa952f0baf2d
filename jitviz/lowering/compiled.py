"""One lowered method: its source, and what a back end made of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jitviz.lowering.backend import Build, Executable, Inputs
from jitviz.lowering.source import Call, Source


@dataclass(eq=False)
class CompiledMethod:
    name: str
    source: Source
    precision: str
    calibration: Sequence[Inputs]
    build: Build
    keep: frozenset[int]
    executable: Executable = field(init=False)

    def __post_init__(self) -> None:
        self.executable = self.build(self.keep)

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        return self.source.bind(args, kwargs)
