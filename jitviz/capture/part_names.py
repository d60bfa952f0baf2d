"""What a module or object calls the parts that it holds, at any depth."""

from typing import Any

from jitviz.ir.tree import child_path
from jitviz.runtime.objects import PRIMITIVES, attribute, children_of, holds_data, is_module

# A larger container holds data, and no layers.
_MOST_ITEMS = 4096


class PartNames:
    """Names such as `attn`, `h.0` and `layers[2]`. It looks no deeper than it has had to."""

    def __init__(self, holder: Any, depth: int = 8) -> None:
        self._depth = depth
        # By id, with the object so that no id is reused.
        self._found: dict[int, tuple[Any, list[str]]] = {id(holder): (holder, [])}
        self._level = [(holder, "")]

    def of(self, part: Any) -> list[str]:
        """Its shortest names: several if it is held in several places, and none if in none."""
        while id(part) not in self._found and self._level and self._depth:
            self._descend()
        names = self._found[id(part)][1] if id(part) in self._found else []
        if len(names) > 1:  # a registered module's weights do not go by a plain list's name
            return [name for name in names if "[" not in name] or names
        return names

    def _descend(self) -> None:
        added: dict[int, tuple[Any, list[str]]] = {}
        for holder, path in self._level:
            for key, child in _children_of(holder).items():
                kind = type(child)
                if kind in PRIMITIVES or id(child) in self._found:
                    continue
                if is_module(child) or holds_data(kind):
                    added.setdefault(id(child), (child, []))[1].append(child_path(path, key))
        self._found |= added
        self._level = [(child, names[0]) for child, names in added.values()]
        self._depth -= 1


def _children_of(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, list | tuple | dict) and len(holder) > _MOST_ITEMS:
        return {}
    children = children_of(holder)
    if children is None and is_module(holder):
        return {attribute(name): child for name, child in holder.named_children()}
    return children or {}
