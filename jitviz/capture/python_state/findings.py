"""What a survey has found before the call."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from jitviz.ir import Value
from jitviz.runtime.surroundings import Holder, Slot


@dataclass(eq=False)
class Findings:
    """Each `int` key is an object's id."""

    holders: dict[int, Holder] = field(default_factory=dict)
    # Those that a replay looks at again, each with its place in the order of finding.
    followed: dict[Holder, int] = field(default_factory=dict)
    roots: list[Holder] = field(default_factory=list)
    # Every slot that held the object.
    places: dict[int, list[Slot]] = field(default_factory=lambda: defaultdict(list))
    tensors: set[int] = field(default_factory=set)
    # The keys of what could not be looked into.
    opaque: dict[Holder, list[Any]] = field(default_factory=lambda: defaultdict(list))
    # An object with state, the opaque object that it is or lies in, and how it was.
    hidden: dict[int, tuple[Any, Any, object]] = field(default_factory=dict)
    # Those that a block's variables lead to: a generator, its label, and how it was.
    generators: dict[int, tuple[Any, str, object]] = field(default_factory=dict)
    # A library's object or a tensor, and its public attributes.
    attributes: dict[int, tuple[Any, dict[str, Any]]] = field(default_factory=dict)
    swapped_in: dict[Value, Slot] = field(default_factory=dict)  # where NumPy parameters live
    stand_ins: dict[Slot, int] = field(default_factory=dict)  # the id of what was put there

    def follow(self, holder: Holder) -> None:
        self.followed[holder] = len(self.followed)
        if holder.parent is None:
            self.roots.append(holder)
