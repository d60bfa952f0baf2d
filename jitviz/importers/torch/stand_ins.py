"""Plain containers for the classes of a saved program's arguments and results.

PyTorch refuses a program unless each is registered, as a Hugging Face output is only once its
model has been imported. The graph needs none of them.
"""

import json
import zipfile
from collections import namedtuple
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from torch.utils import _pytree as pytree

from jitviz import container
from jitviz.importers.torch import read_by

_register = partial(
    pytree._private_register_pytree_node, to_dumpable_context=str, from_dumpable_context=str
)


@contextmanager
def stand_ins(path: container.FilePath) -> Iterator[list[str]]:
    """Yields the names of the classes that are not registered here."""
    known = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE
    with read_by("PyTorch", path):
        missing = {name: fields for name, fields in _classes_in(path) if name not in known}
    with ExitStack() as undo:
        for name, fields in missing.items():
            cls = type("StandIn", (), {}) if fields is None else namedtuple("Result", fields)
            _register(cls, lambda obj: (list(obj), ""), _unflatten, serialized_type_name=name)
            undo.callback(_forget, cls, name)
        yield list(missing)


def _forget(cls: type, name: str) -> None:
    # The file's pickles may have imported the real class meanwhile.
    registered = pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name]
    pytree._deregister_pytree_node(cls)
    if registered is not cls:
        pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE[name] = registered


def _unflatten(items: Iterable[object], context: str) -> object:
    """A dict if the context names the items, as a model output's and a dataclass's do."""
    items = tuple(items)
    with suppress(ValueError, TypeError, LookupError):
        listed = json.loads(context)
        names = listed[0] if isinstance(listed[0], list) else listed
        if isinstance(names, list) and all(isinstance(name, str) for name in names):
            return dict(zip(names, items, strict=True))
    return items


def _classes_in(path: container.FilePath) -> Iterator[tuple[str, list[str] | None]]:
    """Each one's name, and its fields if it is a named tuple."""
    with container.reading(path) as file, zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            with archive.open(member) as content:
                if content.read(16) != b'{"graph_module":':
                    continue
            module = json.loads(archive.read(member))["graph_module"]
            for name, item in module.get("treespec_namedtuple_fields", {}).items():
                yield name, item["field_names"]
            for entry in module["module_call_graph"]:
                call = entry.get("signature")
                specs = [json.loads(call[key])[1] for key in ("in_spec", "out_spec") if call]
                for spec in specs:
                    specs += spec["children_spec"]
                    if spec["type"]:
                        yield spec["type"], None
