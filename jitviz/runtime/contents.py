"""What each kind of object around a traced call holds: functions, classes and modules too."""

import dis
import gc
import random
import sys
from collections import deque
from enum import Enum
from functools import cached_property, lru_cache, partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from jitviz.dialects import Wrapper, plain
from jitviz.ir import Origin
from jitviz.ir.files import OWN_FOLDER, is_users_class, origin_of
from jitviz.runtime import standard_holders
from jitviz.runtime.objects import (
    COMPILED_PACKAGES,
    MAX_PLAIN_ITEMS,
    attribute,
    children_of,
    is_module,
    is_primitive,
    same_primitive,
    set_child,
)

ABSENT: Any = object()
_VALUES = (frozenset, range, CodeType, PurePath, np.number, np.bool_, np.dtype)

CODE = attribute("<code>")  # a function's, which reloading its module may replace
# The keys under which a module holds its hooks, as a tuple.
FORWARD_HOOKS, BACKWARD_HOOKS = attribute("<forward hooks>"), attribute("<backward hooks>")
_HOOK_TABLES = (
    (FORWARD_HOOKS, "_forward_pre_hooks", "_forward_hooks"),
    (BACKWARD_HOOKS, "_backward_pre_hooks", "_backward_hooks"),
)

MEMOISED = type(lru_cache(len))
# Callables that are made of other objects, with the attributes that lead to those.
WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__", "__name__"),
    MethodWrapperType: ("__self__", "__name__"),
    partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    cached_property: ("func",),
    MEMOISED: ("__wrapped__",),
}


@lru_cache(maxsize=4096)
def _outside_names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    variables, imports = [], []
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            imports.append(step.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            variables += _outside_names(constant)[0]
            imports += _outside_names(constant)[1]
    return tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(imports))


def global_names(code: CodeType) -> tuple[str, ...]:
    """The global variables that this code, and the code defined in it, reads."""
    return _outside_names(code)[0]


def contents_of(obj: Any) -> dict[Any, Any] | None:
    """Like `children_of`, but also for code, and with a module's hooks."""
    kind = type(obj)
    if kind is FunctionType:
        return _function_contents(obj)
    if kind in WRAPPERS:
        if kind is BuiltinMethodType and isinstance(obj.__self__, ModuleType | None):
            return None
        parts = {name: getattr(obj, name) for name in WRAPPERS[kind]}
        if kind is MEMOISED:  # its callers may change what it hands out
            states = (item for item in cached_results(obj) if _is_table(item) or _is_stream(item))
            parts |= {f"<cached at {id(state):#x}>": state for state in states}
        return {attribute(name): item for name, item in parts.items()}
    if is_namespace(obj):
        return _members_of(obj)
    if read := standard_holders.reader_of(kind):
        return {attribute(name): item for name, item in read(obj).items()}
    children = children_of(obj)
    if children is not None and is_module(obj):
        own = vars(obj)
        for key, before, after in _HOOK_TABLES:
            first, second = own.get(before), own.get(after)
            children[key] = (*first.values(), *second.values()) if first or second else ()
    return children


def cached_results(function: Any) -> list[Any]:
    """What the user's function under `functools.lru_cache` has remembered, among its keys."""
    code = getattr(function.__wrapped__, "__code__", None)
    if code is None or origin_of(code.co_filename) is not Origin.USER:
        return []
    held = [item for item in gc.get_referents(function) if item is not vars(function)]
    # The last dict is the cache. A bounded one has links there, and lists their results itself.
    cache = next((item for item in reversed(held) if type(item) is dict), {})
    return [*(item for item in held if item is not cache), *cache.values()]


