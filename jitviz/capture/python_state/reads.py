"""Which instructions can have read a piece of state.

An object's attributes are watched while the call runs. A variable is read only by code that
names it, and a container's item only through a load of the container. Wherever a read could have
gone unseen, the answer is None, which counts as a read.
"""

import builtins
from collections import ChainMap
from collections.abc import Iterable
from functools import cached_property
from types import CodeType, FunctionType, ModuleType

from jitviz.capture.bytecode import UNKNOWN, Step, Variables, flow_of, is_users_code
from jitviz.capture.python_state.attribute_log import WHOLESALE, Read
from jitviz.capture.python_state.findings import Findings
from jitviz.capture.python_state.reach import Reach
from jitviz.capture.python_state.usage import Load, follows_a_store, item_loads
from jitviz.ir.files import OWN_FOLDER
from jitviz.ir.tree import Attribute
from jitviz.runtime.state.captured import Slot
from jitviz.runtime.state.code import nested_codes
from jitviz.runtime.state.contents import ABSENT, HOOK_TABLES, class_member
from jitviz.runtime.state.objects import is_module

Loads = list[Load] | None

# They look through an object's attributes only to know where to find or put one.
_FILING = (
    *("Module.__getattr__", "Module.__setattr__", "Module.__delattr__"),
    *("Module.register_buffer", "Module.register_parameter", "cached_property.__get__"),
)
_UNSEEN_STEP = Step("UNKNOWN", None, -1)


def _may_use_state(code: CodeType) -> bool:
    is_filing = code.co_qualname in _FILING and not is_users_code(code)
    return not (is_filing or code.co_filename.startswith(OWN_FOLDER))


