"""From an equation's steps to its call stack, and to the scopes around it."""

import sys
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

from jitviz.capture.frames import Code
from jitviz.dialects.jax.capture.steps import Role, Step, Steps, line_at
from jitviz.ir import Frame, Origin, ScopeKind, Stack

_MODULE_BASES = ("flax.nnx", "equinox")  # each has a class `Module`
_WRAPPERS = ("equinox._",)  # where Equinox's transformations, which are modules too, are defined
_LIFTS = ("flax/linen/transforms", "flax/nnx/transforms/")  # such as `nn.scan`
_LINEN_WRAPPERS = ("flax/linen/module",)  # what lies between a module's caller and its method


class Level(NamedTuple):
    """One scope around an equation."""

    key: Hashable  # equal for all equations of one call
    kind: ScopeKind  # `ROOT` if it is the traced module itself
    name: str
    type_name: str
    site: Stack | None
    step: Step | None  # tells how far the call has come
    cls: type | None = None  # of a module whose name only its weights can tell
    depth: int = 0  # the number of bodies around it


def _subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _class_name(code: Code) -> str:
    return code.code.co_qualname.rpartition(".")[0]


def _short(name: str) -> str:
    return name.rpartition(".")[2]


class Levels:
    """With `has_root`, the outermost function or module is the graph itself, and no scope."""

    def __init__(self, *, has_root: bool) -> None:
        self.has_root = has_root
        self._stacks: dict[tuple[Stack | None, Code, int], Stack] = {}
        self._known: dict[tuple[Stack | None, Steps], tuple[list[Level], Stack | None]] = {}
        self._classes: dict[Code, type | None] = {}

    def of(self, steps: Steps, base: Stack | None) -> tuple[list[Level], Stack | None]:
        if (found := self._known.get((base, steps))) is None:
            found = self._known[base, steps] = self._work_out(steps, base)
        return found

    def _work_out(self, steps: Steps, stack: Stack | None) -> tuple[list[Level], Stack | None]:
        levels: list[Level] = []
        module: Level | None = None
        depth, awaits_root, awaits_body = 0, self.has_root, False
        caller = Step(Role.OTHER)
        for index, step in enumerate(steps):
            key, code, level = (stack, caller.at, step.code, step.name), step.code, None
            if step.role is Role.BODY:
                depth, awaits_body = depth + 1, True
            elif step.role is Role.NAME:
                place = (step.name, step.line) if code else key
                level = Level(place, ScopeKind.NAMED, step.name, "", stack, step if code else None)
            elif step.role is Role.COMPOSITE:
                if caller.role is not Role.COMPOSITE:
                    level = Level(key, ScopeKind.FUNCTION, step.name, "", stack, step)
            elif step.role is Role.MODULE:
                level = _linen_level(step, steps[index + 1 :], module, key, stack)
            elif code is None:
                pass
            elif cls := self._class_of(code):
                if not _goes_on_in(cls, code, module, caller):
                    name = cls.__name__
                    level = Level(key, ScopeKind.MODULE, name, name, stack, step, cls)
            elif code.source.origin is Origin.USER:
                if code.is_scope and not (module or awaits_root or awaits_body):
                    level = Level(key, ScopeKind.FUNCTION, code.name, "", stack, step)
                awaits_root = awaits_body = False
            elif _is_users(caller) and (called := self._library_call(steps[index:])):
                level = Level(key, ScopeKind.FUNCTION, called, "", stack, step)
            if level and level.kind is ScopeKind.MODULE:
                module = level = level._replace(kind=ScopeKind.ROOT) if awaits_root else level
                awaits_root = awaits_body = False
            if level:
                levels.append(level._replace(depth=depth))
            if step.role is Role.FRAME:
                stack = self._stack(stack, step)
            if step.role in (Role.FRAME, Role.COMPOSITE):
                caller = step
        return levels, stack

    def _stack(self, caller: Stack | None, step: Step) -> Stack:
        code = step.code
        assert code is not None
        if (key := (caller, code, step.at)) not in self._stacks:
            frame = Frame(code.source, line_at(code.code, step.at), code.code.co_name)
            self._stacks[key] = Stack(frame, caller)
        return self._stacks[key]

    def _library_call(self, steps: Steps) -> str | None:
        """The name of a package's function, such as an optimiser's, that calls no model."""
        codes = [step.code for step in steps if step.role is Role.FRAME and step.code]
        if any(step.role is Role.MODULE or _is_users(step) for step in steps):
            return None
        if any(self._class_of(code) or code.source.title.startswith(_LIFTS) for code in codes):
            return None
        names = [code.name for code in codes if code.name[0].isalpha()]
        return next((name for name in names if "wrap" not in name), None)

    def _class_of(self, code: Code) -> type | None:
        """The class of Flax NNX or Equinox modules of which this is a method."""
        if code not in self._classes:
            name, owner = code.code.co_name, _class_name(code)
            is_plain = name == "__call__" or not name.startswith(("__", "<"))
            if is_plain and owner not in self._modules:  # it may be newer than the table
                vars(self).pop("_modules", None)
            found = [cls for cls in self._modules.get(owner, ()) if is_plain and name in vars(cls)]
            self._classes[code] = _defining(found, code)
        return self._classes[code]

    @cached_property
    def _modules(self) -> dict[str, list[type]]:
        found: dict[str, list[type]] = {}
        for package in _MODULE_BASES:
            base = getattr(sys.modules.get(package), "Module", None)
            for cls in _subclasses(base) if base else ():
                if not cls.__module__.startswith(_WRAPPERS):
                    found.setdefault(cls.__qualname__, []).append(cls)
        return found


def _defining(classes: list[type], code: Code) -> type | None:
    """Flax and Equinox both have a `Linear`, and a notebook may define a class many times."""
    for cls in reversed(classes):
        member = vars(cls)[code.code.co_name]
        while member is not None and getattr(member, "__code__", None) is not code.code:
            member = getattr(member, "__wrapped__", None) or getattr(member, "method", None)
        if member is not None:
            return cls
    return None


def _is_users(step: Step) -> bool:
    return step.role is Role.FRAME and bool(step.code and step.code.source.origin is Origin.USER)


def _goes_on_in(cls: type, code: Code, module: Level | None, caller: Step) -> bool:
    """Whether a module calls a helper method of its own, or `super().__call__`."""
    if module is None or module.cls is None or not issubclass(module.cls, cls):
        return False
    is_direct = caller.code is not None and _class_name(caller.code) == module.cls.__qualname__
    return code.code.co_name != "__call__" or (module.cls is not cls and is_direct)


def _linen_level(
    step: Step, rest: Steps, outer: Level | None, key: Hashable, site: Stack | None
) -> Level | None:
    """Flax names the call of a method other than `__call__` as `module.method`."""
    method = next((item for item in rest if item.role is Role.FRAME), None)
    type_name = _short(_class_name(method.code)) if method and method.code else ""
    name, _, helper = step.name.partition(".")
    if outer and name == outer.name.partition(".")[0] and helper:
        return None
    while site and site.frame.source.title.startswith(_LINEN_WRAPPERS):
        site = site.caller
    return Level(key, ScopeKind.MODULE, step.name or type_name, type_name, site, method)
