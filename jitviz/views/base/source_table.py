"""Call stacks and their source text, as append-only tables."""

from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.views.base.statements import loops_at, statement_at
from jitviz.views.feed import Data

# The user's files go whole, up to this length. Of others, only the lines around each frame do.
LONGEST_WHOLE_FILE = 400
CONTEXT_LINES = 6
LONGEST_LINE = 400


def clean(text: str) -> str:
    """`text` without lone surrogates, which JSON cannot carry."""
    return text.encode(errors="replace").decode()


def excerpt(frame: Frame, context: int) -> Data:
    """A frame's place, with its line and `context` lines on either side."""
    lines = _numbered(frame.source, frame.line - context, frame.line + context)
    return _names_of(frame.source) | {"line": frame.line, "lines": lines}


def _names_of(source: SourceFile) -> Data:
    return {"path": clean(source.path), "title": clean(source.title)}


def _numbered(source: SourceFile, first: int, last: int) -> list[tuple[int, str]]:
    numbers = range(max(first, 1), min(last, len(source.lines)) + 1)
    return [(line, clean(source.lines[line - 1].rstrip()[:LONGEST_LINE])) for line in numbers]


class SourceTable:
    def __init__(self) -> None:
        self.frames: list[Data] = []
        self.files: list[Data] = []
        self.lines: list[tuple[int, int, str]] = []
        self.indices: dict[Stack | None, int] = {None: -1}
        self._frames: dict[tuple[Frame, int], int] = {}
        self._files: dict[SourceFile, int] = {}
        self._sent: set[tuple[int, int]] = set()

    def index(self, stack: Stack | None) -> int:
        """The row of the stack's innermost frame outside NumPy, PyTorch and jitviz, or -1."""
        unknown = []
        while stack is not None and stack not in self.indices:
            unknown.append(stack)
            stack = stack.caller
        row = self.indices[stack]
        for inner in reversed(unknown):
            if inner.frame.source.origin is not Origin.FRAMEWORK:
                row = self._frame_row(inner.frame, caller=row)
            self.indices[inner] = row
        return row

    def _frame_row(self, frame: Frame, caller: int) -> int:
        if (frame, caller) not in self._frames:
            self._frames[frame, caller] = len(self.frames)
            file = self._file_row(frame.source)
            self._add_lines(frame.source, frame.line - CONTEXT_LINES, frame.line + CONTEXT_LINES)
            place = {"file": file, "line": frame.line, "function": clean(frame.function)}
            if statement := statement_at(frame):
                place["statement"] = statement._asdict()
            if loops := loops_at(frame):
                place["loops"] = loops
            self.frames.append(place | {"caller": caller})
        return self._frames[frame, caller]

    def _file_row(self, source: SourceFile) -> int:
        if source not in self._files:
            self._files[source] = len(self.files)
            own = source.origin is Origin.USER
            self.files.append(_names_of(source) | {"own": own})
            if own and len(source.lines) <= LONGEST_WHOLE_FILE:
                self._add_lines(source, 1, LONGEST_WHOLE_FILE)
        return self._files[source]

    def _add_lines(self, source: SourceFile, first: int, last: int) -> None:
        file = self._files[source]
        for line, text in _numbered(source, first, last):
            if (file, line) not in self._sent:
                self._sent.add((file, line))
                self.lines.append((file, line, text))
