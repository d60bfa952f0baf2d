"""Text as DOT and SVG can hold it."""

import re

import graphviz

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
