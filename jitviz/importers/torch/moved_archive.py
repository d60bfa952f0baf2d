"""A `.pt2` file on other devices than its own. `torch.export.load` has no `map_location`."""

import json
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from tempfile import TemporaryFile
from typing import IO, Any

import torch
from torch import fx
from torch.export import ExportedProgram

from jitviz.ir.devices import kind_of

Targets = Mapping[str, str]

_TARGETS: ContextVar[Targets | None] = ContextVar("jitviz_devices", default=None)
_FIRST = -1018  # of the ways to restore a pickled storage. No two may have the same priority.


def devices_in(file: IO[bytes]) -> set[str]:
    found: set[str] = set()
    with zipfile.ZipFile(file) as archive:
        for member in filter(_describes_tensors, archive.infolist()):
            _with_devices(archive.read(member), lambda name: found.add(name) or name)  # type: ignore[func-returns-value]
    file.seek(0)
    return found


@contextmanager
def moved(file: IO[bytes], targets: Targets) -> Iterator[IO[bytes]]:
    """A copy of the archive for PyTorch to read in the block, if anything is to move."""
    if not targets:
        yield file
        return
    _register_restorer()
    with TemporaryFile() as copy:
        with zipfile.ZipFile(file) as source, zipfile.ZipFile(copy, "w") as archive:
            for member in source.infolist():
                if _describes_tensors(member):
                    text = _with_devices(source.read(member), lambda name: targets.get(name, name))
                    archive.writestr(member.filename, text)
                    continue
                with (
                    source.open(member) as old,
                    archive.open(member.filename, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new)
        copy.seek(0)
        token = _TARGETS.set(targets)
        try:
            yield copy
        finally:
            _TARGETS.reset(token)


def move_autocasts(program: ExportedProgram, targets: Targets) -> None:
    """These name their kind of device in plain text."""
    kinds = {kind_of(source): kind_of(target) for source, target in targets.items()}
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if getattr(node.target, "__name__", "") == "wrap_with_autocast":
                node.update_arg(0, kinds.get(node.args[0], node.args[0]))


def _describes_tensors(member: zipfile.ZipInfo) -> bool:
    """The user's extra files are not ours to read, and older releases named pickles so too."""
    is_other = re.search(
        r"(^|/)extra(_files)?/|^serialized_(state_dict|constants)", member.filename
    )
    return member.filename.endswith(".json") and not is_other


def _with_devices(text: bytes, rename: Callable[[str], str]) -> str:
    def convert(record: dict[str, Any]) -> dict[str, Any]:
        if record.keys() != {"type", "index"}:
            return record
        name = record["type"] if record["index"] is None else "{type}:{index}".format(**record)
        kind, _, index = rename(name).partition(":")
        return {"type": kind, "index": int(index) if index else None}

    return json.dumps(json.loads(text, object_hook=convert))


@cache
def _register_restorer() -> None:
    """The example inputs are pickled. This cannot be unregistered, so it idles at other times."""

    def restore(storage: Any, location: str) -> Any:
        targets = _TARGETS.get() or {}
        target = targets.get(location) or targets.get(f"{location}:0")
        if target is None:
            return None
        return storage if target == "cpu" else storage.to(device=torch.device(target))

    torch.serialization.register_package(_FIRST, lambda storage: None, restore)