class Reads:
    def __init__(self, found: Findings) -> None:
        self._stand_ins, self._places, self._roots = found.stand_ins, found.places, set(found.roots)
        log = self._log = found.log
        self._ran, self._configs = found.recorder.locator.codes, found.plain.configs
        self._tables = (*log.reads.values(), log.elsewhere)
        codes = {id(code): code for table in self._tables for code in table.values()}
        self._programs = {key for key, code in codes.items() if _may_use_state(code)}
        fetched = {key: self._names_in(table) for key, table in log.reads.items()}
        names = self._names_in(log.elsewhere).union(*fetched.values())
        self.reach = Reach(found.holders, names, self._ran)
        self.reach.extend([*found.roots, *filter(None, map(found.holders.get, self._configs))])
        self.lookups = log.lookups(fetched, self.reach.names)
        self._loads: dict[Slot, Loads] = {}

    def _names_in(self, table: Iterable[Read]) -> set[str]:
        return {read[0] for read in table if read[1] in self._programs}

    def may_be_read(self, slot: Slot) -> bool:
        """A quick answer, which is False only where it is sure."""
        obj, key = slot.holder.obj, slot.key
        if id(obj) in self.lookups.watched and type(key) is Attribute and key.name[:1] != "<":
            return self.lookups.may_have_read(obj, key.name)
        return self.reach.includes(slot)

    def loads(self, slot: Slot) -> Loads:
        """For a watched attribute, they are in the order in which they first ran."""
        if slot not in self._loads:
            self._loads[slot] = None  # for containers that hold each other
            self._loads[slot] = self._find(slot) if slot.holder in self.reach.holders else []
        return self._loads[slot]

    def loads_of_object(self, obj: object) -> Loads:
        """The loads that can have got `obj`, from any of the places that held it."""
        places = None if id(obj) in self._configs else self._places.get(id(obj))
        return _joined(map(self.loads, places)) if places else None

    def item_loads(self, container: object, key: object) -> Loads:
        loads = self.loads_of_object(container)
        if loads is None or not all(load.only_fetches for load in loads):
            return None
        return _joined(item_loads(load, container, key) for load in loads)

    def variables_of(self, code: CodeType) -> Variables:
        """Finds the globals that `code` names."""
        namespace = next((fn.__globals__ for fn, codes in self._functions if code in codes), {})
        names = ChainMap(namespace, vars(builtins) if namespace else {})
        return lambda step: (
            names.get(step.argument, UNKNOWN) if step.op == "LOAD_GLOBAL" else UNKNOWN
        )

    def _find(self, slot: Slot) -> Loads:
        obj, key = slot.holder.obj, slot.key
        if key in HOOK_TABLES:
            return None
        if type(obj) is FunctionType:
            return self._function_loads(slot)
        if isinstance(obj, type | ModuleType):
            return self._member_loads(obj, key.name)
        if type(key) is Attribute and id(obj) in self._log.reads:
            return self._attribute_loads(slot)
        if slot.holder in self._roots or is_module(obj):  # PyTorch calls it by no load in sight
            return None
        if parameter := _parameter_of(slot):
            code, name = parameter
            if name in code.co_cellvars or "locals" in code.co_names or "vars" in code.co_names:
                return None
            return [Load(code, step) for step in flow_of(code).named("LOAD_FAST", name)]
        return self._after_stores(self.item_loads(obj, key))

    def _after_stores(self, loads: Loads) -> Loads:
        return loads and [load._replace(may_see_old=not follows_a_store(load)) for load in loads]

    def _attribute_loads(self, slot: Slot) -> Loads:
        if not self.reach.names.isdisjoint(("__getattribute__", "getattr_static")):
            return None  # `object.__getattribute__(obj, name)` does not show in the attribute log
        obj, name = slot.holder.obj, slot.key.name
        old = slot.holder.contents.get(slot.key, class_member(type(obj), name))
        old_ids = (id(old), id(ABSENT), self._stand_ins.get(slot))
        # A descriptor, such as a `cached_property`, gives something else than it is.
        is_known = slot.key in slot.holder.contents or not hasattr(type(old), "__get__")
        found: list[Loads] = []
        for (fetched, code_id, offset, got), code in self._log.reads[id(obj)].items():
            if code_id not in self._programs or fetched not in (name, *WHOLESALE):
                continue
            load = Load(code, flow_of(code).at.get(offset, _UNSEEN_STEP))
            if fetched == name:
                sees_old = got in old_ids or not is_known
                if got == id(ABSENT) and slot.key in slot.holder.contents:
                    sees_old = not follows_a_store(load)  # a buffer, which `__getattr__` finds
                found.append([load._replace(may_see_old=sees_old)])
            elif (load.step.op, load.step.argument) == ("LOAD_ATTR", "__dict__"):
                found.append(item_loads(load, {}, name))
            else:
                return None
        return _joined(found)

    @cached_property
    def _functions(self) -> list[tuple[FunctionType, list[CodeType]]]:
        return [(fn, list(nested_codes(fn.__code__))) for fn in self.reach.functions]

    @cached_property
    def _unplaced(self) -> list[CodeType]:
        """Code that ran, though the scan met no function of it."""
        known = {id(code) for _, codes in self._functions for code in codes}
        return [code for code in self._ran if id(code) not in known]

    def _steps(self, codes: Iterable[CodeType], ops: tuple[str, ...], name: str) -> list[Load]:
        return [
            Load(code, step)
            for code in {id(code): code for code in codes}.values()
            if name in code.co_names or name in code.co_freevars
            for step in flow_of(code).steps
            if step.op in ops and step.argument == name
        ]

    def _function_loads(self, slot: Slot) -> Loads:
        function, name = slot.holder.obj, slot.key.name
        member = name.partition(".")[2]
        if name.startswith("<") or member.startswith("__"):
            return None
        if "." in name:
            return self._after_stores(self.item_loads(function, Attribute(member)))
        if name not in function.__code__.co_freevars:
            return self._global_loads(function.__globals__, name)
        if self.reach.opens_variables:
            return None
        cell = function.__closure__[function.__code__.co_freevars.index(name)]
        sharing = [
            code
            for other, codes in self._functions
            if any(cell is item for item in other.__closure__ or ())
            for code in codes
        ]
        return self._after_stores(self._steps(sharing + self._unplaced, ("LOAD_DEREF",), name))

    def _global_loads(self, namespace: dict[str, object], name: str) -> Loads:
        if self.reach.opens_variables:
            return None
        codes = [c for fn, codes in self._functions if fn.__globals__ is namespace for c in codes]
        path = namespace.get("__file__")
        codes += [code for code in self._unplaced if path in (None, code.co_filename)]
        found: list[Loads] = [self._steps(codes, ("LOAD_GLOBAL", "LOAD_NAME"), name)]
        for holder in self.reach.holders:
            if isinstance(holder.obj, ModuleType) and vars(holder.obj) is namespace:
                found.append(self._named_attributes(name))
        return self._after_stores(_joined(found))

    def _member_loads(self, namespace: object, name: str) -> Loads:
        if isinstance(namespace, ModuleType):
            return self._global_loads(vars(namespace), name)
        seen = [
            Load(code, flow_of(code).at.get(offset, _UNSEEN_STEP))
            for table in self._tables
            for (fetched, code_id, offset, _), code in table.items()
            if fetched == name and code_id in self._programs
        ]
        return self._after_stores(_joined([seen, self._named_attributes(name)]))

    def _named_attributes(self, name: str) -> Loads:
        """No read of a class or a Python module can be watched, so any of this name may be one."""
        if self.reach.opens_members:
            return None
        codes = [code for _, codes in self._functions for code in codes] + self._unplaced
        # A format string can read an attribute: "{0.calls}".format(Counter)
        if any(type(c) is str and f".{name}" in c for code in codes for c in code.co_consts):
            return None
        return self._steps(codes, ("LOAD_ATTR", "IMPORT_FROM"), name)


def _parameter_of(slot: Slot) -> tuple[CodeType, str] | None:
    """The code and the parameter whose default value lies at `slot`."""
    parent = slot.holder.parent
    if parent is None or type(parent.holder.obj) is not FunctionType:
        return None
    code = parent.holder.obj.__code__
    if parent.key.name.endswith(".__kwdefaults__"):
        return code, slot.key
    if parent.key.name.endswith(".__defaults__"):
        return code, code.co_varnames[code.co_argcount - len(slot.holder.obj) + slot.key]
    return None


def _joined(parts: Iterable[Loads]) -> Loads:
    found: dict[Load, None] = {}
    for part in parts:
        if part is None:
            return None
        found |= dict.fromkeys(part)
    return list(found)
