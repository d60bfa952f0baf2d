"""What a replay checks in libraries, which the survey does not look into."""

import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from jitviz.capture.bytecode import flow_of
from jitviz.capture.python_state.reach import nested_codes
from jitviz.dialects import per_class
from jitviz.ir import Origin
from jitviz.ir.files import origin_of
from jitviz.runtime.contents import ABSENT, is_own_function, is_users_module
from jitviz.runtime.objects import is_primitive
from jitviz.runtime.surroundings import Probe

# Code that asks for one of these may branch on it.
_SWITCHES = ("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled")


def function_probes(functions: Iterable[FunctionType]) -> Iterator[Probe]:
    """For each `module.function` that the code names, since a program may replace it."""
    seen: set[tuple[int, str]] = set()
    for function in functions:
        for first, *names in _dotted_names(function.__code__):
            owner: Any = function.__globals__.get(first)
            for name in names:
                if not issubclass(type(owner), ModuleType):
                    break
                module, owner = owner, vars(owner).get(name)
                if not callable(owner) or (id(module), name) in seen or not _is_library(module):
                    continue
                seen.add((id(module), name))
                label = f"{module.__name__}.{name}"
                is_users = origin_of(function.__code__.co_filename) is Origin.USER
                if is_users and label.removeprefix("torch.") in _SWITCHES:
                    yield Probe(f"{label}()", owner, owner())
                elif not is_own_function(owner):
                    yield Probe(label, partial(_function, module, name), _function(module, name))


@lru_cache(maxsize=4096)
def _dotted_names(code: CodeType) -> frozenset[tuple[str, ...]]:
    found = set()
    for step in (step for inner in nested_codes(code) for step in flow_of(inner).steps):
        names: tuple[str, ...] = ()
        while step.op == "LOAD_ATTR" and len(step.operands[0]) == 1:
            names, step = (step.argument, *names), step.operands[0][0]
        if names and step.op == "LOAD_GLOBAL":
            found.add((step.argument, *names))
    return frozenset(found)


def _is_library(module: Any) -> bool:
    is_standard = module.__name__.partition(".")[0] in sys.stdlib_module_names
    return not (is_standard or is_users_module(module))


def _function(module: Any, name: str) -> Any:
    """Less the wrappers that PyTorch puts around its own functions when Dynamo is imported."""
    item = vars(module).get(name, ABSENT)
    while type(item) is FunctionType and "__wrapped__" in vars(item):
        if origin_of(item.__code__.co_filename) is not Origin.FRAMEWORK:
            break
        item = vars(item)["__wrapped__"]
    return item


@per_class
def has_public_state(cls: type) -> bool:
    """Estimators and samplers keep what they have learned or drawn in public attributes."""
    package = str(cls.__module__).partition(".")[0]
    return package in ("scipy", "sklearn") and bool(cls.__dictoffset__)


def public_attributes(obj: Any) -> dict[str, Any]:
    """Of a tensor, only the numbers and text that a program has put on it."""
    takes_all = has_public_state(type(obj))
    return {
        name: item
        for name, item in vars(obj).items()
        if not name.startswith("_") and (takes_all or is_primitive(item))
    }


def attribute_probes(obj: Any, label: str, before: dict[str, Any]) -> Iterator[Probe]:
    """A count that the call moved must start as it did. What it refitted may stay so."""
    for name, item in public_attributes(obj).items():
        is_count = type(before.get(name)) is int
        read = partial(vars(obj).get, name, ABSENT)
        yield Probe(f"{label}.{name}".lstrip("."), read, before[name] if is_count else item)
