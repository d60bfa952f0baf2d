"""What autograd holds for a backward pass, read without running any of the program's hooks."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from types import FrameType
from typing import Any

from jitviz.dialects.torch.releases import find

_RAW = "_raw_saved_"
SHOWS_PACKED = find("torch._C._autograd:SavedTensor.data") is not None


def saved_by(*autograd_nodes: Any) -> list[object]:
    """What they hold, or what a hook packed instead. Older releases do not show the latter."""
    if SHOWS_PACKED:
        found = _packed(autograd_nodes)
    else:
        with ThreadPoolExecutor(1) as thread:  # in which no profiler of the user's is set
            found = thread.submit(_unhooked, autograd_nodes).result()
    return [part for item in found for part in (item if type(item) is tuple else (item,))]


def _packed(autograd_nodes: Sequence[Any]) -> list[object]:
    found: list[object] = []
    for node in autograd_nodes:
        for name in _saved_names(node.__class__):
            with suppress(RuntimeError):  # a backward pass has freed it
                saved = getattr(node, _RAW + name)
                found += [item.data for item in (saved if type(saved) is tuple else (saved,))]
    return found


def _unhooked(autograd_nodes: Sequence[Any]) -> list[object]:
    """Unpacks each, and stops a hook as it is called: a checkpoint's would run the model again."""
    found: list[object] = []
    try:
        for node in autograd_nodes:
            for name in _saved_names(node.__class__):
                if sys.getprofile() is None:  # Python drops one that has raised
                    sys.setprofile(_stop_hook)
                with suppress(RuntimeError, AttributeError):
                    found.append(_unpack(node, name))
    finally:
        sys.setprofile(None)
    return found


def _unpack(node: Any, name: str) -> object:
    is_custom = name == "tensors" and "_saved_tensors" not in dir(node)
    return node.saved_tensors if is_custom else getattr(node, f"_saved_{name}")


def _stop_hook(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and frame.f_back and frame.f_back.f_code is _unpack.__code__:
        raise RuntimeError("a hook packed this")


@lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name.removeprefix(_RAW) for name in dir(kind) if name.startswith(_RAW)]
