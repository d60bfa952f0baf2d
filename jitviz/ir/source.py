"""Where a node came from: files, frames and call stacks."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple


class Origin(IntEnum):
    """Whose code a file holds."""

    USER = 0
    PACKAGE = 1  # an installed package, or the standard library
    FRAMEWORK = 2  # jitviz, or an array library that has a dialect


@dataclass(slots=True, eq=False, repr=False)
class SourceFile:
    """A file or notebook cell. `title` is what people call it: `train.py`, `Cell In[7]`."""

    path: str
    title: str
    origin: Origin
    _lines: Sequence[str] | None = None

    @property
    def lines(self) -> Sequence[str]:
        """The text. If not given, it is read on first use, which suits files nobody edits."""
        if self._lines is None:
            self._lines = linecache.getlines(self.path)
        return self._lines


class Frame(NamedTuple):
    source: SourceFile
    line: int
    function: str

    @property
    def file(self) -> str:
        return self.source.path

    @property
    def text(self) -> str:
        lines = self.source.lines
        return lines[self.line - 1].strip() if 0 < self.line <= len(lines) else ""

    def __str__(self) -> str:
        place = f"  {self.source.title}, line {self.line}, in {self.function}"
        return f"{place}\n    {self.text}" if self.text else place


class Stack:
    """A call stack, linked from the innermost frame outwards, so that stacks share callers.

    `site` is the innermost frame outside NumPy, PyTorch and jitviz, and `user_site` the
    innermost outside all installed packages.
    """

    __slots__ = ("caller", "frame", "site", "user_site")

    def __init__(self, frame: Frame, caller: Stack | None = None) -> None:
        self.frame = frame
        self.caller = caller
        site, user_site = (caller.site, caller.user_site) if caller else (None, None)
        self.site: Frame | None = site if frame.source.origin is Origin.FRAMEWORK else frame
        self.user_site: Frame | None = frame if frame.source.origin is Origin.USER else user_site

    def __iter__(self) -> Iterator[Frame]:
        """The frames, innermost first."""
        stack: Stack | None = self
        while stack is not None:
            yield stack.frame
            stack = stack.caller

    def __str__(self) -> str:
        """The lines that an error should quote: the user's, then the package's if it differs."""
        frames = dict.fromkeys(frame for frame in (self.user_site, self.site) if frame)
        return "\n".join(map(str, frames or [self.frame]))
