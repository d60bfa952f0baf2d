"""Scopes and stacks from what other tools write about a node's origin."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import NamedTuple

from jitviz.container import FilePath
from jitviz.ir import Frame, ScopeKind, SourceFile, Stack
from jitviz.ir.files import origin_of, source_file

# The text of a later line is dropped, since all before it would take memory.
_LAST_LINE_WITH_TEXT = 100_000
# Code that PyTorch wrote on the way, which nobody can open.
_GENERATED = ("<eval_with_key>", "torch/fx/passes/", "torch\\fx\\passes\\")
_PYTHON_FRAME = re.compile(
    r'^ *File "([^\n]+)", line (\d{1,9}), in ([^\n]+)(?:\n +(?!File "| )([^\n]*))?', re.MULTILINE
)
_TORCHSCRIPT_FRAME = re.compile(r"^([^\n]+)\((\d{1,9})\): ([^\n]+)$", re.MULTILINE)


class FrameInfo(NamedTuple):
    """One frame of a stack, as a tool wrote it down."""

    file: str
    line: int
    function: str
    text: str = ""


class ScopeLevel(NamedTuple):
    """One scope of a path. Two calls of one module, one after the other, differ in `call`."""

    name: str
    type_name: str = ""
    call: object = None
    kind: ScopeKind = ScopeKind.MODULE


def levels_of_modules(modules: Iterable[tuple[str, str, object]]) -> list[ScopeLevel]:
    """From the full path, class and call of each module around a node, outermost first."""
    levels, outer = [], ""
    for path, class_path, call in modules:
        if path and path != outer:
            name = path.removeprefix(outer + ".") if outer else path
            levels.append(ScopeLevel(name, class_path.rpartition(".")[2], call))
            outer = path
    return levels


class Stacks:
    """Their source lines are those that the tool wrote down, until `complete` adds the rest."""

    def __init__(self) -> None:
        self._sources: dict[str, tuple[SourceFile, list[str]]] = {}
        self._stacks: dict[tuple[Stack | None, Frame], Stack] = {}
        self._parsed: dict[str, Stack | None] = {}

    def parse(self, text: str | None) -> Stack | None:
        """From a Python traceback, or the `file(line): function` lines of TorchScript's tracer."""
        if not text:
            return None
        if text not in self._parsed:
            found = _PYTHON_FRAME.findall(text) or _TORCHSCRIPT_FRAME.findall(text)[::-1]
            places = (FrameInfo(file, int(line), *rest) for file, line, *rest in found)
            self._parsed[text] = self.of(p for p in places if not p.file.startswith(_GENERATED))
        return self._parsed[text]

    def of(self, places: Iterable[FrameInfo], caller: Stack | None = None) -> Stack | None:
        """The stack of these frames, outermost first."""
        for place in places:
            frame = Frame(self._source(place), place.line, place.function)
            if (caller, frame) not in self._stacks:
                self._stacks[caller, frame] = Stack(frame, caller)
            caller = self._stacks[caller, frame]
        return caller

    def complete(self, trusted: FilePath | None) -> None:
        """Take each file or cell whole from this machine, unless it has changed since.

        This opens the paths that the tool named, so it is for a trusted file, or a live object.
        """
        made = math.inf if trusted is None else os.path.getmtime(os.path.expanduser(trusted))
        for path, (source, lines) in self._sources.items():
            local = source_file(path)
            known = [(at, text.strip()) for at, text in enumerate(lines) if text.strip()]
            is_newer = os.path.isfile(path) and os.path.getmtime(path) > made
            if len(local.lines) < max(len(lines), 1) or (is_newer and not known):
                continue
            if all(local.lines[at].strip() == text for at, text in known):
                source.title, lines[:] = local.title, local.lines

    def _source(self, place: FrameInfo) -> SourceFile:
        if place.file not in self._sources:
            lines: list[str] = []
            title = PureWindowsPath(place.file).name  # it takes either kind of slash
            origin = origin_of(place.file.replace("\\", "/"))
            self._sources[place.file] = SourceFile(place.file, title, origin, lines), lines
        source, lines = self._sources[place.file]
        if place.text and 0 < place.line <= _LAST_LINE_WITH_TEXT:
            lines += ["\n"] * (place.line - len(lines))
            lines[place.line - 1] = place.text + "\n"
        return source