def _function_contents(function: FunctionType) -> dict[Any, Any] | None:
    """The variables that it reads from outside, and its own members under keys like `f.calls`."""
    code, namespace = function.__code__, function.__globals__
    origin = origin_of(code.co_filename)
    package = str(namespace.get("__name__")).partition(".")[0]
    if origin is Origin.FRAMEWORK or (origin is not Origin.USER and _is_standard(package)):
        own = vars(function)  # `singledispatch` has a registry
        names = ("__wrapped__", "registry") if "__wrapped__" in own else ()
        return {attribute(f"{code.co_name}.{n}"): own[n] for n in names if n in own} or None
    variables, imports = _outside_names(code)
    found = {name: namespace[name] for name in variables if name in namespace}
    if origin is not Origin.USER:  # its registries and loggers are the library's own business
        found = {name: item for name, item in found.items() if _is_setting(item, namespace)}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    members = dict(vars(function))
    if origin is Origin.USER:
        found |= {f"<import {name}>": sys.modules[name] for name in imports if _is_users(name)}
        members |= {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__")}
    found |= {f"{code.co_name}.{name}": item for name, item in members.items()}
    found[CODE.name] = code
    return {attribute(name): _unintercepted(item) for name, item in found.items()}


def _is_standard(package: str) -> bool:
    return package in sys.stdlib_module_names


def _is_setting(item: Any, namespace: dict[str, Any]) -> bool:
    if type(item) is FunctionType:
        return item.__globals__ is namespace
    return is_primitive(item) or _is_table(item) or _is_stream(item)


def _is_stream(item: Any) -> bool:
    cls = type(item)
    is_torchs = cls.__name__ == "Generator" and cls.__module__ == "torch._C"
    return is_torchs or cls in (random.Random, np.random.Generator, np.random.RandomState)


def _is_table(item: Any) -> bool:
    is_short = type(item) is dict and 0 < len(item) <= MAX_PLAIN_ITEMS
    return is_short and all(type(key) is str and is_primitive(item[key]) for key in item)


def _is_users(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    return module is not None and is_users_module(module)


def is_users_module(module: ModuleType) -> bool:
    return origin_of(vars(module).get("__file__") or "<frozen ") is Origin.USER


def is_own_function(item: Any) -> bool:
    return type(item) is FunctionType and item.__code__.co_filename.startswith(OWN_FOLDER)


def _unintercepted(item: Any) -> Any:
    """After `from numpy import zeros`, the variable holds a stand-in while a trace runs."""
    kind = type(item)
    is_own = is_own_function(item) or str(kind.__module__).startswith("jitviz.capture.numpy.")
    return vars(item).get("__wrapped__", item) if is_own and not issubclass(kind, Wrapper) else item


def is_standard_holder(obj: Any) -> bool:
    return standard_holders.reader_of(type(obj)) is not None


def is_namespace(obj: Any) -> bool:
    return issubclass(type(obj), (type, ModuleType))


def _members_of(namespace: Any) -> dict[Any, Any] | None:
    if isinstance(namespace, type):
        if issubclass(namespace, Enum) or not is_users_class(namespace):
            return None
    elif not is_users_module(namespace):
        return _library_members(vars(namespace))
    return {
        attribute(name): _unintercepted(item)
        for name, item in list(vars(namespace).items())
        if not name.startswith("__") or (type(item) is FunctionType and not is_own_function(item))
    }


def _library_members(namespace: dict[str, Any]) -> dict[Any, Any] | None:
    """The functions and settings of an installed module, as `from module import f` finds them."""
    package = str(namespace.get("__name__")).partition(".")[0]
    is_installed = origin_of(namespace.get("__file__") or "<frozen ") is Origin.PACKAGE
    if not is_installed or _is_standard(package) or package in COMPILED_PACKAGES:
        return None
    return {
        attribute(name): item
        for name, item in list(namespace.items())
        if not name.startswith("__")
        and (type(item) is FunctionType or _is_setting(item, namespace))
    }


def length_of(obj: Any) -> int | None:
    """The number of items in a container, or of modules in a module."""
    if issubclass(type(obj), (list, tuple, dict, deque)):
        return len(obj)
    return len(vars(obj).get("_modules", ())) if is_module(obj) else None


def set_content(obj: Any, key: Any, item: Any) -> None:
    if is_namespace(obj):
        setattr(obj, key.name, item)
    elif is_standard_holder(obj):
        standard_holders.store(obj, key.name, item)
    elif type(obj) is not FunctionType:
        set_child(obj, key, item)
    elif "." in key.name:
        setattr(obj, key.name.partition(".")[2], item)
    elif obj.__closure__ and key.name in obj.__code__.co_freevars:
        obj.__closure__[obj.__code__.co_freevars.index(key.name)].cell_contents = item
    else:
        obj.__globals__[key.name] = item


def class_member(cls: type, name: str) -> Any:
    """What the class, or a base, has under this name. No descriptor runs."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


def same_state(was: Any, now: Any) -> bool:
    """Whether code would do the same with either. Most objects must be identical."""
    if was is now:
        return True
    was, now = plain(was), plain(now)
    kind = type(was)
    if was is now or kind is not type(now):
        return was is now
    if kind is tuple:
        return len(was) == len(now) and all(map(same_state, was, now))
    if is_primitive(was):
        return same_primitive(was, now)
    is_device = (kind.__module__, kind.__name__) == ("torch", "device")
    return (is_device or issubclass(kind, _VALUES)) and bool(was == now)
