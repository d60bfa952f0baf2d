"""PyTorch's own formats and objects. Each is read by PyTorch, and then converted."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from jitviz.container import FilePath
from jitviz.errors import FormatError, JitvizError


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
        raise FormatError(
            f"{tool} cannot read {os.fspath(path)}. It is damaged, is from another version, or "
            f"needs ops or classes that are not imported here: {cause}"
        ) from error
