"""PyTorch's own formats and objects. Each is read by PyTorch, and then converted."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from jitviz.container import FilePath
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.errors import FormatError, JitvizError
from jitviz.importers.builder import Weight

# As torch.export and TorchScript say it.
_UNKNOWN_OP = re.compile(r"failed to resolve (\S+) to an operator|Unknown builtin op: (\S+)\.")


def stored(label: str | None, item: object) -> object:
    """What a program keeps, as an operand."""
    return Weight(label, item, DIALECT.type_of(item)) if torch.is_tensor(item) else item


@contextmanager
def read_by(tool: str, path: FilePath) -> Iterator[None]:
    """Other tools' readers raise anything at a bad file."""
    try:
        yield
    except JitvizError:
        raise
    except Exception as error:
        root: BaseException = error
        while root.__cause__ is not None:
            root = root.__cause__
        cause = next(filter(None, str(root).splitlines()), type(root).__name__)
        if op := _UNKNOWN_OP.search(str(error)):
            raise FormatError(
                f"{os.fspath(path)} uses the op {op[1] or op[2]}, which is not defined here. "
                "Import the library that defines it, and then call jv.load."
            ) from error
        raise FormatError(
            f"{tool} cannot read {os.fspath(path)}. It is damaged, is from another version, or "
            f"needs ops or classes that are not imported here: {cause[:200]}"
        ) from error
