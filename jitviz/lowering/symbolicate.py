"""From the handles in an error to the module hierarchy and traceback."""

import os
import re
from collections.abc import Iterable

from jitviz.container import FilePath, MissingFileError
from jitviz.errors import FormatError, UsageError
from jitviz.ir import Origin
from jitviz.lowering import debug_file
from jitviz.lowering.debug_info import BackendDebugInfo, is_view

# What `errors.handle_tag` writes. A log may have wrapped the line.
_TAG = re.compile(r"\[jitviz\s+module\s+(\w+),\s+debug\s+handles((?:\s+-?\d{1,18})+)\]")


def symbolicate(error: BaseException | str, debug_info: FilePath | BackendDebugInfo) -> str:
    """The module hierarchy and source traceback of each handle in an error, or in a log.

    `debug_info` is the .jvdebug file that was saved with the module. If it is missing or from
    another lowering, the right one is looked for beside it, under the names like its own.
    """
    tags = tags_in(str(error))
    if isinstance(debug_info, BackendDebugInfo):
        info, name = debug_info, "this debug info"
    else:
        info, name = _find(debug_info, {module for module, _ in tags}), os.fspath(debug_info)
    if not tags:
        raise UsageError(
            "this text holds no debug handles: a lowered module's error has a line such as "
            "[jitviz module 0123456789abcdef, debug handles 7 8]"
        )
    # An error that the user made from handles alone names no module.
    own = [handles for module, handles in tags if module in (info._module_id, "unknown")]
    if not own:
        raise FormatError(
            f"{name} is stale: it describes module {info._module_id}, and the error is from module "
            f"{tags[0][0]}. Use the .jvdebug file that was saved with that .jvm."
        )
    return "\n\n".join(explanation(info, handles) for handles in dict.fromkeys(own))


def _find(path: FilePath, modules: set[str]) -> BackendDebugInfo:
    fitting = (info for info in debug_file.neighbours(path) if info._module_id in modules)
    try:
        given = debug_file.read(path)
    except MissingFileError:
        if found := next(fitting, None):
            return found
        raise
    return given if given._module_id in modules else next(fitting, given)


def tags_in(text: str) -> list[tuple[str, tuple[int, ...]]]:
    return [(module, tuple(map(int, handles.split()))) for module, handles in _TAG.findall(text)]


def explanation(info: BackendDebugInfo, handles: Iterable[int]) -> str:
    """Views seldom fail, so a fused kernel's other ops come first."""
    places = info._places
    ordered = sorted(handles, key=lambda handle: handle in places and is_view(places[handle].node))
    return "\n".join(_explain(info, handle) for handle in ordered)


def _explain(info: BackendDebugInfo, handle: int) -> str:
    if handle not in info._places:
        return f"Debug handle {handle} is unknown."
    method, node = info._places[handle]
    levels = [f"top({info._type_name})::{method}"]
    for scope in list(node.scope.lineage())[-2::-1]:
        levels.append(f"{scope.name}({scope.type_name})" if scope.type_name else scope.name)
    scope_path = f" in {node.scope.path}" if node.scope.path else ""
    lines = [
        f"Debug handle {handle}: {node.op}{scope_path}",
        f"Module hierarchy: {' > '.join([*levels, node.op])}",
    ]
    frames = [frame for frame in node.stack or () if frame.source.origin is not Origin.FRAMEWORK]
    if frames := frames or list(node.stack or ()):
        lines.append("Traceback of the source (most recent call last):")
        for frame in reversed(frames):
            title = frame.source.title
            where = title if title.startswith("Cell") else f'File "{frame.file}"'
            lines.append(f"  {where}, line {frame.line}, in {frame.function}")
            lines += [f"    {frame.text}"] if frame.text else []
        lines[-1] += "  <--- HERE"
    return "\n".join(lines)
