"""Call stacks, with the source lines that let another machine show them."""

from jitviz.ir import Frame, Origin, SourceFile, Stack
from jitviz.storage.records import SourceRecord, StackRecord, storable

# The user's files are stored whole. Of a package's, this many lines on each side of a frame.
_CONTEXT = 10


class StackWriter:
    def __init__(self) -> None:
        self.records: list[StackRecord] = []
        self._indices: dict[Stack, int] = {}
        self._sources: dict[SourceFile, tuple[int, set[int]]] = {}

    def add(self, stack: Stack | None) -> int | None:
        new = []
        while stack is not None and stack not in self._indices:
            new.append(stack)
            stack = stack.caller
        index = None if stack is None else self._indices[stack]
        for item in reversed(new):
            source, line, function = item.frame
            line = max(line or 0, 0)  # generated code has none
            number, lines = self._sources.setdefault(source, (len(self._sources), set()))
            lines.add(line)
            self.records.append(StackRecord(number, line, storable(function), index))
            index = self._indices[item] = len(self.records) - 1
        return index

    def sources(self) -> list[SourceRecord]:
        return [
            SourceRecord(
                storable(source.path), storable(source.title), source.origin, _text(source, lines)
            )
            for source, (_, lines) in self._sources.items()
        ]


def _text(source: SourceFile, used: set[int]) -> list[str]:
    if source.origin is Origin.USER:
        return list(map(storable, source.lines))
    near = {line + step for line in used for step in range(-_CONTEXT, _CONTEXT + 1)}
    lines = enumerate(source.lines[: max(near)], start=1)
    return [storable(text) if number in near else "\n" for number, text in lines]


def read_stacks(source_records: list[SourceRecord], records: list[StackRecord]) -> list[Stack]:
    # Each is given its lines, so that a path in a file is never opened.
    sources = [
        SourceFile(item.path, item.title, Origin(item.origin), item.lines)
        for item in source_records
    ]
    stacks: list[Stack] = []
    for record in records:
        frame = Frame(sources[record.source], record.line, record.function)
        stacks.append(Stack(frame, None if record.caller is None else stacks[record.caller]))
    return stacks
