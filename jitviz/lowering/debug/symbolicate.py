"""From the handles in an error to the module hierarchy and traceback."""

import os
import re

from jitviz.container import FilePath
from jitviz.errors import FormatError, UsageError
from jitviz.lowering.debug.file import table_for
from jitviz.lowering.debug.info import BackendDebugInfo, table_of

# What an `ErrorWithHandles` prints. A log may have wrapped the line.
_TAG = re.compile(r"\[jitviz\s+module\s+(\w+),\s+debug\s+handles((?:\s+-?\d{1,18})+)\]")


def symbolicate(error: BaseException | str, debug_info: FilePath | BackendDebugInfo) -> str:
    """The module hierarchy and source traceback of each handle in an error, or in a log.

    `debug_info` is the .jvdebug file that was saved with the module. If it is missing or from
    another lowering, the right one is looked for beside it, under the names like its own.

    >>> jv.lower(jv.trace(np.sin, np.ones(2))).save("sin.jvm")
    >>> print(jv.symbolicate(jv.BackendError("it failed", [1]), "sin.jvdebug"))
    Debug handle 1: numpy.sin...
    """
    tags = [(module, tuple(map(int, text.split()))) for module, text in _TAG.findall(str(error))]
    if isinstance(debug_info, BackendDebugInfo):
        table, name = table_of(debug_info), "this debug info"
    else:
        table, name = table_for(debug_info, dict(tags)), os.fspath(debug_info)
    if not tags:
        line = "a line such as [jitviz module 0123456789abcdef, debug handles 7 8]"
        raise UsageError(f"this text holds no debug handles: a lowered module's error has {line}")
    # An error that the user made from handles alone names no module.
    own = [handles for module, handles in tags if module in (table.module_id, "unknown")]
    if not own:
        raise FormatError(
            f"{name} is stale: it describes module {table.module_id}, and the error is from module "
            f"{tags[0][0]}. Use the .jvdebug file that was saved with that .jvm."
        )
    return "\n\n".join(map(table.explanation, dict.fromkeys(own)))
