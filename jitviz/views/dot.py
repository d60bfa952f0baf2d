"""Pictures by Graphviz, which the pygraphviz wheel includes."""

import os
import re
import threading
from functools import cache

import graphviz

_lock = threading.Lock()  # Graphviz keeps global state
# XML has no way to write these characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def printable(text: str, longest: int = 60) -> str:
    """`text` on one line, with its middle cut out if it is too long."""
    text = _UNPRINTABLE.sub(" ", text)
    return text if len(text) <= longest else f"{text[: longest // 2]}…{text[-longest // 2 + 1 :]}"


def label(*lines: str) -> str:
    """Graphviz reads backslashes and entities even in plain labels, so both are escaped."""
    texts = [graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines]
    return graphviz.nohtml("\\n".join(texts))


@cache
def _load_fonts() -> None:
    """On first use the wheel's fontconfig warns of newer settings, right into the user's cell."""
    import pygraphviz

    errors = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        pygraphviz.AGraph(string="digraph { a }").draw(format="svg", prog="dot")
    finally:
        os.dup2(errors, 2)
        os.close(errors)


def render_svg(source: str) -> str:
    import pygraphviz

    with _lock:
        _load_fonts()
        picture = pygraphviz.AGraph(string=source).draw(format="svg", prog="dot").decode()
    # Drops the prologue, whose DTD is a URL, and the comments.
    return re.sub(r"<!--.*?-->\n", "", picture[picture.index("<svg") :], flags=re.DOTALL)
