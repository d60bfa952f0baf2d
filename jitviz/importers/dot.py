"""Reading a flat DOT digraph: its edges, and its nodes' labels."""

import re
from dataclasses import dataclass, field
from itertools import pairwise

_TOKEN = re.compile(
    r"""\s+|[;,]|//[^\n]*|\#[^\n]*|/\*.*?\*/
    |(?P<quoted>"(?:[^"\\]++|\\.)*+")|(?P<sign>->|[][{}=])|(?P<word>-?[\w.]+)|(?P<wrong>.)""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r'\\(?:([\\"])|\r?\n)')
_DEFAULTS = ("graph", "node", "edge")


@dataclass
class Digraph:
    labels: dict[str, str] = field(default_factory=dict)  # of every node, in the file's order
    edges: list[tuple[str, str]] = field(default_factory=list)


class _Tokens:
    def __init__(self, text: str) -> None:
        self._text = text
        self._rest = (token for token in _TOKEN.finditer(text) if token.lastgroup)
        self._next = next(self._rest, None)

    def take(self, *choices: str) -> bool:
        """Pass over the next token, if it is one of these signs or keywords."""
        found = self._next is not None and self._next[0].lower() in choices
        if found:
            self._next = next(self._rest, None)
        return found

    def expect(self, text: str) -> None:
        if not self.take(text):
            raise self._error()

    def name(self) -> str:
        token = self._next
        if token is None or token.lastgroup not in ("quoted", "word"):
            raise self._error()
        self._next = next(self._rest, None)
        return _ESCAPE.sub(r"\1", token[0][1:-1]) if token["quoted"] else token[0]

    def _error(self) -> ValueError:
        end = self._next.start() if self._next else len(self._text.rstrip())
        line = self._text.count("\n", 0, end) + 1
        return ValueError(f"syntax error in line {line}")


def parse(text: str) -> Digraph:
    """Raises `ValueError` at bad syntax, and at subgraphs, ports and HTML labels."""
    tokens, graph = _Tokens(text), Digraph()
    tokens.take("strict")
    tokens.expect("digraph")
    if not tokens.take("{"):
        tokens.name()
        tokens.expect("{")
    while not tokens.take("}"):
        if tokens.take(*_DEFAULTS):
            _attributes(tokens)
            continue
        names = [tokens.name()]
        if tokens.take("="):  # an attribute of the graph
            tokens.name()
            continue
        while tokens.take("->"):
            names.append(tokens.name())
        for name in names:
            graph.labels.setdefault(name, "")
        graph.edges += pairwise(names)
        attributes = _attributes(tokens)
        if len(names) == 1 and "label" in attributes:
            graph.labels[names[0]] = attributes["label"]
    return graph


def _attributes(tokens: _Tokens) -> dict[str, str]:
    found = {}
    while tokens.take("["):
        while not tokens.take("]"):
            key = tokens.name()
            tokens.expect("=")
            found[key] = tokens.name()
    return found
