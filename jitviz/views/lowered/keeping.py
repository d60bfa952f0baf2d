"""A choice of handles to keep in fp32, as `keep_fp32` and as the Python that makes it."""

import ast
import json
import linecache
import re
from collections import defaultdict
from functools import cached_property
from itertools import islice

from jitviz.errors import UsageError
from jitviz.lowering.core.handles import Targets, matching
from jitviz.lowering.core.lowering import Lowering
from jitviz.views.base.source_table import clean

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")  # a step of a path, as in encoder.block.3


def kept_by(lowering: Lowering) -> frozenset[int]:
    """The handles in kernels that stay in fp32. A glob also matches weights, which don't count."""
    fates, methods = lowering.table.fates, lowering.methods.values()
    return frozenset(h for method in methods for h in method.keep if fates[h] == "kernel")


class Namer:
    """Names whole scopes by paths and globs, which people can read, and the rest by handle."""

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self._targets: dict[frozenset[int], Targets] = {}

    def python(self, kept: frozenset[int]) -> str:
        """The user's own call of `jv.lower`, with another `keep_fp32`."""
        lowering = self._lowering
        call = _lowering_call(lowering) or _blank_call(lowering)
        options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
        options["precision"] = json.dumps(lowering.precision)
        options["keep_fp32"] = json.dumps(self.targets(kept), ensure_ascii=False)
        arguments = [*map(ast.unparse, call.args), *(f"{k}={v}" for k, v in options.items())]
        return clean(f"{ast.unparse(call.func)}({', '.join(arguments)})")

    @cached_property
    def _running_by_path(self) -> dict[str, set[int]]:
        """The handles that are in kernels, under the path of each scope around them."""
        table, found = self._lowering.table, defaultdict(set)
        for handle, (_, node) in table.places.items():
            for scope in node.scope.lineage() if table.fates[handle] == "kernel" else ():
                found[scope.path].add(handle)
        return found

    def targets(self, kept: frozenset[int]) -> Targets:
        if kept in self._targets:
            return self._targets[kept]
        places, running = self._lowering.table.places, self._running_by_path
        globs: dict[str, int] = {}  # each with its first handle
        named: set[int] = set()
        for path in sorted(filter(None, running), key=len):
            if not running[path] <= kept or running[path] <= named:
                continue
            widest = [_INDEX.sub("*", path), _INDEX.sub("*", path, count=1), path]
            for glob in dict.fromkeys(widest):
                try:
                    handles = matching(glob, places) & running[""]
                except UsageError:  # a name with brackets, which no glob of it matches
                    continue
                if running[path] <= handles <= kept and (glob == path or handles != running[path]):
                    globs[glob] = min(handles)
                    named |= handles
                    break
        self._targets[kept] = (*sorted(globs, key=globs.__getitem__), *sorted(kept - named))
        return self._targets[kept]


def _lowering_call(lowering: Lowering) -> ast.Call | None:
    """None if its text is not at hand, or hides arguments behind `*`."""
    code, offset = lowering.caller
    first, last, start, end = next(islice(code.co_positions(), offset // 2, None))
    lines = linecache.getlines(code.co_filename)
    if first is None or last is None or last > len(lines):
        return None
    span = [line.encode() for line in lines[first - 1 : last]]
    span[-1] = span[-1][:end]
    span[0] = span[0][start:]
    try:
        call = ast.parse(b"(" + b"".join(span) + b")", mode="eval").body
    except (SyntaxError, ValueError):  # the file has changed since
        return None
    if not isinstance(call, ast.Call) or ast.unparse(call.func).rpartition(".")[2] != "lower":
        return None
    is_plain = all(k.arg for k in call.keywords) and ast.Starred not in map(type, call.args)
    return call if is_plain else None


def _blank_call(lowering: Lowering) -> ast.Call:
    call = ast.Call(ast.Attribute(ast.Name("jv"), "lower"), [ast.Name("trace")], [])
    if lowering.backend != "onnxruntime":
        call.args.append(ast.Constant(lowering.backend))
    if lowering.precision == "int8":
        call.keywords.append(ast.keyword("calibration", ast.Name("samples")))
    return call
