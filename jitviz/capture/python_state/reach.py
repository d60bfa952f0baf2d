"""Which of the surveyed objects, and so which code, the call can have reached."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from jitviz.capture.bytecode import Step, flow_of
from jitviz.ir import Origin
from jitviz.ir.files import origin_of
from jitviz.runtime.contents import is_namespace
from jitviz.runtime.surroundings import Holder, Slot

# With these, code can get at any variable, or at any member of a class or Python module.
_OPEN_VARIABLES = frozenset(
    {
        *("eval", "exec", "globals", "locals", "__globals__", "__closure__", "cell_contents"),
        *("f_globals", "f_locals", "__import__", "import_module", "getclosurevars", "sys.modules"),
    }
)
_OPEN_MEMBERS = frozenset(
    {
        *("getattr", "hasattr", "vars", "__dict__", "__getattribute__"),
        *("attrgetter", "methodcaller", "getmembers", "getattr_static"),
    }
)
CONSTRUCTORS = ("__init__", "__new__", "__post_init__", "__init_subclass__", "__setstate__")


def nested_codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_codes(constant)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    names = {name for inner in nested_codes(code) for name in inner.co_names}
    if origin_of(code.co_filename) is not Origin.USER:
        return frozenset(names - _OPEN_VARIABLES - _OPEN_MEMBERS)
    if {"sys", "modules"} <= names:
        names.add("sys.modules")
    names -= {name for name in names & {"getattr", "hasattr"} if _only_on_self(code, name)}
    return frozenset(names)


def _only_on_self(code: CodeType, function: str) -> bool:
    """`getattr(self, name)` shows in the attribute log."""
    is_method = "." in code.co_qualname and not code.co_qualname.endswith(f">.{code.co_name}")
    if not (is_method and code.co_argcount and code.co_varnames[0] == "self"):
        return False
    flows = [flow_of(inner) for inner in nested_codes(code)]
    steps = [step for flow in flows for step in flow.named("LOAD_GLOBAL", function)]
    return (
        bool(steps)
        and not flows[0].named("STORE_FAST", "self")
        and all(step.is_only_called and _first_argument(step.users[0]) == "self" for step in steps)
    )


def _first_argument(call: Step) -> str | None:
    makers = (*call.operands, ())[1]
    is_local = len(makers) == 1 and makers[0].op in ("LOAD_FAST", "LOAD_DEREF")
    return makers[0].argument if is_local else None


class Reach:
    """Follows every object from the roots, but a class's or module's members only by name.

    `fetched` are the attribute names that were seen to be read, and `ran` is code that ran.
    """

    def __init__(
        self, holders: dict[int, Holder], fetched: set[str], ran: Iterable[CodeType]
    ) -> None:
        self._all = holders
        self.holders: set[Holder] = set()
        self.functions: list[FunctionType] = []
        self._names = fetched.union(*map(names_in, ran))
        self._waiting: defaultdict[str, list[Slot]] = defaultdict(list)
        self._pending: deque[Holder] = deque()
        self._constructed: set[type] = set()

    @property
    def opens_variables(self) -> bool:
        return not self._names.isdisjoint(_OPEN_VARIABLES)

    @property
    def opens_members(self) -> bool:
        return self.opens_variables or not self._names.isdisjoint(_OPEN_MEMBERS)

    @property
    def bypasses_lookups(self) -> bool:
        """`object.__getattribute__(obj, name)` does not show in the attribute log."""
        return not self._names.isdisjoint(("__getattribute__", "getattr_static"))

    def includes(self, slot: Slot) -> bool:
        return slot.holder in self.holders and (
            not is_namespace(slot.holder.obj) or self._is_named(slot)
        )

    def _is_named(self, slot: Slot) -> bool:
        name = slot.key.name
        if name in CONSTRUCTORS:
            return slot.holder.obj in self._constructed
        return name in self._names or name.startswith("__") or self.opens_members

    def extend(self, roots: Iterable[Holder]) -> None:
        self._pending += roots
        while self._pending:
            while self._pending:
                self._visit(self._pending.popleft())
            for slots in self._waiting.values():
                for slot in [slot for slot in slots if self._is_named(slot)]:
                    slots.remove(slot)
                    self._follow(slot.key, slot.holder.contents[slot.key])

    def _visit(self, holder: Holder) -> None:
        if holder in self.holders:
            return
        self.holders.add(holder)
        if type(holder.obj) is FunctionType:
            self.functions.append(holder.obj)
            self._names |= names_in(holder.obj.__code__)
        is_open = not is_namespace(holder.obj)
        for key, child in holder.contents.items():
            if id(child) in self._all:
                if is_open:
                    self._follow(key, child)
                else:
                    self._waiting[key.name].append(Slot(holder, key))

    def _follow(self, key: Any, child: Any) -> None:
        if isinstance(child, type) and getattr(key, "name", None) != "__class__":
            self._constructed.update(child.__mro__)
        self._pending.append(self._all[id(child)])
